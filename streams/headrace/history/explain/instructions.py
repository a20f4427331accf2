"""How a change is carried out: on which object, and by which kubectl command.

The API server lets nobody change a pod's or a Job's priority class, requests or constraints. What
can be changed in place are labels, a PodGroup's spec, a Queue, and a pod's tolerations and gates.
"""

import json
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from headrace.core.ledger.pods import PodState
from headrace.core.projections.grouping import (
    KAI_GROUPS,
    LEFT_BY_KAI,
    PREEMPTIBILITY_LABEL,
    PRIORITY_CLASS_LABEL,
)
from headrace.core.state import ClusterState
from headrace.kube.objects.metadata import QUEUE_LABEL
from headrace.kube.objects.owners import OWNER_KINDS
from headrace.kube.objects.pod_groups import COSCHEDULING, NATIVE, VOLCANO
from headrace_schemas.groups import PodGroup, Wishes, Workload

QUEUES = "Queue.scheduling.run.ai"
# More would not make a line that anybody can read.
MAX_NAMES_IN_COMMAND = 16

_LABELS = {
    "queue": QUEUE_LABEL,
    "priority_class": PRIORITY_CLASS_LABEL,
    "preemptible": PREEMPTIBILITY_LABEL,
}
# These win over the labels.
_SPEC_FIELDS = {
    (KAI_GROUPS, "queue"): "queue",
    (KAI_GROUPS, "priority_class"): "priorityClassName",
    (KAI_GROUPS, "preemptible"): "preemptibility",
    (VOLCANO, "queue"): "queue",
    (VOLCANO, "priority_class"): "priorityClassName",
}
GROUPS_WITH_MIN_MEMBER = KAI_GROUPS, COSCHEDULING, VOLCANO
_REPLACING_THEIR_PODS = "Deployment.apps", "StatefulSet.apps"

Holder = PodGroup | Workload | PodState
"""An object that can give a job its settings."""


class Instruction(NamedTuple):
    how: str
    command: str | None = None


class Holders:
    """The objects that have a say in one pod's job."""

    def __init__(self, state: ClusterState, pod: PodState) -> None:
        self._pod = pod
        found = [
            state.catalog.find(KAI_GROUPS if collection == LEFT_BY_KAI else collection, key)
            for collection, key in reversed(state.sources.get(pod.key, ()))
        ]
        self.group = next((each for each in found if isinstance(each, PodGroup)), None)
        self.owners = [each for each in found if isinstance(each, Workload | PodState)]
        """Topmost first."""
        self.workload = next(
            (o for o in self.owners if not (isinstance(o, Workload) and o.transparent)), None
        )
        """What its user submitted: a CronJob's Job, but a ReplicaSet's Deployment."""

    @property
    def family(self) -> str:
        """Equal for the pods of one workload."""
        owner = self.workload or self._pod.membership.owner
        return owner.uid if owner else self._pod.uid

    def saying(self, setting: str) -> list[Holder]:
        """The one that wins comes first."""
        every = filter(None, (self.group, *self.owners, self._pod))
        return [each for each in every if getattr(wishes_of(each), setting) is not None]

    def for_setting(self, setting: str) -> Holder | None:
        """Where a new value would win. None if that is in a field that cannot be changed."""
        saying = [each for each in self.saying(setting) if each is not self._pod]
        if self.group and self.group.source == NATIVE and setting == "priority_class":
            return None if self.group in saying else self.group
        topmost = next((o for o in self.owners if o in saying or o is self.workload), None)
        return self.group or topmost or self._pod

    def for_pod_spec(self) -> Instruction:
        workload = self.workload
        if isinstance(workload, Workload) and workload.source in _REPLACING_THEIR_PODS:
            return Instruction(f"Change the pod template of {title(workload)}")
        if workload is None and (owner := self._pod.membership.owner):
            subject = f'{owner.collection.partition(".")[0]} "{owner.name}"'
        else:
            subject = title(workload) if workload else "each pod"
        return Instruction(f"Delete {subject}, and submit it again with this change")


def wishes_of(holder: Holder) -> Wishes:
    return holder.membership.wishes or Wishes() if isinstance(holder, PodState) else holder.wishes


def title(holder: Holder) -> str:
    return f'{collection_of(holder).partition(".")[0]} "{holder.name}"'


def set_on(holder: Holder, setting: str, value: str) -> Instruction:
    collection, names = collection_of(holder), [holder.name]
    if field := _SPEC_FIELDS.get((collection, setting)):
        command = patch(collection, names, {"spec": {field: value}}, holder.namespace)
        return Instruction(f"Set spec.{field} of {title(holder)} to {value}", command)
    kind = OWNER_KINDS.get(collection) if setting == "priority_class" else None
    label = f"{(kind and kind.priority_class_label) or _LABELS[setting]}={value}"
    command = _kubectl("label", collection, names, holder.namespace, label, "--overwrite")
    return Instruction(f"Label {title(holder)} with {label}", command)


def patch(
    collection: str,
    names: Sequence[str],
    change: Mapping[str, object] | list[object],
    namespace: str | None = None,
) -> str | None:
    """A mapping is a merge patch, and a list a JSON patch."""
    kind = "json" if isinstance(change, list) else "merge"
    return _kubectl("patch", collection, names, namespace, f"--type={kind}", "-p", _json(change))


def create(api_version: str, kind: str, name: str, spec: Mapping[str, object]) -> str:
    manifest = {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec}
    return f"printf %s {shlex.quote(_json(manifest))} | kubectl create -f -"


def uncordon(names: Sequence[str]) -> str | None:
    fits = len(names) <= MAX_NAMES_IN_COMMAND
    return shlex.join(("kubectl", "uncordon", *names)) if fits else None


def in_turn(commands: Iterable[str | None]) -> str | None:
    return " && ".join(filter(None, commands)) or None


def _kubectl(
    verb: str, collection: str, names: Sequence[str], namespace: str | None, *rest: str
) -> str | None:
    if len(names) > MAX_NAMES_IN_COMMAND:
        return None
    objects = (f"{collection.lower()}/{name}" for name in names)
    return shlex.join(("kubectl", verb, *(("-n", namespace) if namespace else ()), *objects, *rest))


def _json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def collection_of(holder: Holder) -> str:
    return "Pod" if isinstance(holder, PodState) else holder.source
