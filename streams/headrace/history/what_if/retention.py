"""Keeping groups, owners and volumes for pods that outlive their recorded ends in a rerun."""

from collections import Counter
from collections.abc import Hashable, Iterator

from headrace_schemas.events import ObjectDeleted
from headrace_schemas.groups import Reference, Workload
from headrace_schemas.objects import AnyObject, Kind, Pod, VolumeClaim

_Name = tuple[Kind, str]


class Retention:
    def __init__(self) -> None:
        self._needs: dict[Hashable, list[_Name]] = {}
        self._users: Counter[_Name] = Counter()
        self._postponed: dict[_Name, ObjectDeleted] = {}

    def hold(self, holder: Hashable, item: AnyObject) -> None:
        """Keep what the item refers to, until the holder lets go."""
        if holder not in self._needs and (needs := list(_references(item))):
            self._needs[holder] = needs
            self._users.update(needs)

    def let_go(self, holder: Hashable) -> Iterator[ObjectDeleted]:
        """Yield the deletions that were waiting only for this holder."""
        for name in self._needs.pop(holder, ()):
            self._users[name] -= 1
            if not self._users[name]:
                del self._users[name]
                if postponed := self._postponed.pop(name, None):
                    yield from self.delete(postponed)

    def upsert(self, item: AnyObject) -> None:
        self._postponed.pop((item.collection, item.key), None)
        self.hold((item.collection, item.key), item)

    def delete(self, deletion: ObjectDeleted) -> Iterator[ObjectDeleted]:
        name = deletion.kind, deletion.key
        if name in self._users:
            self._postponed[name] = deletion
        else:
            yield deletion
            yield from self.let_go(name)


def _references(item: AnyObject) -> Iterator[_Name]:
    references: tuple[Reference | None, ...] = ()
    if isinstance(item, Pod):
        yield from (("VolumeClaim", f"{item.namespace}/{c.name}") for c in item.needs.claims or ())
        if item.membership:
            references = item.membership.group, item.membership.owner
    elif isinstance(item, Workload):
        references = (item.owner,)
    elif isinstance(item, VolumeClaim) and item.volume:
        yield "Volume", item.volume
    namespace = item.key.partition("/")[0]
    yield from ((each.collection, f"{namespace}/{each.name}") for each in references if each)
