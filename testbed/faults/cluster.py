"""The rest of Kubernetes: kubelets, HAMi's device plugin, and the controllers of pods."""

from collections.abc import Callable
from random import Random

from headrace.clock import now_ms, timestamp
from testbed.agents.hami import LOCK, PHASE
from testbed.faults.loop import VirtualLoop
from testbed.faults.network import spread
from testbed.faults.referee import Referee, Violation
from testbed.faults.room import shortage
from testbed.faults.store import Change, Store, is_leaving, name_of, node_of, uid_of
from testbed.manifests import Json

ORPHAN_PATIENCE_S = 10


class Cluster:
    def __init__(self, loop: VirtualLoop, chance: Random, store: Store, referee: Referee) -> None:
        self._loop, self._chance, self._store, self._referee = loop, chance, store, referee
        self.wanted: dict[str, Json] = {}
        """The pods that are made again, under the same name, whenever they are gone."""
        self.exit_s: dict[str, float] = {}
        """How long these pods take to terminate."""
        self.rejects: set[str] = set()
        """The pods that their kubelet turns away before any plugin is called."""
        store.observers.append(self._observe)

    def keep(self, *pods: Json) -> None:
        for pod in pods:
            self.wanted[name_of(pod)] = pod
            self._replace(name_of(pod))

    def resync(self) -> None:
        """After a restore, kubelets and controllers take up whatever they find."""
        for pod in self._store.pods.values():
            if is_leaving(pod) or pod["status"]["phase"] == "Failed":
                self._later(spread(self._chance, 0.1, 5), self._remove, pod)
            elif node_of(pod):
                self._later(spread(self._chance, 0.05, 2), self._admit, pod)
        for name in self.wanted:
            self._loop.after(spread(self._chance, 0.001, 2), self._replace, name)

    def _observe(self, change: Change) -> None:
        old, new = change.old, change.new
        if change.restored:
            return
        if change.resource == "nodes" and new is None:
            for pod in self._store.pods.values():
                if node_of(pod) == name_of(old):
                    self._later(ORPHAN_PATIENCE_S, self._remove, pod)
        elif change.resource == "pods":
            if new is None:
                self._loop.after(spread(self._chance, 0.001, 2), self._replace, name_of(old))
            elif node_of(new) and not node_of(old):
                self._later(spread(self._chance, 0.05, 2), self._admit, new)
            elif new["status"]["phase"] == "Failed" and name_of(new) in self.wanted:
                self._later(spread(self._chance, 0.1, 2), self._remove, new)
            elif old and is_leaving(new) and not is_leaving(old):
                exit_s = self.exit_s.get(name_of(new)) or spread(self._chance, 0.1, 15)
                self._later(exit_s, self._remove, new)

    def _later(self, seconds: float, act: Callable[[Json], None], pod: Json) -> None:
        restarts = self._store.restarts

        def if_still_there() -> None:
            current = self._store.pods.get(name_of(pod))
            if current and uid_of(current) == uid_of(pod) and self._store.restarts == restarts:
                act(current)

        self._loop.after(seconds, if_still_there)

    def _replace(self, name: str) -> None:
        if name in self.wanted and name not in self._store.pods:
            self._store.create(self.wanted[name])

    def _remove(self, pod: Json) -> None:
        self._store.remove("pods", name_of(pod))

    def _admit(self, pod: Json) -> None:
        name, node = name_of(pod), self._store.nodes.get(node_of(pod))
        if node is None:
            self._later(ORPHAN_PATIENCE_S, self._remove, pod)
        elif pod["status"]["phase"] == "Pending" and not is_leaving(pod):
            started = [each for each in self._store.pods.values() if "startTime" in each["status"]]
            status = {"phase": "Running", "startTime": timestamp(now_ms())}
            is_refused = name in self.rejects or shortage(pod, node, [*started, pod])
            if is_refused or not self._allocate(pod, node):
                status = {"phase": "Failed"}
            self._store.update("pods", name, {"status": status})

    def _allocate(self, pod: Json, node: Json) -> bool:
        """HAMi's plugin hands out the cards of whichever pod the node's lock names."""
        if PHASE not in pod["metadata"].get("annotations", {}):
            return True
        name, lock = name_of(pod), node["metadata"]["annotations"].get(LOCK, "")
        if not lock.endswith(f",{name}"):
            if f"default/{name}" in self._referee.excused:
                return False
            raise Violation(f"{name} came to {name_of(node)} while its lock was {lock!r}")
        self._store.update("pods", name, {"metadata": {"annotations": {PHASE: "success"}}})
        self._store.update("nodes", name_of(node), {"metadata": {"annotations": {LOCK: None}}})
        return True
