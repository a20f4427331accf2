"""ClusterState: everything that the log has said so far."""

from bisect import bisect_left, insort
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from headrace.core.chain import Chain
from headrace.core.digest import Digest
from headrace.core.ledger import Ledger
from headrace.core.placement.columns import Columns
from headrace.core.pods import PodState, turn
from headrace.core.shapes import Shape, Shapes
from headrace_schemas.events import Policy
from headrace_schemas.objects import Kind, Namespace, StorageClass, Volume, VolumeClaim

DEFAULT_POOL = "default"
DEFAULT_QUEUE = "default"


class ClusterState:
    def __init__(self, pool: str = DEFAULT_POOL) -> None:
        self.pool = pool
        self.chain = Chain()
        self.digest = Digest()
        self.policy = Policy()
        self.now_ms = 0
        self.wake_ms: int | None = None
        self.revision = 0
        """Grows with every change that could alter a decision, apart from time passing."""

        self.watches: dict[Kind, bool] = {}
        """Whether the informer's view of each kind is complete and current."""
        self.listed: dict[Kind, set[str]] = {}
        """The keys seen so far by each list that is under way."""

        self.ledger = Ledger()
        self.shapes = Shapes()
        self.pods: dict[str, PodState] = {}
        self.lines: dict[Shape, list[PodState]] = {}
        """Our pending pods by shape, each line in serving order."""
        self.outstanding: dict[str, PodState] = {}
        """The pods whose bind has no outcome yet, oldest command first."""
        self.namespaces: dict[str, Namespace] = {}
        self.claims: dict[str, VolumeClaim] = {}
        self.volumes: dict[str, Volume] = {}
        self.storage_classes: dict[str, StorageClass] = {}

        self.columns = Columns(self.ledger)
        """A cache for `decide`. No result depends on what it holds."""

    @property
    def current(self) -> bool:
        """Whether the state can be trusted to describe the cluster."""
        return bool(self.watches) and all(self.watches.values())

    def namespace_labels(self, name: str) -> Mapping[str, str]:
        namespace = self.namespaces.get(name)
        return namespace.labels if namespace else {}

    @contextmanager
    def editing(self, pod: PodState) -> Iterator[None]:
        """Every lasting change to a pod goes through here, to keep what derives from it right."""
        self._unindex(pod)
        yield
        self._index(pod)

    def add_pod(self, pod: PodState) -> None:
        self.pods[pod.key] = pod
        self._index(pod)

    def remove_pod(self, pod: PodState) -> None:
        self._unindex(pod)
        if pod.node is not None:
            self.ledger.release(pod)
        del self.pods[pod.key]
        self.outstanding.pop(pod.key, None)
        self.digest.drop(pod.key)

    def _unindex(self, pod: PodState) -> None:
        if pod.node is not None:
            self.ledger.nodes[pod.node].updated_at = self.chain.offset
        elif pod.stage == "pending":
            line = self.lines[pod.shape]
            del line[bisect_left(line, turn(pod), key=turn)]
            if not line:
                del self.lines[pod.shape]

    def _index(self, pod: PodState) -> None:
        stage = pod.stage
        pod.updated_at = self.chain.offset
        if pod.node is not None:
            self.ledger.nodes[pod.node].updated_at = self.chain.offset
        elif stage == "pending":
            insort(self.lines.setdefault(pod.shape, []), pod, key=turn)
        if stage != "pending":
            pod.report = None
        if pod.command:
            self.outstanding[pod.key] = pod
        else:
            self.outstanding.pop(pod.key, None)
        self.digest.put(pod.key, f"{pod.uid} {pod.updated_at} {stage} {pod.node} {pod.cards}")
