"""Recording each pod's runs as a state is folded, for reports and bills.

No decision depends on them, so they are outside the state. Each snapshot is stored with the runs
that ended since the last, and those that are under way, so a report need not fold the whole log.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import orjson

from headrace.core.ledger.pods import PodState
from headrace.core.projections.grouping import MAX_OWNER_DEPTH
from headrace.core.projections.jobs import JobSpec
from headrace.core.snapshot_tables import pack, unpack
from headrace.core.state import ClusterState
from headrace_schemas.devices import WHOLE_CARD_MILLI
from headrace_schemas.groups import Workload
from headrace_schemas.runs import Ending, Run

MILLI_MS_PER_GPU_HOUR = WHOLE_CARD_MILLI * 3_600_000
# An informer writes each minute, so a longer leap is an outage, or a clock that jumped.
LEAP_MS = 2 * 60_000
MAX_LEAPS = 64

Labels = dict[str, str]


class PodRun(NamedTuple):
    """Snapshots store their fields by position, so a new field goes last and has a default."""

    pod: str
    uid: str
    job: str
    job_created_ms: int
    """Tells a job from an earlier one of its name."""
    owners: tuple[str, ...]
    queue: str
    priority: int
    created_ms: int
    node: str | None
    """None for a pod that is waiting, or that went without ever having run."""
    gpu_milli: int
    by_model: dict[str, int]
    cpu: int
    memory: int
    bound_ms: int
    """Before `start_ms` if it was found running, or goes on from another run."""
    start_offset: int
    start_ms: int
    end_offset: int = 0
    end_ms: int = 0
    duration_ms: int = 0
    ending: Ending | Literal["Cancelled"] | None = None


@dataclass(slots=True)
class _Tracked:
    """A pod of ours that has not ended."""

    run: PodRun
    steady_ms: int
    """When its run began."""
    spec: JobSpec | None = None
    """Its job's, when its owners were last looked up."""
    evicted: bool = False
    """The pod forgets that when it gives up its place."""


class RunRecorder:
    def __init__(self, state: ClusterState, stored: bytes | None = None) -> None:
        """`stored` is what `under_way` gave at this state. Without it, all runs begin here."""
        self._state, self._pods = state, dict[str, _Tracked]()
        self.since_offset = state.chain.offset
        """Where the first recorder of its line began."""
        self.ended: list[tuple[PodRun, Labels]] = []
        self.started: list[PodRun] = []
        """The pods that the last record gave a node."""
        self._leaps: list[tuple[int, int, int]] = []
        """In log time from and to, and in steady time from."""
        self._times = state.now_ms, state.steady_ms
        state.changed_pods = {}
        if stored is None:
            for pod in state.pods.values():
                self._look_at(pod)
            return
        self.since_offset, leaps, pods = orjson.loads(stored)
        self._leaps = list(map(tuple, leaps))
        for fields, steady_ms in pods:
            run = PodRun(*fields)
            run, evicted = run._replace(owners=tuple(run.owners)), state.pods[run.pod].evicted
            self._pods[run.pod] = _Tracked(run, steady_ms, evicted=evicted)

    def observe(self) -> list[tuple[PodRun, Labels]]:
        """Call after each record. Returns the runs that it ended, which `ended` has too."""
        state, known, self.started = self._state, len(self.ended), []
        if self._times[0] != state.now_ms:
            self._note_time()
        self._times = state.now_ms, state.steady_ms
        if changed := state.changed_pods:
            state.changed_pods = {}
            # Pods that have gone come first, since a namesake may have taken the key.
            for pod in sorted(changed, key=lambda pod: state.pods.get(pod.key) is pod):
                if not pod.replaces:
                    self._look_at(pod)
            if len(self.ended) > known + 1:
                self.ended[known:] = sorted(self.ended[known:], key=lambda each: order(each[0]))
        return self.ended[known:]

    def so_far(self) -> list[tuple[PodRun, Labels]]:
        """The pods that run or wait now, each with its duration up to now and no ending."""
        pods = self._state.pods
        tracked = sorted(self._pods.items())
        return [(self._until_now(each, None), pods[key].labels) for key, each in tracked]

    def under_way(self) -> bytes:
        pods = [(tuple(each.run), each.steady_ms) for _, each in sorted(self._pods.items())]
        return orjson.dumps((self.since_offset, self._leaps, pods))

    def _look_at(self, pod: PodState) -> None:
        state, tracked, job = self._state, self._pods.get(pod.key), pod.job
        if job is None or pod.finished or state.pods.get(pod.key) is not pod:
            if tracked:
                self._end(tracked, pod, _ending_of(tracked, pod))
                del self._pods[pod.key]
            return
        node, spec = None if pod.nominated else pod.node, job.spec
        if tracked is None:
            self._begin(pod, spec, node, None)
            return
        run, charge, is_respecified = tracked.run, pod.charge, tracked.spec is not spec
        tracked.evicted = pod.evicted
        is_same = (run.node, run.gpu_milli, run.cpu, run.memory) == (node, *charge.basic)
        if is_respecified or not (is_same and run.by_model == charge.gpus_by_model):
            self._begin(pod, spec, node, tracked)
        # Where a gang's pods disagree, one of them may move all the others to another queue.
        if is_respecified and run.queue != spec.queue:
            for other in job.pods.values():
                if (known := self._pods.get(other.key)) and known.run.queue != spec.queue:
                    self._begin(other, spec, None if other.nominated else other.node, known)

    def _begin(self, pod: PodState, spec: JobSpec, node: str | None, last: _Tracked | None) -> None:
        state, charge, before = self._state, pod.charge, last and last.run
        now_ms = bound_ms = state.now_ms
        if before is None and node and pod.command is None:
            bound_ms = min(now_ms, pod.started_ms or pod.created_ms or now_ms)
        run = PodRun(
            pod.key,
            pod.uid,
            spec.id if state.chain.format >= 2 else spec.title,
            spec.created_ms,
            last.run.owners if last and last.spec is spec else _owners(state, pod),
            spec.queue,
            spec.priority,
            before.created_ms if before else min(pod.created_ms or now_ms, now_ms),
            node,
            pod.asked_gpu_milli,
            charge.gpus_by_model,
            charge.cpu,
            charge.memory,
            before.bound_ms if before and node and before.node == node else bound_ms,
            state.chain.offset,
            now_ms,
        )
        if last and before and before.node:
            if _billed_as(before) == _billed_as(run):
                last.spec = spec
                last.run = run._replace(start_offset=before.start_offset, start_ms=before.start_ms)
                return
            self._end(last, pod, "Changed" if before.node == node else "Unbound")
        if node and pod.command and not (before and before.node) and pod.backoff is None:
            self.started.append(run)
        self._pods[pod.key] = _Tracked(run, state.steady_ms, spec, pod.evicted)

    def _end(self, tracked: _Tracked, pod: PodState, ending: Ending | Literal["Cancelled"]) -> None:
        self.ended.append((self._until_now(tracked, ending), pod.labels))

    def _until_now(self, tracked: _Tracked, ending: Ending | Literal["Cancelled"] | None) -> PodRun:
        state, run = self._state, tracked.run
        duration_ms = max(0, state.steady_ms - tracked.steady_ms) if run.node else 0
        return PodRun._make((*run[:_BEGUN], state.chain.offset, state.now_ms, duration_ms, ending))

    def _note_time(self) -> None:
        """If log time is set back into a leap, then that much of the leap never passed."""
        (from_ms, steady_ms), state, leaps = self._times, self._state, self._leaps
        if (passed_ms := state.steady_ms - steady_ms) > LEAP_MS:
            leaps.append((from_ms, from_ms + passed_ms, steady_ms))
            del leaps[:-MAX_LEAPS]
        while state.now_ms < from_ms and leaps and state.now_ms < leaps[-1][1]:
            leap_from_ms, leap_to_ms, leap_steady_ms = leaps.pop()
            if leap_from_ms <= state.now_ms:
                never_ms = min(from_ms - state.now_ms, leap_to_ms - leap_from_ms)
                for each in self._pods.values():
                    each.steady_ms += never_ms * (each.steady_ms <= leap_steady_ms)


_BEGUN = PodRun._fields.index("end_offset")


def order(run: PodRun) -> tuple[int, str, int]:
    """In which runs are published."""
    return run.end_offset, run.pod, run.start_offset


def encode_ended(ended: list[tuple[PodRun, Labels]]) -> bytes:
    """By column. The labels have a line of their own, since most reports can do without them."""
    columns = [pack(column) for column in zip(*(run for run, _ in ended), strict=True)]
    labels = pack([labels for _, labels in ended])
    return orjson.dumps((len(ended), columns)) + b"\n" + orjson.dumps(labels)


def decode_ended(stored: bytes, *, with_labels: bool) -> list[tuple[PodRun, Labels]]:
    first, _, second = stored.partition(b"\n")
    count, columns = orjson.loads(first)
    runs = map(PodRun, *(unpack(column, count) for column in columns)) if count else ()
    labels = unpack(orjson.loads(second) if with_labels else ([Labels()], []), count)
    return list(zip(runs, labels, strict=True))


def published(run: PodRun, labels: Labels, state: ClusterState) -> Run | None:
    """None for a pod that never ran."""
    if run.node is None or run.ending is None or run.ending == "Cancelled":
        return None
    return Run(
        id=f"{state.chain.log_id}/{state.pool}/{run.start_offset}/{run.pod}",
        pool=state.pool,
        offset=run.end_offset,
        start_offset=run.start_offset,
        pod=run.pod,
        uid=run.uid,
        job=run.job,
        owners=run.owners,
        labels=labels,
        queue=run.queue,
        node=run.node,
        resources={"gpu": run.gpu_milli, "cpu": run.cpu, "memory": run.memory},
        gpus_by_model=run.by_model,
        start_ms=run.start_ms,
        end_ms=run.end_ms,
        duration_ms=run.duration_ms,
        gpu_hours=run.gpu_milli * run.duration_ms / MILLI_MS_PER_GPU_HOUR,
        ending=run.ending,
    )


def _billed_as(run: PodRun) -> tuple[object, ...]:
    return run.node, run.queue, run.gpu_milli, run.by_model, run.cpu, run.memory


def _ending_of(tracked: _Tracked, pod: PodState) -> Ending | Literal["Cancelled"]:
    if tracked.run.node is None:
        return "Cancelled"
    if tracked.evicted:
        return "Evicted"
    if pod.phase == "Succeeded":
        return "Succeeded"
    # A pod that is stopped ends as failed, which says nothing of its work.
    return "Failed" if pod.phase == "Failed" and not pod.terminating else "Deleted"


def _owners(state: ClusterState, pod: PodState) -> tuple[str, ...]:
    names, owner = list[str](), pod.membership.owner
    while owner and len(names) < MAX_OWNER_DEPTH:
        names.append(f"{owner.collection.partition('.')[0]}/{owner.name}")
        found = state.catalog.find(owner.collection, f"{pod.namespace}/{owner.name}")
        if not isinstance(found, Workload | PodState) or found.uid != owner.uid:
            break
        owner = found.owner if isinstance(found, Workload) else found.membership.owner
    return tuple(names)
