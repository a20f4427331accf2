"""Pods whose containers say which GPUs they were given, and run until a test lets them finish."""

import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from testbed.cluster import images
from testbed.cluster.device_plugins import CARD_MIB
from testbed.cluster.nodes import Cluster, wait_for
from testbed.cluster.release import RESERVATIONS
from testbed.manifests import GPU, Json, pod
from testbed.sharing import served_resources

# All write to one file, so its lines are in the order of time, and show who ran beside whom.
_PROGRAM = """
state=running
trap 'state=terminating; [ "$LINGERS" ] || exit 143' TERM
while
    echo "$POD_UID $POD $state $NVIDIA_VISIBLE_DEVICES $GPU_PORTION $CUDA_DEVICE_MEMORY_LIMIT_0" \\
        >>/shared/journal
    [ ! -e "/shared/$POD" -a ! -e "/shared/$WORKLOAD" ]
do sleep 0.2; done
"""


@dataclass
class Run:
    """One container's life, as it told it."""

    pod: str
    cards: list[str]
    portion: float
    """Of each card."""
    first_line: int
    last_line: int = 0
    got_sigterm: bool = False


class Workloads:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._folder = cluster, Path(tempfile.mkdtemp(prefix="workloads-"))
        self._journal = self._folder / "journal"
        self._journal.touch()

    def pod(
        self,
        name: str,
        gpus: int = 1,
        *,
        fraction: float | None = None,
        hami_mib: int | None = None,
        queue: str | None = None,
        lingers: bool = False,
        **spec: Any,
    ) -> Json:
        """One that `lingers` goes on after SIGTERM. Shares rely on the webhook for the rest."""
        limits = {"nvidia.com/gpumem": hami_mib} if hami_mib else {} if fraction else {GPU: gpus}
        own = {"POD": "metadata.name", "POD_UID": "metadata.uid"}
        env = [{"name": k, "valueFrom": {"fieldRef": {"fieldPath": v}}} for k, v in own.items()]
        env += [{"name": "WORKLOAD", "value": name}, {"name": "LINGERS", "value": "y" * lingers}]
        container = {
            "name": "main",
            "image": images.BUSYBOX,
            "command": ["sh", "-c", _PROGRAM],
            "env": env,
            "resources": {"limits": limits},
            "volumeMounts": [{"name": "shared", "mountPath": "/shared"}],
        }
        labels = {"workload": name} | ({"kai.scheduler/queue": queue} if queue else {})
        volumes = [{"name": "shared", "hostPath": {"path": str(self._folder)}}]
        spec = {"restartPolicy": "Never", "containers": [container], "volumes": volumes} | spec
        manifest = pod(name, labels=labels, dnsPolicy="Default", **spec)
        manifest["metadata"]["annotations"] = {"gpu-fraction": str(fraction)} if fraction else {}
        return manifest

    def finish(self, *names: str) -> None:
        """Let these pods, or all that were made from these, exit with 0, now or once they start."""
        for name in names:
            (self._folder / name).touch()

    def runs(self) -> dict[str, Run]:
        """By the pod's UID."""
        runs: dict[str, Run] = {}
        # The last line may be in part.
        for number, line in enumerate(self._journal.read_text().split("\n")[:-1]):
            uid, name, state, cards, fraction, memory = line.split(" ")
            portion = int(memory[:-1]) / CARD_MIB if memory else float(fraction or 1)
            run = runs.setdefault(uid, Run(name, cards.split(","), portion, number))
            run.last_line, run.got_sigterm = number, state == "terminating"
        return runs

    def pods(self, workload: str) -> list[Json]:
        return self._cluster.pods(selector=f"workload={workload}")

    def wait_running(self, workload: str, count: int = 1) -> list[Run]:
        """Until exactly so many of its pods run, and none of those is terminating."""

        def running() -> list[Run] | None:
            runs = self.runs()
            found = [
                runs.get(each["metadata"]["uid"])
                for each in self.pods(workload)
                if each["status"]["phase"] == "Running"
                and "deletionTimestamp" not in each["metadata"]
            ]
            return found if len(found) == count and all(found) else None

        return wait_for(running)

    def wait_unschedulable(self, workload: str, count: int = 1) -> None:
        """Until Headrace has told so many of its pods why they wait."""

        def told() -> int:
            conditions = (c for p in self.pods(workload) for c in p["status"].get("conditions", ()))
            return sum((c["type"], c["status"]) == ("PodScheduled", "False") for c in conditions)

        wait_for(lambda: told() == count)

    def overbooked(self) -> list[tuple[str, str]]:
        """Each pod that started on a card which then had more than its whole given out."""
        runs, found = self.runs().values(), []
        for run in runs:
            used: Counter[str] = Counter()
            for other in runs:
                if other.first_line <= run.first_line <= other.last_line:
                    used.update(dict.fromkeys(other.cards, other.portion))
            found += [(run.pod, card) for card in run.cards if used[card] > 1]
        return found

    def remove(self) -> None:
        """It returns once the binder has given up the reservations too."""
        api = self._cluster.api
        self.finish(*(each["metadata"]["name"] for each in self._cluster.pods()))
        kinds = ["jobs", "deployments", "replicasets", "pods"]
        # The chart brings these.
        kinds += {f"{k}.scheduling.run.ai" for k in ("podgroups", "queues")} & served_resources(api)
        self._cluster.kubectl("delete", ",".join(kinds), "--all", "--wait=false")
        wait_for(lambda: not self._cluster.pods() and not self._cluster.pods(RESERVATIONS))
