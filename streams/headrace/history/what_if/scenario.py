"""What a rerun changes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property

from headrace.errors import HeadraceError
from headrace.history.shadow_policy import unmarked
from headrace.kube.cel.results import selector_results
from headrace_schemas.dra import ResourceSlice, SelectorResults
from headrace_schemas.events import Policy
from headrace_schemas.objects import AnyObject, Kind
from headrace_schemas.queues import Queue

CHANGEABLE_KINDS = (
    "Node",
    "Queue",
    "QueuePolicy",
    "Reservation",
    "NextJob",
    "PriorityClass",
    "Topology",
    "ResourceSlice",
    "DeviceClass",
    "DeviceTaintRule",
)

Recorded = Mapping[tuple[Kind, str], AnyObject]


@dataclass(frozen=True)
class Scenario:
    applied: Sequence[AnyObject] = ()
    """Each is there for the whole run, in the place of any recorded one of its name."""
    removed: Sequence[tuple[Kind, str]] = ()
    """Kinds, and patterns for the names of recorded objects."""
    policy: Mapping[str, object] = field(default_factory=dict)
    """Fields of `Policy`. The others stay as recorded."""
    scheduler_names: tuple[str, ...] | None = None
    """Whose pods to rerun, if not those that the log names."""

    @property
    def changes_anything(self) -> bool:
        return bool(self.applied or self.removed or self.policy)

    @cached_property
    def _applied(self) -> set[tuple[Kind, str]]:
        return {(item.collection, item.key) for item in self.applied}

    def removes(self, kind: Kind, key: str) -> bool:
        return (kind, key) not in self._applied and any(
            kind == named and fnmatchcase(key, pattern) for named, pattern in self.removed
        )

    def overrides(self, kind: Kind, key: str) -> bool:
        return (kind, key) in self._applied or self.removes(kind, key)

    def policy_from(self, recorded: Policy) -> Policy:
        names = {"scheduler_names": self.scheduler_names} if self.scheduler_names else {}
        return unmarked(recorded).model_copy(update={**self.policy, **names})

    def objects(self, overridden: Recorded) -> list[AnyObject]:
        """A queue that is replaced keeps its age, since that breaks ties."""
        return [
            item.model_copy(update={"created_ms": old.created_ms})
            if isinstance(old := overridden.get((item.collection, item.key)), Queue)
            else item
            for item in self.applied
        ]

    def with_selector_results(self, versions: Iterable[AnyObject]) -> "Scenario":
        """Each selector meets each slice, where one is recorded and the other applied."""
        slices = [item for item in self.applied if isinstance(item, ResourceSlice)]
        applied = _expressions(self.applied)
        if not (slices or applied):
            return self
        known = [item for item in versions if isinstance(item, ResourceSlice | SelectorResults)]
        results = selector_results(slices, _expressions(known)) + selector_results(known, applied)
        return replace(self, applied=[*results, *self.applied])

    def check_against(self, overridden: Recorded) -> None:
        for named, pattern in self.removed:
            if not any(kind == named and fnmatchcase(key, pattern) for kind, key in overridden):
                raise HeadraceError(
                    f"this history has no {named} {pattern} to remove",
                    "`headrace state` shows the names.",
                )

    def in_words(self, overridden: Recorded) -> list[str]:
        applied = [
            f"{'replace' if (item.collection, item.key) in overridden else 'add'} "
            f"{item.collection} {item.key}"
            for item in self.applied
            if item.collection in CHANGEABLE_KINDS
        ]
        removed = [f"remove {kind} {key}" for kind, key in overridden if self.removes(kind, key)]
        return applied + removed + [f"set {name} to {value}" for name, value in self.policy.items()]


def _expressions(objects: Iterable[AnyObject]) -> dict[str, str]:
    texts = (item.expressions or {} for item in objects if isinstance(item, SelectorResults))
    return {selector: text for each in texts for selector, text in each.items()}
