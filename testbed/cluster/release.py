"""Headrace installed by its chart, in pods of the real cluster."""

import asyncio
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from headrace.log.address import parse_address
from headrace.log.opening import open_log
from headrace_schemas import Decision, decode_record
from headrace_schemas.decisions import Bind
from testbed.broker import Broker
from testbed.chart import CHART, RELEASE, ensure_namespace, helm
from testbed.cluster import images
from testbed.cluster.nodes import DEADLINE_S, SYSTEM_LABEL, SYSTEM_NODES, Cluster, wait_for
from testbed.headrace_run import ROLES
from testbed.manifests import Json, pod

NAMESPACE, RESERVATIONS = "headrace", "headrace-reservations"

# The nodes report this machine's size, and the result must not depend on it.
SMALL = {"resources": {"requests": {"cpu": "10m", "memory": "64Mi"}}}
_VALUES = {
    "nodeSelector": SYSTEM_LABEL,
    "extraArgs": [f"--reservation-image={images.BUSYBOX}"],
    "gpuSharing": {"fractions": True, "hami": True},
    "single": SMALL,
    "roles": dict.fromkeys(ROLES, SMALL),
    "webhook": {"enabled": True, **SMALL},
}


class Release:
    """Its log is on the broker, or without one in an SQLite file on a local volume."""

    def __init__(self, cluster: Cluster, broker: Broker | None, cleanup: ExitStack) -> None:
        self._cluster, self._cleanup, self._values = cluster, cleanup, dict(_VALUES)
        ensure_namespace(cluster.api, NAMESPACE)
        restricted = {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
        cluster.api.patch("Namespace", NAMESPACE, {"metadata": restricted})
        if broker:
            prefix = f"test-{uuid.uuid4().hex[:12]}"
            self._values["kafka"] = {"brokers": [broker.address], "prefix": prefix}
            self.log = f"kafka://{broker.address}/{prefix}"
        else:
            self.log = str(self.volume(f"log-{RELEASE}-0") / "headrace.db")

    def volume(self, claim: str) -> Path:
        """Make a volume for the claim. It is root's, as a new disk is."""
        node, name = self._cluster.nodes[SYSTEM_NODES[0]], f"disk-{uuid.uuid4().hex[:12]}"
        (folder := node.folder / name).mkdir(mode=0o755)
        here = {"key": "kubernetes.io/hostname", "operator": "In", "values": [node.name]}
        spec = {
            "capacity": {"storage": "20Gi"},
            "accessModes": ["ReadWriteOnce"],
            "local": {"path": str(folder)},
            "claimRef": {"namespace": NAMESPACE, "name": claim},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [here]}]}},
        }
        header = {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}}
        self._cluster.api.create(header | {"spec": spec})
        self._cleanup.callback(self._cluster.kubectl, "delete", "pv", name, "--wait=false")
        return folder

    def deploy(self, image: str = images.CURRENT, chart: Path = CHART, **values: Json) -> None:
        """Install or upgrade, and wait until only the new pods are left and the webhook answers."""
        wanted = self._values | values | {"image": image}
        self._helm("upgrade", "--install", RELEASE, chart, "--wait", values=wanted)
        wait_for(lambda: {pod["spec"]["containers"][0]["image"] for pod in self.pods()} == {image})
        wait_for(self.webhook_answers)

    def uninstall(self) -> None:
        # Helm's own wait can give up on an object that is still being deleted.
        self._helm("uninstall", RELEASE, "--ignore-not-found")
        kubectl = self._cluster.kubectl
        kubectl("delete", "jobs,pvc,secrets", "--all", f"--namespace={NAMESPACE}")
        wait_for(lambda: not self._cluster.pods(NAMESPACE))
        wait_for(lambda: "Terminating" not in kubectl("get", "namespaces"))

    def pods(self) -> list[Json]:
        return self._cluster.pods(NAMESPACE, "!batch.kubernetes.io/job-name")

    def runners(self) -> list[tuple[Json, Json]]:
        """Each pod of `headrace run`, with that container's status."""
        return [
            (pod, status)
            for pod in self.pods()
            for status in pod["status"].get("containerStatuses", ())
            if status["name"] in ("scheduler", *ROLES)
        ]

    def webhook_answers(self) -> bool:
        fraction = pod("probe", gpus=0)
        fraction["metadata"]["annotations"] = {"gpu-fraction": "0.5"}
        path = "/api/v1/namespaces/default/pods?dryRun=All"
        return "env" in self._cluster.api.request("POST", path, fraction)["spec"]["containers"][0]

    def binds(self) -> dict[str, Bind]:
        """The last that the log has for each pod, by UID."""

        async def read() -> list[bytes]:
            async with open_log(parse_address(self.log)) as log:
                entries = log.history.read(0, await log.history.end())
                return [entry.value async for entry in entries]

        records = map(decode_record, asyncio.run(read()))
        groups = (group for each in records if isinstance(each, Decision) for group in each.groups)
        return {step.uid: step for each in groups for step in each.steps if isinstance(step, Bind)}

    def _helm(self, *words: str | Path, values: Json | None = None) -> None:
        where = (f"--kubeconfig={self._cluster.plane.kubeconfig}", f"--namespace={NAMESPACE}")
        helm(*words, *where, f"--timeout={DEADLINE_S}s", values=values)


@contextmanager
def new_release(cluster: Cluster, broker: Broker | None) -> Iterator[Release]:
    with ExitStack() as cleanup:
        release = Release(cluster, broker, cleanup)
        cleanup.callback(release.uninstall)
        yield release
