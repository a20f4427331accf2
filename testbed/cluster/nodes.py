"""Kubelets, each with its own containerd and device plugin, under a whole control plane.

One bridge joins the API server, the nodes and the pods, and leads nowhere else. There is no
kube-proxy and no DNS: the API server listens at its Service's address, and calls a webhook's pods.
"""

import json
import os
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import urllib3

from testbed import programs
from testbed.api import Api
from testbed.cluster import images
from testbed.cluster.confinement import check_confined
from testbed.cluster.device_plugins import HamiShares, WholeCards
from testbed.cluster.dra_driver import DraDriver
from testbed.control_plane import SERVICE_HOST, ControlPlane, control_plane
from testbed.controllers import controllers
from testbed.kube_scheduler import USER as KUBE_SCHEDULER
from testbed.kube_scheduler import kube_scheduler
from testbed.manifests import GPU, Json
from testbed.processes import Process, running
from testbed.waiting import eventually

T = TypeVar("T")

DEADLINE_S = 300
PLUGINS = {"n1": WholeCards, "n2": WholeCards, "n3": HamiShares}
SYSTEM_NODES = ("n1", "n2")
"""Those that have Headrace's images, and the label below."""
SYSTEM_LABEL = {"testbed/system": "true"}

_BRIDGE, _NETWORK = "cluster", "10.0.0.0/16"
_KUBELET_PORT = 10250
# A kubelet's paths are fixed, so each node sees folders of its own there.
_OWN_FOLDERS = 'mount --bind "$0/lib" /var/lib && mount --bind "$0/log" /var/log && exec "$@"'


def wait_for(check: Callable[[], T | None]) -> T:
    __tracebackhide__ = True
    return eventually(check, DEADLINE_S)


class Node:
    containerd: Process
    kubelet: Process

    def __init__(self, plane: ControlPlane, name: str, number: int, folder: Path) -> None:
        """One that is not among `PLUGINS` has a DRA driver."""
        self.name, self.folder, self._api = name, folder, Api(plane)
        if name in PLUGINS:
            self.plugin, self._runtime = PLUGINS[name](self._api, name), programs.containerd()
        else:
            self.plugin = DraDriver(self._api, name, folder / "cdi")
            self._runtime = programs.containerd_with_cdi()
        self._plane, self._subnet = plane, f"10.0.{number}"
        self._address, self._socket = f"{self._subnet}.1", folder / "containerd.sock"

    def start(self, cleanup: ExitStack, archives: Sequence[Path]) -> None:
        for name in ("lib", "log", "cni", "cdi"):
            (self.folder / name).mkdir(parents=True)
        (self.folder / "cni/pods.conflist").write_text(json.dumps(self._pod_network()))
        (self.folder / "containerd.toml").write_text(self._containerd_settings())
        (self.folder / "kubelet.json").write_text(json.dumps(self._kubelet_settings()))
        _ip("address", "add", f"{self._address}/16", "dev", _BRIDGE)

        command = ["unshare", "--mount", "sh", "-c", _OWN_FOLDERS, self.folder]
        command += [self._runtime, f"--config={self.folder}/containerd.toml"]
        # It finds its shim by the PATH.
        path = {"PATH": f"{self._links()}:{os.environ['PATH']}"}
        self.containerd = cleanup.enter_context(
            running(command, self.folder / "containerd.log", path)
        )
        self.containerd.wait_until(self._socket.exists, DEADLINE_S)
        for archive in archives:
            self._ctr("images", "import", archive)

        command = ["nsenter", f"--target={self.containerd.pid}", "--mount", programs.kubelet()]
        command += [
            f"--config={self.folder}/kubelet.json",
            f"--kubeconfig={self._plane.kubeconfig}",
        ]
        command += [f"--hostname-override={self.name}", f"--node-ip={self._address}"]
        self.kubelet = cleanup.enter_context(running(command, self.folder / "kubelet.log"))
        sockets = self.folder / "lib/kubelet/device-plugins"
        self.kubelet.wait_until((sockets / "kubelet.sock").exists, DEADLINE_S)
        if isinstance(self.plugin, DraDriver):
            self.kubelet.wait_until(lambda: self._is_ready(gpus=0), DEADLINE_S)
            registry = sockets.with_name("plugins_registry")
            cleanup.enter_context(self.plugin.registered(registry, DEADLINE_S))
            return
        cleanup.enter_context(self.plugin.registered(sockets, DEADLINE_S))
        self.kubelet.wait_until(lambda: self._is_ready(len(self.plugin.devices())), DEADLINE_S)
        self.plugin.api.patch("Node", self.name, {"metadata": self.plugin.node_metadata()})
        if self.name in SYSTEM_NODES:
            self.plugin.api.patch("Node", self.name, {"metadata": {"labels": SYSTEM_LABEL}})

    def kill_container(self, status: Json) -> None:
        """As the kernel would, when memory runs out. `status` is among a pod's."""
        self._ctr("tasks", "kill", "--signal=KILL", status["containerID"].rpartition("/")[2])

    def samples(self, metric: str, path: str = "/metrics") -> list[tuple[dict[str, str], float]]:
        """The labels and values of one of the kubelet's own metrics."""
        authority = self.folder / "lib/kubelet/pki/kubelet.crt"
        with urllib3.HTTPSConnectionPool(
            self._address, _KUBELET_PORT, ca_certs=str(authority), assert_hostname=self.name
        ) as http:
            text = http.request("GET", path, timeout=DEADLINE_S).data.decode()
        return [
            (dict(re.findall(r'(\w+)="(.*?)"', labels)), float(value))
            for labels, value in re.findall(rf"^{metric}{{(.*)}} (\S+)$", text, re.MULTILINE)
        ]

    def _ctr(self, *words: str | Path) -> None:
        ctr = self._runtime.with_name("ctr")
        _run(ctr, f"--address={self._socket}", "--namespace=k8s.io", "--timeout=5m", *words)

    def _is_ready(self, gpus: int) -> bool:
        return any(
            node["metadata"]["name"] == self.name
            and node["status"]["allocatable"].get(GPU, "0") == str(gpus)
            and any(
                (c["type"], c["status"]) == ("Ready", "True") for c in node["status"]["conditions"]
            )
            and not node["spec"].get("taints")
            for node in self._api.list("Node")
        )

    def _links(self) -> Path:
        (folder := self.folder / "bin").mkdir()
        for program in (
            self._runtime.with_name("containerd-shim-runc-v2"),
            programs.runc(),
        ):
            (folder / program.name).symlink_to(program)
        return folder

    def _pod_network(self) -> Json:
        pods = {"rangeStart": f"{self._subnet}.2", "rangeEnd": f"{self._subnet}.254"}
        ipam = {"type": "host-local", "ranges": [[{"subnet": _NETWORK, **pods}]]}
        plugin = {"type": "bridge", "bridge": _BRIDGE, "ipam": ipam}
        return {"cniVersion": "0.4.0", "name": "pods", "plugins": [plugin]}

    def _containerd_settings(self) -> str:
        return f"""
            version = 2
            state = "{self.folder}/state"
            grpc.address = "{self._socket}"
            plugins."io.containerd.internal.v1.opt".path = "{self.folder}/opt"
            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "{images.BUSYBOX}"
            disable_cgroup = true
            disable_apparmor = true
            disable_hugetlb_controller = true
            restrict_oom_score_adj = true
            enable_cdi = true
            cdi_spec_dirs = ["{self.folder}/cdi"]
            cni.bin_dir = "{programs.cni_plugins()}"
            cni.conf_dir = "{self.folder}/cni"
        """

    def _kubelet_settings(self) -> Json:
        return {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "address": self._address,
            "healthzPort": 0,
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "containerRuntimeEndpoint": f"unix://{self._socket}",
            "volumePluginDir": f"{self.folder}/volume-plugins",
            "resolvConf": "",
            "nodeStatusUpdateFrequency": "2s",
            # What it cannot do with read-only cgroups and kernel settings.
            "featureGates": {"KubeletInUserNamespace": True},
            "cgroupsPerQOS": False,
            "enforceNodeAllocatable": [],
            "failSwapOn": False,
            "makeIPTablesUtilChains": False,
            "localStorageCapacityIsolation": False,
            # How full the machine is must not matter.
            "evictionHard": {"memory.available": "1Mi"},
            "imageGCHighThresholdPercent": 100,
        }


@dataclass
class Cluster:
    plane: ControlPlane
    api: Api
    nodes: dict[str, Node]

    def kubectl(self, *words: str | Path) -> str:
        kubectl, folder = programs.kubectl(), self.plane.folder
        return _run(
            kubectl, f"--kubeconfig={self.plane.kubeconfig}", f"--cache-dir={folder}", *words
        )

    def pods(self, namespace: str = "default", selector: str = "") -> list[Json]:
        path = f"/api/v1/namespaces/{namespace}/pods?labelSelector={selector}"
        return self.api.request("GET", path)["items"]

    def rejections(self) -> Counter[str]:
        """The pods that the kubelets have refused so far, by reason, even if they are gone."""
        counted: Counter[str] = Counter()
        for node in self.nodes.values():
            for labels, count in node.samples("kubelet_admission_rejections_total"):
                counted[labels["reason"]] += int(count)
        return counted

    def describe(self) -> str:
        """For a failure's report, since nothing outlives the run."""
        parts = [
            self.kubectl("get", "nodes,pods,jobs,pvc", "--all-namespaces", "--output=wide"),
            self.kubectl("events", "--all-namespaces")[-10_000:],
        ]
        for node in self.nodes.values():
            parts += [node.containerd.log_tail(), node.kubelet.log_tail()]
            for log in sorted(node.folder.glob("log/pods/*/*/*.log")):
                if text := log.read_text(errors="replace"):
                    parts.append(f"{log.relative_to(node.folder)} ends:\n{text[-3000:]}")
        return "\n".join(parts)


@contextmanager
def real_cluster(*archives: Path) -> Iterator[Cluster]:
    """`archives` are images for the system nodes. The pods end only with the namespaces."""
    check_confined()
    _ip("link", "set", "lo", "up")
    # With an address of its own, which would otherwise change as pods come and go.
    _ip("link", "add", _BRIDGE, "type", "bridge")
    _ip("link", "set", _BRIDGE, "address", "02:00:00:00:00:01", "up")
    _ip("address", "add", f"{SERVICE_HOST}/16", "dev", _BRIDGE)
    flags = ("--enable-aggregator-routing", "--kubelet-preferred-address-types=InternalIP")
    with ExitStack() as cleanup:
        plane = cleanup.enter_context(control_plane([KUBE_SCHEDULER], flags, real_nodes=True))
        flags = (f"--root-ca-file={plane.ca_file}", "--node-monitor-grace-period=1h")
        cleanup.enter_context(controllers(plane, "*", "--kube-api-qps=200", *flags))
        # It places Headrace's own pods.
        cleanup.enter_context(kube_scheduler(plane))
        folder = Path(tempfile.mkdtemp(prefix="nodes-"))
        nodes = {name: Node(plane, name, n, folder / name) for n, name in enumerate(PLUGINS, 1)}

        def start(node: Node) -> None:
            wanted = archives if node.name in SYSTEM_NODES else ()
            node.start(cleanup, [images.busybox_archive(), *wanted])

        with ThreadPoolExecutor(len(nodes)) as threads:
            list(threads.map(start, nodes.values()))
        api = Api(plane)
        # No pod is admitted before its account is there.
        wait_for(lambda: api.request("GET", "/api/v1/namespaces/default/serviceaccounts")["items"])
        yield Cluster(plane, api, nodes)


@contextmanager
def dra_node(cluster: Cluster) -> Iterator[DraDriver]:
    """One more node for a while. Its driver's slice is left for the test to publish."""
    name, folder = f"n{len(cluster.nodes) + 1}", Path(tempfile.mkdtemp(prefix="dra-"))
    node = cluster.nodes[name] = Node(cluster.plane, name, len(cluster.nodes) + 1, folder)
    kinds = "resourceslices,deviceclasses,resourceclaimtemplates"
    with ExitStack() as cleanup:
        cleanup.callback(cluster.kubectl, "delete", kinds, "--all")
        cleanup.callback(cluster.kubectl, "delete", "node", name, "--ignore-not-found")
        cleanup.callback(cluster.nodes.pop, name)
        node.start(cleanup, [images.busybox_archive()])
        try:
            yield node.plugin
        except AssertionError as failure:
            failure.add_note(node.kubelet.log_tail())
            raise


def _ip(*words: str) -> None:
    _run(programs.busybox(), "ip", *words)


def _run(*command: str | Path) -> str:
    result = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if result.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))}: {result.stdout}{result.stderr}")
    return result.stdout
