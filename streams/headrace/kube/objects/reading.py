"""The result of reading one object, and the limit on its size."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

from headrace.kube.objects.metadata import MAX_NAME_CHARS
from headrace.kube.objects.validation import MAX_OBJECT_BYTES
from headrace_schemas.objects import AnyObject

MAX_KEPT_RESOURCES = 64

_BASIC_RESOURCES = ("cpu", "memory", "ephemeral-storage", "pods")

ObjectT = TypeVar("ObjectT", bound=AnyObject)


class Reading(NamedTuple):
    object: AnyObject
    problem: str | None
    """What was unreadable, in one line. `object` is then in its safest form."""


def within_limit(
    slim: ObjectT, problem: str | None, smaller_forms: Callable[[ObjectT, str], Iterable[ObjectT]]
) -> Reading:
    """Return `slim` or, if one record could not carry it, the first smaller form that fits."""
    size = len(slim.encode())
    if size <= MAX_OBJECT_BYTES:
        return Reading(slim, problem)
    problem = (
        f"its scheduling fields take {size:,} bytes, over the limit of "
        f"{MAX_OBJECT_BYTES // 1024} KiB"
    )
    for form in smaller_forms(slim, problem):
        slim = form
        if len(slim.encode()) <= MAX_OBJECT_BYTES:
            break
    return Reading(slim, problem)


def main_resources(resources: dict[str, int]) -> dict[str, int]:
    """Cut a list of resources down to a bounded size, keeping the basic ones."""
    names = [name for name in resources if len(name) <= MAX_NAME_CHARS]
    names.sort(key=lambda name: name not in _BASIC_RESOURCES)
    return {name: resources[name] for name in sorted(names[:MAX_KEPT_RESOURCES])}
