"""Writing the status of a custom resource that others may write too, and shares within it."""

from collections.abc import Callable

from headrace.core.messages import quantity
from headrace.kube.api import MERGE, Api, Json
from headrace_schemas.devices import WHOLE_CARD_MILLI
from headrace_schemas.rows import Share

GPU = "nvidia.com/gpu"


async def update_status(api: Api, path: str, fields_for: Callable[[Json], Json]) -> None:
    """Replace those fields that differ. None removes one, and the rest are left alone."""
    while found := await api.find(f"{path}/status"):
        old = found.get("status") or {}
        changes = {
            name: _replacing(old.get(name), value)
            for name, value in fields_for(found).items()
            if value != old.get(name)
        }
        if not changes or await api.patch(f"{path}/status", found, {"status": changes}, MERGE):
            return


def conditions_of(found: Json, field: str) -> list[Json]:
    return (found.get("status") or {}).get(field) or []


def _replacing(old: object, new: object) -> object:
    """A merge patch keeps every key that it does not name."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return {key: _replacing(old.get(key), new.get(key)) for key in old | new}


def resource_list(share: Share) -> dict[str, str]:
    """What is unlimited is left out, as in a ResourceQuota."""
    milli = round(share.gpu * WHOLE_CARD_MILLI)
    cards, part = divmod(milli, WHOLE_CARD_MILLI)
    spelled = {
        GPU: f"{milli}m" if part else str(cards),
        "cpu": quantity("cpu", share.cpu),
        "memory": quantity("memory", share.memory),
    }
    return {name: text for name, text in spelled.items() if not text.startswith("-")}
