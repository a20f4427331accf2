"""A cluster for the manual's kubectl commands: manifests in memory, scheduled by the real core.

It plays the API server and the Job controller, but names a Job's pods NAME-0, NAME-1 and so on.
"""

import asyncio
import json
from pathlib import Path

import yaml

from headrace.clock import timestamp
from headrace.manifests.cluster import read_cluster
from headrace.simulation.cluster import Simulation
from headrace_schemas import Pod
from headrace_schemas.events import Policy
from tests.history.stored import store

MINUTE_MS = 60_000


def merged(document, patch):
    """As a JSON merge patch."""
    if not isinstance(patch, dict):
        return patch
    both = (document or {}) | {k: merged((document or {}).get(k), v) for k, v in patch.items()}
    return {key: value for key, value in both.items() if value is not None}


class Cluster:
    def __init__(self, log, now_ms):
        self.log, self.stored = log, 0
        self.simulation = Simulation(Policy(), now_ms, keep_log=True)
        self.documents, self.objects = {}, {}

    def kubectl(self, *words):
        """Each command takes a minute."""
        namespace = None
        if "-n" in words:
            at = words.index("-n")
            namespace, words = words[at + 1], words[:at] + words[at + 2 :]
        match words:
            case ["apply", "-f", file]:
                self._apply(file)
            case ["delete", kind, name]:
                del self.documents[kind, namespace, name]
            case ["patch", kind, name, "--type=merge", "-p", patch]:
                self._patch((kind, namespace, name), json.loads(patch))
            case ["cordon" | "uncordon" as verb, name]:
                self._patch(("node", None, name), {"spec": {"unschedulable": verb == "cordon"}})
            case ["drain", name, "--ignore-daemonsets"]:
                assert self.documents["node", None, name]["spec"]["unschedulable"]
                self._replace(lambda pod: pod.node == name)
            case ["annotate", "node", name, pair] | ["annotate", "node", name, pair, "--overwrite"]:
                key, _, value = pair.removesuffix("-").partition("=")
                change = {"metadata": {"annotations": {key: value or None}}}
                self._patch(("node", None, name), change)
            case _:
                raise AssertionError(f"cannot stand in for kubectl {' '.join(words)}")
        self._publish()
        self._schedule()

    def _schedule(self):
        self.simulation.schedule()
        while self._replace(lambda pod: pod.stage == "terminating"):
            self.simulation.schedule()
        self.simulation.now_ms += MINUTE_MS
        self.simulation.publish([])
        asyncio.run(store(self.log, self.simulation.log[self.stored :]))
        self.stored = len(self.simulation.log)

    def _apply(self, file):
        born = {"metadata": {"creationTimestamp": timestamp(self.simulation.now_ms)}}
        for document in yaml.safe_load_all(Path(file).read_text()):
            metadata = document["metadata"]
            key = document["kind"].lower(), metadata.get("namespace"), metadata["name"]
            self.documents[key] = merged(self.documents.get(key, born), document)

    def _patch(self, key, patch):
        self.documents[key] = merged(self.documents[key], patch)

    def _publish(self):
        Path("stored.json").write_text(json.dumps(list(self.documents.values())))
        found = read_cluster(["stored.json"], self.simulation.now_ms)
        assert found.problems == []
        before, now = self.objects, {(type(each), each.key): each for each in found.objects}
        born = {"created_ms": self.simulation.now_ms}
        for key in (key for key in now if key[0] is Pod):
            now[key] = before.get(key) or now[key].model_copy(update=born)
        self.simulation.delete(each for key, each in before.items() if key not in now)
        self.simulation.create(each for key, each in now.items() if before.get(key) != each)
        self.objects = now

    def _replace(self, is_evicted):
        keys = [(Pod, key) for key, pod in self.simulation.state.pods.items() if is_evicted(pod)]
        for key in keys:
            old = self.objects[key]
            fresh = {"uid": f"{old.uid}+", "created_ms": self.simulation.now_ms}
            self.objects[key] = old.model_copy(update=fresh)
            self.simulation.delete([old])
            self.simulation.create([self.objects[key]])
        return keys
