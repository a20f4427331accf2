"""The real kube-scheduler, with its rate limits lifted, as a reference and a rival."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from testbed import programs
from testbed.control_plane import ControlPlane
from testbed.manifests import Json
from testbed.processes import Process, running

USER = "system:kube-scheduler"
REQUESTS_PER_SECOND = 5000


@contextmanager
def kube_scheduler(
    plane: ControlPlane,
    name: str = "default-scheduler",
    profile: Json | None = None,
    flags: Sequence[str] = (),
    settings: Json | None = None,
) -> Iterator[Process]:
    """Start scheduling the pods that ask for `name`. The plane must have `USER`."""
    configuration = {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "clientConnection": {
            "kubeconfig": str(plane.kubeconfig_for(USER)),
            "qps": REQUESTS_PER_SECOND,
            "burst": REQUESTS_PER_SECOND,
        },
        "leaderElection": {"leaderElect": False},
        "profiles": [{"schedulerName": name, **(profile or {})}],
        **(settings or {}),
    }
    folder = Path(tempfile.mkdtemp(prefix="kube-scheduler-", dir=plane.folder))
    config_file = folder / "config.json"
    config_file.write_text(json.dumps(configuration))
    command = [str(programs.kube_scheduler()), f"--config={config_file}", "--secure-port=0", *flags]
    with running(command, folder / "kube-scheduler.log") as process:
        yield process
