"""What a random world may contain, and the combinations that the tests use."""

from enum import Flag, auto
from random import Random
from typing import NamedTuple


class Feature(Flag):
    # Objects, and their fields.
    POD_GROUPS = auto()
    SINGLE_PODS = auto()
    """Bare, or of a ReplicaSet, which may make them a gang."""
    QUEUES = auto()
    LIMITS = auto()
    CPU_QUOTAS = auto()
    MIN_RUNTIMES = auto()
    SUBGROUPS = auto()
    SPARE_SUBGROUPS = auto()
    """Jobs that need only some of their subgroups, on two levels."""
    TOPOLOGY = auto()
    BUDGETS = auto()
    NODE_RULES = auto()
    """Selectors, taints, cordons, gates and few pod slots."""
    POD_RULES = auto()
    """Affinity and spread."""
    NAMESPACES = auto()
    """Two, whose labels change and are selected by affinity."""
    HOST_PORTS = auto()
    VOLUMES = auto()
    FRACTIONS = auto()
    DEVICE_PLUGINS = auto()
    """Time-slicing, HAMi, TKE, MIG and MPS."""
    STARVATION = auto()
    """Nodes are kept for a job that has waited for a minute."""
    RESERVATIONS = auto()
    """They come, change and go, and some pods have time limits."""
    NEXT_JOBS = auto()
    QUEUE_POLICIES = auto()
    """Nodes have GPU models, which some pods select."""
    CLAIMS = auto()
    """Most nodes publish their GPUs by DRA: whole, in partitions and in shares."""

    # What happens to them.
    NODE_CHANGES = auto()
    QUEUE_CHANGES = auto()
    SETTING_CHANGES = auto()
    """To the policy, and to objects of any other kind."""
    POD_CHANGES = auto()
    LOST_PODS = auto()
    """Single pods of a job finish or are deleted, and its minimum changes."""
    STUCK_PODS = auto()
    FOREIGN_PODS = auto()
    RACES = auto()
    """Events land between a decision's basis and the decision. Commands fail, or end late."""
    FAILOVERS = auto()
    """Decisions are fenced or sent twice."""
    TIME_LIMITS = auto()
    """Most jobs are new, and declare limits, which some overrun."""


class Profile(NamedTuple):
    rounds: int
    always: Feature
    optional: Feature = Feature(0)
    """Each seed has about half of these. Together they would mask one another."""

    def features(self, seed):
        chance = Random(f"features of {seed}")
        return Feature(
            self.always.value + sum(f.value for f in self.optional if chance.random() < 0.5)
        )


F = Feature
_CHANGES = F.NODE_CHANGES | F.POD_CHANGES | F.LOST_PODS | F.FOREIGN_PODS
_MIXED = _CHANGES | F.POD_GROUPS | F.SINGLE_PODS | F.QUEUE_CHANGES | F.SETTING_CHANGES | F.RACES
_RULES = F.LIMITS | F.MIN_RUNTIMES | F.SUBGROUPS | F.TOPOLOGY | F.BUDGETS | F.NODE_RULES
_EXTRAS = _RULES | F.HOST_PORTS | F.FRACTIONS | F.STARVATION | F.STUCK_PODS | F.FAILOVERS

# So simple that a search of every placement can tell whether a victim was needed.
PLAIN = Profile(8, F.POD_GROUPS | F.QUEUES | F.LIMITS)
STARVING = Profile(8, PLAIN.always | F.STARVATION)
_BREAKING = F.POD_GROUPS | F.STARVATION | F.LOST_PODS | F.STUCK_PODS | F.FOREIGN_PODS
BROKEN_GANGS = Profile(10, _BREAKING | F.QUEUES | F.LIMITS | F.CPU_QUOTAS | F.QUEUE_CHANGES)
SPARE = Profile(12, _BREAKING | F.QUEUES | F.SPARE_SUBGROUPS, F.MIN_RUNTIMES | F.TOPOLOGY | F.RACES)
TIMED = Profile(
    14, _BREAKING | F.TIME_LIMITS, F.QUEUES | F.LIMITS | F.MIN_RUNTIMES | F.SINGLE_PODS | F.TOPOLOGY
)
WITHOUT_QUEUES = Profile(10, _BREAKING)
RESERVED = Profile(
    12,
    _BREAKING | F.RESERVATIONS,
    F.QUEUES | F.NEXT_JOBS | F.SUBGROUPS | F.TOPOLOGY | F.MIN_RUNTIMES | F.SINGLE_PODS | F.BUDGETS,
)
RESERVED_RACING = Profile(50, _MIXED | F.QUEUES | F.RESERVATIONS, F.NEXT_JOBS | F.NODE_RULES)
POLICIES = Profile(
    10,
    PLAIN.always | F.QUEUE_POLICIES,
    F.STARVATION | F.LOST_PODS | F.FRACTIONS | F.SUBGROUPS | F.MIN_RUNTIMES | F.QUEUE_CHANGES,
)
POLICIES_RACING = Profile(40, _MIXED | F.QUEUES | F.QUEUE_POLICIES, _EXTRAS | F.DEVICE_PLUGINS)
RACING = Profile(80, _CHANGES | F.SINGLE_PODS | F.FRACTIONS | F.RACES | F.FAILOVERS)
AFFINITY = Profile(50, _CHANGES | F.SINGLE_PODS | F.NODE_RULES | F.POD_RULES | F.NAMESPACES)
MIXED = Profile(
    40, _MIXED | F.QUEUES, _EXTRAS | F.POD_RULES | F.NAMESPACES | F.VOLUMES | F.CPU_QUOTAS
)
DEVICES = Profile(40, _MIXED | F.QUEUES | F.DEVICE_PLUGINS, _EXTRAS)
CLAIMS = Profile(8, PLAIN.always | F.CLAIMS | F.LOST_PODS, F.TOPOLOGY | F.STARVATION | F.SUBGROUPS)
CLAIMS_RACING = Profile(40, _MIXED | F.QUEUES | F.CLAIMS, _EXTRAS)
# Between them, these worlds of `DEVICES` have nodes of every kind.
EVERY_PLUGIN_SEEDS = (1, 2, 23)
# Short worlds that between them have every kind of record, as a profile and a seed.
SAMPLES = {
    "mixed": (MIXED._replace(rounds=30), 0),
    "starving": (STARVING, 0),
    "racing": (RACING._replace(rounds=25), 0),
    **{f"devices-{seed}": (DEVICES._replace(rounds=20), seed) for seed in EVERY_PLUGIN_SEEDS},
}
