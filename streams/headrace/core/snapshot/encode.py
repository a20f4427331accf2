"""A state to a snapshot's lines."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice

from headrace.core.snapshot.lines import Line
from headrace.core.state import ClusterState

# A line takes a few milliseconds to make, and its caller can do other work before the next.
ENTRIES_PER_LINE = 128


def encode(state: ClusterState) -> Iterator[bytes]:
    """The state must not change until the last line has been taken.

    The same log gives the same bytes, whether or not `decide` has tried things on the state.
    """
    for name, section in _sections(state):
        entries = iter(section)
        while part := tuple(islice(entries, ENTRIES_PER_LINE)):
            yield Line.model_validate({name: part}, from_attributes=True).encode() + b"\n"


def _sections(state: ClusterState) -> Iterator[tuple[str, Iterable[object]]]:
    feuds, history, catalog = state.feuds, state.history, state.catalog
    yield "state", [(state, feuds, history)]
    yield "listed", ((kind, sorted(keys)) for kind, keys in state.listed.items())
    collections = (items.values() for _, items in sorted(catalog.collections.items()))
    yield "objects", chain.from_iterable(collections)
    yield "budget_offsets", catalog.budget_offsets.items()
    yield "nodes", (host for _, host in sorted(state.ledger.nodes.items()) if host.node)
    pods = [*state.pods.values(), *state.stand_ins.values()]
    shapes = {shape: at for at, shape in enumerate(dict.fromkeys(pod.shape for pod in pods))}
    yield "needs", (shape.needs for shape in shapes)
    yield "pods", ((pod, shapes[pod.shape], state.sources_of(pod)) for pod in pods)
    yield "jobs", ((job, tuple(job.pods)) for job in state.roster.jobs.values())
    yield "outstanding", state.outstanding
    yield "partitioning", state.partitioning
    yield "feuds", feuds.by_lineage.items()
    # These take their order from an index, and a rebuilt index has another.
    yield "buckets", ((at, dict(sorted(each.items()))) for at, each in history.buckets.items())
    yield "usage", sorted(history.usage.items())
    yield "learner", filter(None, [state.learner])
    yield "digest", state.digest.hashes()
