"""Shares as Kubernetes' lists of resources."""

from headrace.core.messages import quantity
from headrace_schemas.devices import WHOLE_CARD_MILLI
from headrace_schemas.rows import Share

GPU = "nvidia.com/gpu"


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
