"""Helpers for scripted stories on the simulation."""

from collections.abc import Awaitable, Callable
from functools import wraps
from inspect import signature

from headrace_schemas.records import EventBatch, decode_record
from testbed.faults.world import World, simulate
from testbed.manifests import Json, pod


def story(tell: Callable[..., Awaitable[None]]) -> Callable[..., None]:
    """A test that takes the world first. The referee watches it, and its log is audited."""

    @wraps(tell)
    def test(**fixtures: object) -> None:
        simulate(lambda world: tell(world, **fixtures))

    whole = signature(tell)
    test.__signature__ = whole.replace(parameters=list(whole.parameters.values())[1:])
    return test


def events(world: World, event_type: str) -> list:
    records = (decode_record(entry.value) for entry in world.partition.history)
    batches = (record for record in records if isinstance(record, EventBatch))
    return [event for batch in batches for event in batch.events if event.type == event_type]


def told(world: World, name: str) -> str:
    (condition,) = world.store.pods[name]["status"]["conditions"]
    return condition["message"]


def ranked(name: str, priority: int, gpus: int = 1) -> Json:
    return pod(name, gpus=gpus, priority=priority)


def cordon(world: World, name: str) -> None:
    world.store.update("nodes", name, {"spec": {"unschedulable": True}})
