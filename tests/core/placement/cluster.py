"""A simulated cluster that takes manifests, and builders of the rules that go in them."""

from headrace.kube.objects.kinds import SOURCES
from headrace.simulation.cluster import Simulation
from headrace_schemas.events import Policy

HOSTNAME = "kubernetes.io/hostname"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"

_READERS = {source.api_kind: source.read for source in SOURCES}


class Cluster:
    """Pods are served in the order of their names, and ties go to the first node by name."""

    def __init__(self, *manifests, placement="binpack"):
        self.simulation = Simulation(Policy(placement=placement), keep_log=True)
        self.create(*manifests)

    def create(self, *manifests):
        self.simulation.create(map(slim, manifests))

    def delete(self, *manifests):
        self.simulation.delete(map(slim, manifests))

    def place(self, *pods):
        """Submit pods together, and return the node of each, or None."""
        self.create(*pods)
        self.simulation.schedule()
        return [self.simulation.state.pods[slim(pod).key].node for pod in pods]

    def verdict(self, pod):
        assert self.place(pod) == [None]
        return self.simulation.state.pods[slim(pod).key].report.verdict


def slim(manifest):
    metadata = manifest["metadata"]
    identified = manifest | {"metadata": {"uid": f"uid-{metadata['name']}"} | metadata}
    return _READERS[manifest["kind"]](identified).object


def namespace(name, **labels):
    return {"kind": "Namespace", "metadata": {"name": name, "labels": labels}}


def node_term(key, *values):
    return {"matchExpressions": [{"key": key, "operator": "In", "values": list(values)}]}


def pod_term(app, over=HOSTNAME, **fields):
    return {"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": over, **fields}


def requires(kind, term):
    return {kind: {REQUIRED: [term]}}


def prefers(kind, term, weight=1):
    return {kind: {PREFERRED: [{"weight": weight, "podAffinityTerm": term}]}}


def spread(app, over=HOSTNAME, when="DoNotSchedule"):
    return [pod_term(app, over, maxSkew=1, whenUnsatisfiable=when)]


def feasible_nodes_of(search):
    return sorted(search.columns.nodes[row].name for row in search.feasible_rows())
