"""What the real kube-scheduler makes of each probe."""

from dataclasses import dataclass

from testbed import manifests
from testbed.kube_scheduler import kube_scheduler
from tests.differential.extender import refusing_extender
from tests.differential.scenarios import SCHEDULER, key

_VOLUME_KINDS = ("PersistentVolume", "PersistentVolumeClaim")
_NO_RETRY_SECONDS = 600
_VOLUME_CACHED = "Adding object to assume cache"


@dataclass(frozen=True)
class Opinion:
    feasible: list[str]
    message: str
    """Why the other nodes were ruled out."""


def ask_kube_scheduler(plane, api, scenario, nominees=(), flags=(), may_fail=False):
    """Create the probes on a cluster that is already staged. `nominees` are gated pods of it.

    With `may_fail`, a CEL selector's error counts as finding no node.
    """
    volumes = sum(item["kind"] in _VOLUME_KINDS for item in scenario.cluster)
    # A fresh process schedules nothing until it has taken in its first lists. Only the volume
    # binder's cache is left out of that wait, so its progress is read from the log.
    with refusing_extender() as (extender, offers), _start(plane, extender, flags) as process:
        process.wait_until(lambda: process.output().count(_VOLUME_CACHED) >= volumes)
        if nominees:
            _nominate(api, process, nominees)
        api.create(*scenario.probes)
        conditions = {key(probe): _condition(api, process, probe) for probe in scenario.probes}
    for pod, condition in conditions.items():
        has_failed = may_fail and "CEL runtime error" in condition["message"]
        assert has_failed or condition["reason"] in ("Unschedulable", "SchedulingGated"), (
            f"seed {scenario.seed}: kube-scheduler could not judge {pod}: {condition}"
        )
    return {pod: Opinion(offers.get(pod, []), conditions[pod]["message"]) for pod in conditions}


def _nominate(api, process, nominees):
    """It takes note of a gated pod's nomination only from a change, so after its first list."""
    api.create(first := manifests.pod("first", scheduler=SCHEDULER))
    _condition(api, process, first)
    for pod in nominees:
        name, namespace = pod["metadata"]["name"], pod["metadata"]["namespace"]
        api.patch("Pod", name, {"status": pod["status"]}, namespace, "status")


def _condition(api, process, probe):
    """PodScheduled is written after the extender was asked, if it was asked at all."""
    name, namespace = probe["metadata"]["name"], probe["metadata"]["namespace"]
    (scheduled,) = process.wait_until(
        lambda: api.get("Pod", name, namespace)["status"].get("conditions")
    )
    return scheduled


def _start(plane, extender, more_flags):
    settings = {
        # Pods that the extender refused are tried again, which is of no use here.
        "podInitialBackoffSeconds": _NO_RETRY_SECONDS,
        "podMaxBackoffSeconds": _NO_RETRY_SECONDS,
        "percentageOfNodesToScore": 100,
        "extenders": [extender],
    }
    profile = {"plugins": {"postFilter": {"disabled": [{"name": "*"}]}}}
    flags = ("--vmodule=assume_cache=10", "--feature-gates=SchedulerPopFromBackoffQ=false")
    return kube_scheduler(plane, SCHEDULER, profile, (*flags, *more_flags), settings)
