"""Faults that come from outside Headrace and its network: other programs, clocks and operators."""

import asyncio
from collections.abc import Callable, Collection
from itertools import count

import orjson

from headrace.clock import now_ms
from headrace.log.interface import Message
from testbed.agents.hami import REGISTER
from testbed.faults.api_server import CUSTOM_RESOURCES, Request
from testbed.faults.claims import with_template
from testbed.faults.loop import PROCESS, Process, delayed
from testbed.faults.network import spread
from testbed.faults.room import free_room
from testbed.faults.store import CLAIMS, PINNED, Store, merged, name_of, node_of, pool_of, uid_of
from testbed.faults.workload import QUEUES, Workload, labelled, ranked
from testbed.faults.world import World
from testbed.manifests import Json, pod

KINDS = ("clocks", "crds", "foreign", "races", "restores", "strays", "queues")
DAY_S = 86_400
AMBUSH_CHANCE = 0.2
RACE_CHANCE = 0.5
STRAND_CHANCE = 0.15
SERVER = "API server"
DAMAGE_CHANCE = 0.03
TAINT = {"key": "repair", "effect": "NoSchedule"}
# Each with the type that its header gives.
FOREIGN = ("order.created", b'{"type":"order.created","version":2}')
STRAYS = (
    ("", b""),
    ("", b"\xff\x00\xfe"),
    ("", b"[]"),
    FOREIGN,
    ("", b'{"type":"order.created","version":99}'),
    ("EventBatch", b'{"type":"EventBatch"}'),
    ("Decision", b"{"),
    ("Claimed", b'{"type":"Claimed","role":"auditor","owner":"x"}'),
    ("BindPod", b'{"type":"BindPod","version":1}'),
)

_KINDS_OF_RECORD = {
    "EventBatch": "batch",
    "Decision": "decision",
    "DecisionPart": "part",
    "Claimed": "claim",
}

Later = Callable[..., None]


class Mishaps:
    def __init__(self, world: World, workload: Workload, kinds: Collection[str], later: Later):
        """The calm does not begin until all that is given to `later` has been done."""
        self._world, self._workload, self._later = world, workload, later
        self._store, self._chance, self._kinds = world.store, world.chance, kinds
        self._numbers = count()
        self.denied: set[str] = set()
        """The pods whose Binding or Eviction a webhook denies for now."""
        self._restore = workload.back_up()
        # Were both wrong alike at a takeover, nothing could tell that from time having passed.
        self._clocks = ("binder", "allocator", *[self._chance.choice(("informer", SERVER))] * 2)
        world.broker.intercept, world.api_server.intercept = self._intercept, self._strand_binder

    def strike(self) -> None:
        harms = {
            "clocks": self._move_clock,
            "crds": self._break_crd,
            "foreign": self._overtake,
            "restores": self._back_up_or_restore,
            "strays": self._add_strays,
            "queues": self._change_queues,
        }
        if kinds := [kind for kind in harms if kind in self._kinds]:
            harms[self._chance.choice(kinds)]()

    def stop(self) -> None:
        """Clocks that are apart, taints, foreign pods and deleted queues stay as they are."""
        self._kinds = ()

    async def _intercept(self, message: Message) -> Message:
        kinds, draw = self._kinds, self._chance.random()
        if message.type == "BindPod" and "foreign" in kinds and draw < AMBUSH_CHANCE:
            name = orjson.loads(message.value)["node"]
            self._later(0, self._ambush, "bind", self._overtake, name)
        elif message.type == "EvictPod" and "races" in kinds and draw < RACE_CHANCE:
            job = orjson.loads(message.value)["job"].split("/")[1]
            self._later(0, self._ambush, "eviction", self._workload.end, job)
        elif "races" in kinds and b'"step":"evict"' in message.value and draw < RACE_CHANCE:
            self._later(0, self._race, orjson.loads(message.value))
            with delayed():
                await asyncio.sleep(0.1)
        elif "races" in kinds and b'"step":"bind"' in message.value and draw < STRAND_CHANCE:
            await self._strand_allocator()
        elif "strays" in kinds and draw > 1 - DAMAGE_CHANCE:
            return self._damaged(message)
        return message

    def _move_clock(self) -> None:
        world, chance = self._world, self._chance
        whose = chance.choice(self._clocks)
        skew_s = chance.choice((-1, 1)) * chance.choice((20, 360, DAY_S))
        hosts = [self._store] if whose == SERVER else world.of_role(whose)
        for host in hosts:
            host.skew_s += skew_s
        if chance.random() < 0.4:
            world.skews_s[whose] = world.skews_s.get(whose, 0) + skew_s
            world.note_fault("clock apart", f"{whose} by {skew_s} s")
            return
        seconds, way = spread(chance, 1, 20), "forward" if skew_s > 0 else "back"
        world.note_fault(f"clock jump {way}", f"{whose} by {skew_s} s, for {seconds:.2f} s")
        for host in hosts:
            self._later(seconds, _set_back, host, skew_s)

    def _break_crd(self) -> None:
        world, seconds = self._world, spread(self._chance, 3, 30)
        resource = self._chance.choice([*CUSTOM_RESOURCES.values(), *[CLAIMS] * bool(world.claims)])
        world.note_fault("unlistable CRD", f"{resource}, for {seconds:.2f} s")
        world.api_server.broken[resource] += 1
        self._later(seconds, world.api_server.broken.subtract, [resource])
        # So that the informer has to list it.
        self._store.cut()
        self._later(0.05, self._store.mend)

    def _ambush(self, command: str, overtake: Callable[[str], None], name: str) -> None:
        """A command is on its way to the binder, which is held up while its node or job changes."""
        world, chance = self._world, self._chance
        seconds, way = spread(chance, 2, 20), chance.choice(("kill", "freeze", "log", "API"))
        world.note_fault(f"waiting {command}", f"for {name}, {seconds:.2f} s, by {way}")
        for binder in world.of_role("binder"):
            if way == "kill":
                world.kill(binder)
                self._later(seconds, world.replace, "binder")
            elif way == "freeze" and not binder.frozen:
                world.freeze(binder, seconds)
                self._later(seconds, lambda: None)
            elif way != "freeze":
                server = world.broker if way == "log" else world.store
                server.cut(binder)
                self._later(seconds, server.mend, binder)
        self._later(seconds * chance.random() / 2, overtake, name)

    def _overtake(self, name: str | None = None) -> None:
        nodes, chance = self._store.nodes, self._chance
        if found := nodes.get(name or chance.choice([*nodes] or [""])):
            chance.choice((self._intrude, self._intrude, self._taint, self._remake))(found)

    def _intrude(self, host: Json) -> None:
        """Another scheduler goes by the API server, where an open bind does not show."""
        world, chance, name = self._world, self._chance, f"x{next(self._numbers)}"
        free = free_room(host, self._store.pods.values())
        gpus = chance.choice((free["gpus"], free["gpus"], 1)) if free["gpus"] > 0 else 0
        manifest = pod(name, gpus, cpu="1" if gpus else str(max(1, free["cpu"])), scheduler="other")
        target = {"spec": {"nodeName": name_of(host)}}
        if world.claims and gpus:
            world.note_fault("claim of another scheduler", f"{name} on {name_of(host)}")
            stored = self._store.create(with_template(manifest))
            if not world.claims.allocate(stored, name_of(host), gpus):
                self._store.remove("pods", name)
                return
            self._store.update("pods", name, target)
        elif chance.random() < 0.5:
            world.note_fault("pod with a nodeName", f"{name} on {name_of(host)}")
            if chance.random() < 0.5:
                pool, pinned = pool_of(host), {"annotations": {PINNED: "yes"}}
                ours = {"metadata": pinned, "spec": {"schedulerName": "headrace", **ranked("low")}}
                manifest = merged(merged(manifest, ours), labelled(pool, f"{pool}-{QUEUES[0]}"))
            world.create(merged(manifest, target))
        else:
            world.note_fault("pod of another scheduler", f"{name} on {name_of(host)}")
            world.create(merged(manifest, {"spec": {"priority": chance.choice((-10, 0, 0))}}))
            self._store.update("pods", name, target)
        if chance.random() < 0.7:
            self._later(spread(chance, 5, 30), self._end_pod, name)

    def _end_pod(self, name: str) -> None:
        if name in self._store.pods:
            self._store.delete_pod(name)

    def _taint(self, host: Json) -> None:
        self._world.note_fault("taint", name_of(host))
        self._set_taints(name_of(host), [TAINT])
        if self._chance.random() < 0.8:
            self._later(spread(self._chance, 5, 30), self._set_taints, name_of(host), None)

    def _set_taints(self, name: str, taints: list[Json] | None) -> None:
        if name in self._store.nodes:
            self._store.update("nodes", name, {"spec": {"taints": taints}})

    def _remake(self, host: Json) -> None:
        """Another machine takes the name, and the pods of the last go with it."""
        if REGISTER in host["metadata"].get("annotations", {}):
            return
        name = name_of(host)
        self._world.note_fault("node made anew", name)
        for each in [each for each in self._store.pods.values() if node_of(each) == name]:
            self._store.remove("pods", name_of(each))
        self._store.remove("nodes", name)
        smaller = self._workload.node(name, gpus=self._chance.choice((1, 1, 2)), cpu="4")
        self._world.create(merged(smaller, labelled(pool_of(host))))

    def _race(self, decision: Json) -> None:
        """A pod that it would place changes while the decision is on its way."""
        steps = (step for group in decision["groups"] for step in group["steps"])
        held = [step["pod"].partition("/")[2] for step in steps if step["step"] == "hold"]
        if held and (name := self._chance.choice(held)) in self._store.pods:
            self._world.note_fault("overtaken decision", name)
            touched = {"metadata": {"labels": {"touched": str(next(self._numbers))}}}
            self._store.update("pods", name, touched)

    async def _strand_allocator(self) -> None:
        """Its decision is held up until just after another has claimed the pool."""
        world, stranded = self._world, PROCESS.get()
        if len(world.of_role("allocator")) == 1 and len(world.pools) == 1:
            world.note_fault("stranded allocator")
            world.start("allocator")
            self._later(2, self._end_if_replaced, stranded)
            with delayed():
                await world.broker.news(id(world.partition.history))

    async def _strand_binder(self, request: Request) -> None:
        """It is frozen with a call in its hands, and a rival fails the command meanwhile."""
        world, stranded = self._world, PROCESS.get()
        if "races" not in self._kinds or self._chance.random() > STRAND_CHANCE:
            return
        if world.of_role("binder") == [stranded]:
            seconds = self._chance.uniform(10, 15)
            world.note_fault("stranded binder", f"with the {request.part} of {request.name}")
            world.freeze(stranded, seconds)
            world.start("binder")
            consumers = request.body.get("status", {}).get("reservedFor")
            name = consumers[-1]["name"] if consumers else request.name
            self.denied.add(name)
            self._later(seconds - 0.1, self.denied.discard, name)
            self._later(seconds + 1, self._end_if_replaced, stranded)
            await asyncio.sleep(0)

    def _end_if_replaced(self, process: Process) -> None:
        world = self._world
        if process in world.running and len(world.of_role(world.running[process])) > 1:
            world.kill(process)

    def _back_up_or_restore(self) -> None:
        chance, store = self._chance, self._store
        if chance.random() < 0.5:
            self._restore = self._workload.back_up()
            return
        seconds = spread(chance, 0.5, 10)
        store.cut()
        self._later(seconds / 2, self._restore, chance.random() < 0.25)
        self._later(seconds, store.mend)
        if "foreign" in self._kinds:
            self._later(seconds + chance.random(), self._overtake)

    def _add_strays(self) -> None:
        for _ in range(self._chance.choice((1, 3, 6))):
            self._later(self._chance.random(), self._add_stray)

    def _add_stray(self) -> None:
        chance = self._chance
        partition = chance.choice(list(self._world.broker.partitions.values()))
        topic, message = chance.choice(("log", "commands")), Message(*chance.choice(STRAYS))
        if topic == "log" and chance.random() < 0.4:
            self._world.note_fault("batch with no epoch")
            message = Message("EventBatch", orjson.dumps(self._batch_with_no_epoch()))
        else:
            self._world.note_fault(f"stray in the {topic} topic", str(message.value))
        self._world.strays.add(message.value)
        partition.append(partition.history if topic == "log" else partition.commands, [message])

    def _batch_with_no_epoch(self) -> Json:
        """Well formed, but only an informer may say such things."""
        events = [
            {"type": "PolicyChanged", "policy": {"scheduler_names": ["other"]}},
            {"type": "SyncStarted", "kind": "Pod"},
        ]
        for each in self._store.pods.values():
            key = f"default/{name_of(each)}"
            events.append({"type": "ObjectDeleted", "kind": "Pod", "key": key, "uid": uid_of(each)})
        time_ms = now_ms() + self._chance.choice((0, DAY_S * 1000))
        return {"type": "EventBatch", "time_ms": time_ms, "events": [self._chance.choice(events)]}

    def _damaged(self, message: Message) -> Message:
        """The writer is told that it was stored."""
        self._world.note_fault(f"damaged {_KINDS_OF_RECORD.get(message.type, 'command')}")
        cut = message.value[: self._chance.randrange(len(message.value))]
        # Or it is lost without a trace, and another program's record has its offset.
        stored = message._replace(value=cut) if self._chance.random() < 0.7 else Message(*FOREIGN)
        self._world.strays.add(stored.value)
        return stored

    def _change_queues(self) -> None:
        world, chance, queues = self._world, self._chance, self._store.objects["queues"]
        pool = chance.choice(world.pools)
        present = [name for name, each in queues.items() if pool_of(each) == pool]
        absent = [letter for letter in (*QUEUES, "c") if f"{pool}-{letter}" not in queues]
        deletes = bool(present) and (not absent or chance.random() < 0.7)
        if absent and (not deletes or chance.random() < 0.5):
            self._workload.add_queue(pool, chance.choice(absent))
            kind = "renamed queue"
        else:
            kind = "deleted queue"
        if deletes:
            world.note_fault(kind, name := chance.choice(present))
            self._store.remove("queues", name)


def _set_back(host: Process | Store, seconds: float) -> None:
    host.skew_s -= seconds
