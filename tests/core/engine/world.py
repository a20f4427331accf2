"""A cluster to tell stories about: manifests go in, and controllers and kubelets are played."""

from collections import Counter
from copy import deepcopy

from headrace.clock import timestamp
from headrace.core.engine import work_limits
from headrace.core.engine.preemption import victim_placer
from headrace.kube.objects.kinds import SOURCES
from headrace.simulation.cluster import Simulation
from headrace_schemas import Policy, Ticked
from testbed import manifests, sharing

START_MS = 1_700_000_000_000
MAX_ROUNDS = 50


class World:
    def __init__(self, *objects, **policy):
        self.sim = Simulation(Policy(**policy), START_MS, keep_log=True)
        self.state = self.sim.state
        self.pods = {}
        """Each pod's manifest, by name."""
        self.evictions = Counter()
        self._slim, self._serial, self._classes = {}, 0, set()
        self.add(*objects)

    def add(self, *objects):
        """Each is younger than those before it."""
        self.sim.create([self._read(each) for each in objects])

    def remove(self, *objects):
        for each in objects:
            name = each if isinstance(each, str) else each["metadata"]["name"]
            kind = "Pod" if isinstance(each, str) else each["kind"]
            self.sim.delete([self._slim.pop((kind, name))])
            if kind == "Pod":
                del self.pods[name]

    def job(self, name, queue, *pods, minimum=1, priority=50, **spec):
        """`pods` come from `running` and `pending`, and are named `name-0`, `name-1` and so on."""
        if priority not in self._classes:
            self._classes.add(priority)
            self.add(sharing.priority_class(f"p{priority}", priority))
        group = sharing.pod_group(name, queue, minimum, f"p{priority}", **spec)
        members = []
        for index, each in enumerate(pod for some in pods for pod in some):
            members.append(sharing.member(each, name))
            members[-1]["metadata"]["name"] = f"{name}-{index}"
            members[-1]["metadata"].setdefault("ownerReferences", [owner("StatefulSet", name)])
            members[-1]["spec"].setdefault("priority", priority)
        self.add(group, *members)
        return group

    def tick(self, seconds):
        self.sim.now_ms += round(seconds * 1000)
        self.sim.publish([Ticked()])

    def cycle(self):
        return self.sim.cycle(whole=True) or ()

    def settle(self, recreate=True):
        """Run until nothing changes. Evicted pods exit, and their controllers replace them."""
        for _ in range(MAX_ROUNDS):
            self.sim.schedule()
            gone = self.names("terminating")
            if not gone:
                return
            for name in gone:
                self.exit(name, recreate)
        raise AssertionError(f"still evicting after {MAX_ROUNDS} rounds: {self.evictions}")

    def exit(self, name, recreate=True):
        self.evictions[name] += self.pod(name).evicted
        manifest = deepcopy(self.pods[name])
        self.remove(name)
        if recreate:
            manifest.pop("status", None)
            manifest["spec"].pop("nodeName", None)
            for field in ("uid", "deletionTimestamp"):
                manifest["metadata"].pop(field, None)
            self.add(manifest)

    def pod(self, name):
        return self.state.pods[self._slim["Pod", name].key]

    def names(self, *stages):
        return sorted(name for name in self.pods if self.pod(name).stage in stages)

    def evicted(self):
        return sorted(name for name in self.pods if self.pod(name).evicted)

    def placed(self):
        return self.names("waiting", "reserved", "bound")

    def nodes_of(self, prefix):
        return sorted(self.pod(n).node for n in self.placed() if n.startswith(prefix))

    def told(self, name):
        return self.pod(name).report.command

    def _read(self, manifest):
        manifest = deepcopy(manifest)
        metadata, self._serial = manifest["metadata"], self._serial + 1
        known = self._slim.get((manifest["kind"], metadata["name"]))
        metadata.setdefault("uid", known.uid if known else f"uid-{self._serial}")
        metadata.setdefault("creationTimestamp", timestamp(self._serial * 1000))
        group = manifest["apiVersion"].rpartition("/")[0]
        source = next(
            source
            for source in SOURCES
            if (source.api_kind, source.api_version.rpartition("/")[0]) == (manifest["kind"], group)
        )
        slim = self._slim[manifest["kind"], metadata["name"]] = source.read(manifest).object
        if manifest["kind"] == "Pod":
            self.pods[metadata["name"]] = manifest
        return slim


def as_if_large(monkeypatch):
    """Searches choose among nodes, and reviews take several decisions."""
    monkeypatch.setattr(victim_placer, "MAX_UNRANKED_NODES", 0)
    monkeypatch.setattr(work_limits, "MAX_REVIEW_EFFORT", 400)
    monkeypatch.setattr(work_limits, "MAX_NEWCOMER_EFFORT", 400)


def owner(kind, name, api_version="apps/v1"):
    return {"apiVersion": api_version, "kind": kind, "name": name, "uid": name, "controller": True}


def pending(count=1, gpus=1, subgroup=None, labels=None, **details):
    labels = (labels or {}) | ({"kai.scheduler/subgroup-name": subgroup} if subgroup else {})
    return [manifests.pod("", gpus, labels=labels, **details) for _ in range(count)]


def running(node, count=1, gpus=1, phase="Running", **details):
    pods = pending(count, gpus, nodeName=node, **details)
    return [pod | {"status": {"phase": phase}} for pod in pods]


def terminating(node, count=1, gpus=1, **details):
    pods = running(node, count, gpus, **details)
    for pod in pods:
        pod["metadata"]["deletionTimestamp"] = timestamp(START_MS)
    return pods
