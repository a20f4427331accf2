"""A volume's zone and region labels, as node selectors that match what VolumeZone would pass."""

from headrace_schemas import NodeTerm, Requirement
from headrace_schemas.rules import NodeSelector

_ZONE = "topology.kubernetes.io/zone"
_REGION = "topology.kubernetes.io/region"
_SUCCESSORS = {
    "failure-domain.beta.kubernetes.io/zone": _ZONE,
    "failure-domain.beta.kubernetes.io/region": _REGION,
}
_TOPOLOGY_LABELS = (*_SUCCESSORS, _ZONE, _REGION)
_LIST_SEPARATOR = "__"

_NO_TOPOLOGY = NodeTerm(
    labels=tuple(Requirement(key=key, operator="DoesNotExist") for key in _TOPOLOGY_LABELS)
)


def zone_selectors(volume_labels: dict[str, str]) -> tuple[NodeSelector, ...]:
    selectors = []
    for key in _TOPOLOGY_LABELS:
        places = {place.strip() for place in volume_labels.get(key, "").split(_LIST_SEPARATOR)}
        # kube-scheduler disregards the whole label if any entry is empty.
        if "" not in places:
            selectors.append(_selector(key, tuple(sorted(places))))
    return tuple(selectors)


def _selector(key: str, places: tuple[str, ...]) -> NodeSelector:
    terms = [NodeTerm(labels=(Requirement(key=key, operator="In", values=places),))]
    if successor := _SUCCESSORS.get(key):
        lacks_beta = Requirement(key=key, operator="DoesNotExist")
        has_successor = Requirement(key=successor, operator="In", values=places)
        terms.append(NodeTerm(labels=(lacks_beta, has_successor)))
    return (*terms, _NO_TOPOLOGY)
