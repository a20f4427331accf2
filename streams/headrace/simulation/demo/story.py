"""A working day in a small made-up cluster: who asks for what, and when. Never what they get."""

from collections.abc import Iterator
from dataclasses import dataclass

from headrace.simulation.demo.objects import (
    SERVING_ONLY,
    fraction,
    hami_node,
    hami_share,
    mig_node,
    mig_slice,
    node,
    on,
    queue,
    whole,
)
from headrace_schemas.devices import Card
from headrace_schemas.objects import AnyObject, Needs

DAY_MINUTES = 600

_A100S, _H100S, _A10S, _T4S = on("A100"), on("H100"), on("A10"), on("T4", SERVING_ONLY)


@dataclass(frozen=True, slots=True)
class Job:
    minute: int
    key: str
    replicas: int
    needs: Needs
    run_minutes: int = DAY_MINUTES
    is_gang: bool = False
    story: str = ""
    """Jobs without one come and go in the background."""


def cluster() -> list[AnyObject]:
    a100, h100 = Card(model="A100", memory_mib=81920), Card(model="H100", memory_mib=81920)
    t4, a10 = Card(model="T4", memory_mib=15360), Card(model="A10", memory_mib=23028)
    return [
        *(node(f"a100-{i}", 96, (a100,) * 8) for i in (1, 2, 3)),
        *(node(f"h100-{i}", 96, (h100,) * 8) for i in (1, 2)),
        *(hami_node(f"t4-{i}", 32, t4, 2, SERVING_ONLY) for i in (1, 2)),
        node("a10-1", 48, (a10,) * 4),
        mig_node("mig-1", 2),
        node("cpu-1", 64, ()),
        queue("science", 40),
        queue("research", 16, parent="science"),
        queue("vision", 8, parent="science"),
        queue("speech", 16, parent="science"),
        queue("product", 10),
        queue("serving", 6, parent="product"),
        queue("notebooks", 4, parent="product"),
    ]


def jobs() -> list[Job]:
    return [*_told(), *_background()]


def _told() -> Iterator[Job]:
    story = "Research starts an 8-GPU trainer"
    yield Job(5, "research/pretrain", 1, whole(8, _A100S), 450, story=story)
    story = "Serving wants six replicas, each with 4,000 MiB of a T4 through HAMi"
    yield Job(25, "serving/chat", 6, hami_share(4000, 25, _T4S), story=story)
    story = "A class opens six notebooks, each on a quarter of a card"
    yield Job(65, "notebooks/class", 6, fraction(250, _A10S), 180, story=story)
    story = "Vision starts ten 2-GPU trials"
    yield Job(125, "vision/sweep", 10, whole(2, _A100S), story=story)
    story = "Serving wants seven small MIG slices"
    yield Job(185, "serving/rerank", 7, mig_slice("1g.10gb"), 150, story=story)
    story = "Research submits a gang of two 4-GPU workers"
    yield Job(305, "research/finetune", 2, whole(4, _A100S), is_gang=True, story=story)
    story = "Serving now wants three large MIG slices"
    yield Job(365, "serving/summarize", 3, mig_slice("3g.40gb"), story=story)
    story = "Serving asks for 20,000 MiB of a T4"
    yield Job(545, "serving/translate", 1, hami_share(20_000, 50, _T4S), story=story)


def _background() -> Iterator[Job]:
    yield Job(5, "research/loader", 1, whole(0))
    yield Job(210, "serving/embed", 4, hami_share(3000, 20, _T4S), 220)
    yield Job(400, "speech/distill", 2, whole(4, _H100S), 120, is_gang=True)
    yield Job(570, "serving/spell", 1, mig_slice("2g.20gb"))
    # Lengths of patterns that share no factor, so that the day does not repeat itself.
    for turn, minute in enumerate(range(10, DAY_MINUTES, 20)):
        gpus, run_minutes = (2, 1, 4, 1, 2)[turn % 5], (70, 130, 40, 160, 90, 50, 110)[turn % 7]
        yield Job(minute, f"speech/train{turn + 1}", 1, whole(gpus, _H100S), run_minutes)
    for turn, minute in enumerate(range(40, DAY_MINUTES, 40)):
        milli, run_minutes = (500, 250, 300)[turn % 3], (150, 60, 210, 100)[turn % 4]
        yield Job(minute, f"notebooks/lab{turn + 1}", 1, fraction(milli, _A10S), run_minutes)
