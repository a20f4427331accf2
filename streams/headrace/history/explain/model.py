"""An explanation, as `headrace explain --json` prints it. docs/explain.md describes each field."""

from typing import Literal

from headrace_schemas.base import Model
from headrace_schemas.decisions import Action, Cause, Reason, Seat
from headrace_schemas.forecasts import Forecast
from headrace_schemas.rows import CardRow, QueueRow, Share, Stage

EventType = Literal[
    "created",
    "changed",
    "pending",
    "held",
    "released",
    "placed",
    "bound",
    "bind_failed",
    "started",
    "evicting",
    "moving",
    "evicted",
    "eviction_failed",
    "terminating",
    "finished",
    "deleted",
    "ignored",
    "unconfirmed",
]
EvictionRule = Literal[
    "over_fair_share",
    "over_quota",
    "priority",
    "move",
    "backfill",
    "time_limit",
    "stale_gang",
    "reservation",
    "unknown",
]


class PodStatus(Model):
    name: str
    uid: str
    stage: Stage | Literal["deleted"]
    node: str | None = None


class TimelineEntry(Model):
    offset: int
    time_ms: int
    event: EventType
    pods: tuple[str, ...]
    message: str


class Failure(Cause):
    message: str


class NodeCount(Model):
    """A node counts once, for the first constraint that it fails."""

    total: int
    fitting: int
    failed: tuple[Failure, ...]


class Finding(Model):
    """Of one pod, in the state after the record at `basis_offset`."""

    pod: str
    job: str
    priority: int
    basis_offset: int
    time_ms: int
    queues: tuple[QueueRow, ...]
    """The job's own, then those above it."""


class NodeOption(Model):
    node: str
    figures: dict[str, float]
    """Before the pod came."""
    lost_on: str | None = None
    """The first measure by which it came behind the chosen node."""


class CardOption(Model):
    card: CardRow
    chosen: bool
    free_milli: int | None = None
    """As the allocator counted it, without what nominated pods were promised."""
    score: float | None = None
    """HAMi's."""


class Placement(Finding):
    offset: int
    action: Action
    held: bool
    seat: Seat
    nodes: NodeCount
    decided_by: str
    message: str
    options: tuple[NodeOption, ...]
    """The chosen node, then the runners-up."""
    cards: tuple[CardOption, ...] = ()
    card_message: str | None = None


class QueueFigures(Model):
    """One of two sibling queues that a reclaim weighed against each other."""

    queue: str
    before: Share
    after: Share
    deserved: Share
    fair_share: Share
    allocatable: Share


class Eviction(Finding):
    offset: int
    uid: str
    node: str | None = None
    action: Action
    outcome: Literal["evicted", "failed", "open"]
    rule: EvictionRule
    message: str
    victims: tuple[str, ...]
    moved_to: str | None = None
    for_job: str | None = None
    for_queue: str | None = None
    for_priority: int | None = None
    wanted: Share | None = None
    taker: QueueFigures | None = None
    giver: QueueFigures | None = None
    ran_ms: int | None = None
    min_runtime_ms: int | None = None


class QueuePosition(Model):
    position: int
    length: int
    ahead: tuple[str, ...]
    """The first few jobs of its queue that come before it."""
    queues_ahead: tuple[str, ...]


class Change(Model):
    kind: str
    message: str
    how: str | None = None
    """What to do to which object, unless the message says so."""
    command: str | None = None
    """A shell command that does it."""


class Remedy(Model):
    changes: tuple[Change, ...]
    """All of them together."""
    node: str
    evicts: tuple[str, ...]


class Waiting(Finding):
    reason: Reason | None = None
    message: str
    nodes: NodeCount | None = None
    line: QueuePosition | None = None
    forecast: Forecast
    remedies: tuple[Remedy, ...] = ()
    tried: tuple[Change, ...] = ()
    """Changes after which the allocator still did not place it."""
    search_cut_short: bool = False
    next_steps: tuple[Change, ...] = ()
    """Where nothing would place it now, what would bring it nearer."""


class Explanation(Model):
    name: str
    kind: Literal["pod", "job"]
    offset: int
    time_ms: int
    pods: tuple[PodStatus, ...]
    timeline: tuple[TimelineEntry, ...]
    timeline_truncated: bool
    eviction: Eviction | None = None
    placement: Placement | None = None
    waiting: Waiting | None = None
