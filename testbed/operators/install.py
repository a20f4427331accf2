"""Build the operators from their Go modules, and run them with their CRDs and webhooks."""

import json
import shutil
import subprocess
import sys
from base64 import b64encode
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import yaml

from testbed.api import Api
from testbed.cache import cached_folder
from testbed.control_plane import ControlPlane
from testbed.manifests import Json
from testbed.operators.cluster import names
from testbed.ports import HOST, free_ports, is_listening
from testbed.processes import Process, running
from testbed.sharing import served_resources
from testbed.waiting import eventually

RAY_WEBHOOKS = Path(__file__).with_name("ray_webhooks.go")
# Without optimisation they compile in about half the time.
BUILD_FLAGS = "-gcflags=all=-N -l -dwarf=false", "-ldflags=-s -w"
START_TIMEOUT_S = 300


class Operator(NamedTuple):
    module: str
    version: str
    main: str
    """These two are folders of the module."""
    config: str


OPERATORS = {
    "jobset": Operator("sigs.k8s.io/jobset", "v0.12.0", "", "config/components"),
    "lws": Operator("sigs.k8s.io/lws", "v0.10.0", "/cmd", "config"),
    "kuberay": Operator("github.com/ray-project/kuberay/ray-operator", "v1.7.3", "", "config"),
}


def built() -> Path:
    """The folder that has each program under its name, and its manifests in `NAME-config`."""
    return cached_folder("operators", f"{OPERATORS}{RAY_WEBHOOKS.read_text()}", _build)


def _build(folder: Path) -> None:
    def go(*words: str) -> str:
        return subprocess.check_output(["go", *words], cwd=folder, text=True).strip()

    print(f"Building {', '.join(OPERATORS)} with Go", file=sys.stderr)
    # As one module they share Kubernetes' libraries, which are most of the work.
    go("mod", "init", "operators")
    go("get", "-tool", *(f"{o.module}{o.main}@{o.version}" for o in OPERATORS.values()))
    for name, each in OPERATORS.items():
        go("build", *BUILD_FLAGS, "-o", name, each.module + each.main)
        config = Path(go("list", "-m", "-f", "{{.Dir}}", each.module), each.config)
        (manifests := folder / f"{name}-config").mkdir()
        for path in (*config.glob("crd/bases/*.yaml"), config / "webhook/manifests.yaml"):
            shutil.copyfile(path, manifests / path.name)
    go("build", *BUILD_FLAGS, "-o", "ray-webhooks", shutil.copy(RAY_WEBHOOKS, folder))


@contextmanager
def operators(plane: ControlPlane) -> Iterator[list[Process]]:
    api, folder = Api(plane), built()
    ports = dict(zip(OPERATORS, free_ports(len(OPERATORS)), strict=True))
    manifests = {name: _manifests(folder / f"{name}-config") for name in OPERATORS}
    crds = api.create(*(i for each in manifests.values() for i in each if "webhooks" not in i))
    eventually(lambda: set(names(crds)) <= served_resources(api), START_TIMEOUT_S)
    commands = {
        "jobset": [_config(plane, "jobset", ports["jobset"], featureGates={"ElasticJobSet": True})],
        "lws": [_config(plane, "lws", ports["lws"])],
        "kuberay": [
            "--enable-leader-election=false",
            "--metrics-addr=0",
            "--health-probe-bind-address=0",
            # Otherwise it would look up Ray's dashboard in DNS.
            "--use-kubernetes-proxy",
        ],
        "ray-webhooks": [f"--port={ports['kuberay']}", f"--cert-dir={plane.folder}"],
    }
    environment = {"KUBECONFIG": str(plane.kubeconfig)}
    with ExitStack() as stack:
        processes = {
            name: stack.enter_context(
                running([folder / name, *flags], plane.folder / f"{name}.log", environment)
            )
            for name, flags in commands.items()
        }
        for name, port in ports.items():
            server = processes["ray-webhooks" if name == "kuberay" else name]
            server.wait_until(partial(is_listening, port), START_TIMEOUT_S)
            webhooks = (item for item in manifests[name] if "webhooks" in item)
            api.create(*(_on_loopback(item, name, port, plane) for item in webhooks))
        yield list(processes.values())


def _manifests(folder: Path) -> list[Json]:
    texts = (path.read_bytes() for path in sorted(folder.iterdir()))
    items = (item for text in texts for item in yaml.load_all(text, yaml.CSafeLoader) if item)
    return [json.loads(json.dumps(item), object_hook=_unless_pod_schema) for item in items]


def _unless_pod_schema(part: Json) -> Json:
    """Megabytes of the CRDs repeat it, which is slow to serve. The pods are checked anyway."""
    if "containers" in part.get("properties", ()):
        return {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    return part


def _config(plane: ControlPlane, name: str, port: int, **more: object) -> str:
    """The flag that names it. The webhooks use the API server's own certificate."""
    config = {
        "apiVersion": f"config.{name}.x-k8s.io/v1alpha1",
        "kind": "Configuration",
        "leaderElection": {"leaderElect": False},
        "internalCertManagement": {"enable": False},
        "metrics": {"bindAddress": "0"},
        "health": {"healthProbeBindAddress": "0"},
        "webhook": {"host": HOST, "port": port, "certDir": str(plane.folder)},
    }
    (path := plane.folder / f"{name}.json").write_text(json.dumps(config | more))
    return f"--config={path}"


def _on_loopback(configuration: Json, name: str, port: int, plane: ControlPlane) -> Json:
    authority = b64encode(plane.ca_file.read_bytes()).decode()
    for webhook in configuration["webhooks"]:
        url = f"https://{HOST}:{port}{webhook['clientConfig']['service']['path']}"
        webhook |= {"clientConfig": {"url": url, "caBundle": authority}, "timeoutSeconds": 30}
    return configuration | {"metadata": {"name": name}}
