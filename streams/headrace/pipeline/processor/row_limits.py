"""Keeping a table's row within one Kafka record, with its totals intact."""

from collections import Counter
from collections.abc import Sequence, Sized

from headrace.kube.event_recorder import MAX_MESSAGE_CHARS
from headrace.log.interface import MAX_MESSAGE_BYTES
from headrace_schemas.rows import JobRow, NodeRow, PodRow, QueueRow

# Faust's producer counts the key and the framing towards the same limit.
MAX_ROW_BYTES = MAX_MESSAGE_BYTES - 10_000
# What a row that is over the limit keeps of each list.
MAX_LISTED_POD_BYTES = 256 * 1024
MAX_LISTED_NAMES = 250
MAX_SUMMED_RESOURCES = 16
# No pod or node can have this name.
SEVERAL = "*"

Row = JobRow | NodeRow | QueueRow


def row_value(row: Row) -> bytes:
    if len(value := row.encode()) <= MAX_ROW_BYTES:
        return value
    match row:
        case JobRow():
            return _shortened_job(row).encode()
        case NodeRow():
            return _shortened_node(row).encode()
        case QueueRow():
            return _shortened_queue(row).encode()


def _shortened_job(job: JobRow) -> JobRow:
    """A consumer that adds up the entries of `pods` gets the same totals."""
    listed: list[PodRow] = []
    rest: dict[object, list[PodRow]] = {}
    room = MAX_LISTED_POD_BYTES
    for pod in job.pods:
        if room > 0 and (room := room - len(pod.encode())) > 0:
            listed.append(pod)
        else:
            rest.setdefault((pod.stage, pod.reason, pod.node is None), []).append(pod)
    return job.model_copy(update={"pods": (*listed, *map(_summed, rest.values()))})


def _summed(pods: Sequence[PodRow]) -> PodRow:
    requests: Counter[str] = Counter()
    for pod in pods:
        requests.update(pod.requests)
    # A PodGroup's status quotes the last pod that has each reason.
    last = pods[-1]
    names = sorted(requests, key=lambda name: (name not in ("cpu", "memory"), name))
    return PodRow(
        name=SEVERAL,
        uid=SEVERAL,
        count=len(pods),
        stage=last.stage,
        node=last.node and SEVERAL,
        gpu_milli=sum(pod.gpu_milli for pod in pods),
        requests={name: requests[name] for name in names[:MAX_SUMMED_RESOURCES]},
        reason=last.reason,
        message=last.message and last.message[:MAX_MESSAGE_CHARS],
        blocking_queue=last.blocking_queue,
    )


def _shortened_node(node: NodeRow) -> NodeRow:
    """What comes from the Node is limited already. Pods with a `nodeName` come in any number."""
    kept: dict[str, Sized] = {
        "pods": node.pods[:MAX_LISTED_NAMES],
        "held_for": node.held_for[:MAX_LISTED_NAMES],
        "used": {name: used for name, used in node.used.items() if name in node.allocatable},
    }
    omitted = Counter({name: len(getattr(node, name)) - len(part) for name, part in kept.items()})
    omitted["cards.pods"] = sum(len(card.pods) for card in node.cards)
    cards = tuple(card.model_copy(update={"pods": ()}) for card in node.cards)
    return node.model_copy(update=kept | {"cards": cards, "omitted": dict(+omitted)})


def _shortened_queue(queue: QueueRow) -> QueueRow:
    children = queue.children[:MAX_LISTED_NAMES]
    omitted = {"children": len(queue.children) - len(children)}
    return queue.model_copy(update={"children": children, "omitted": omitted})
