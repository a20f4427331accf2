"""Waiting jobs that ask for the same stand in one line, and each queue's lines stand in order."""

from bisect import bisect_left, insort
from collections.abc import Hashable, Iterable
from operator import attrgetter
from typing import NamedTuple

from headrace.core.jobs.job import BELOW_MINIMUM, Job, JobOrder
from headrace.core.jobs.spec import ONE_POD
from headrace.core.shapes import Shape
from headrace.core.tally import tally

Line = list[Job]

_LISTED_ORDER = attrgetter("listed_order")


class Front(NamedTuple):
    """What a cycle must know of a line to order it, or to pass it over, without a look at it."""

    earliest: JobOrder
    """None of its jobs is served before this."""
    queue: str
    line: Line
    shape: Shape | None
    """If set, the line need not take a turn unless a pod of this shape has room."""

    @classmethod
    def of(cls, line: Line) -> "Front":
        job, shape = line[0], None
        if job.spec.lone and len(job.pods) == 1 and not job.spec.unseen_owner:
            (pod,) = job.pods.values()
            shape = None if pod.setback else pod.shape
        return cls(job.order(BELOW_MINIMUM), job.spec.queue, line, shape)


class Fronts:
    def __init__(self, lines: Iterable[Line] = ()) -> None:
        self.by_queue: dict[str, list[Front]] = {}
        """In order."""
        self.shapes: dict[Shape | None, int] = {}
        """How many have each."""
        self._by_first: dict[Job, Front] = {}
        for line in lines:
            self.add(line)

    def add(self, line: Line) -> None:
        front = self._by_first[line[0]] = Front.of(line)
        insort(self.by_queue.setdefault(front.queue, []), front)
        tally(self.shapes, front.shape, +1)

    def remove(self, first: Job) -> None:
        front = self._by_first.pop(first)
        fronts = self.by_queue[front.queue]
        del fronts[0 if fronts[0] is front else bisect_left(fronts, front)]
        if not fronts:
            del self.by_queue[front.queue]
        tally(self.shapes, front.shape, -1)


def line_up(lines: dict[Hashable, Line], fronts: Fronts, job: Job) -> None:
    """Move the job to where it now belongs, which may be in no line."""
    if job.listed_order is not None:
        line = lines[job.listed_line]
        if line[0] is job:
            fronts.remove(job)
            del line[0]
            if line:
                fronts.add(line)
            else:
                del lines[job.listed_line]
        else:
            del line[bisect_left(line, job.listed_order, key=_LISTED_ORDER)]
        job.listed_line = job.listed_order = None
    if job.unplaced_count:
        job.listed_line, job.listed_order = _signature(job), job.order()
        line = lines.setdefault(job.listed_line, [])
        insort(line, job, key=_LISTED_ORDER)
        if line[0] is job:
            if len(line) > 1:
                fronts.remove(line[1])
            fronts.add(line)


def _signature(job: Job) -> Hashable:
    spec = job.spec
    if not spec.lone or spec.problem or spec.unseen_owner or len(job.pods) > 1:
        return spec.id
    (pod,) = job.pods.values()
    layout = None if spec.layout is ONE_POD or spec.layout == ONE_POD else spec.layout
    return spec.queue, spec.priority, spec.preemptible, spec.preempts, layout, pod.shape
