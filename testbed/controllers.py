"""Kubernetes' own controllers, and the little of a kubelet that they need."""

from collections.abc import Iterator
from contextlib import contextmanager

from testbed import programs
from testbed.api import Api
from testbed.control_plane import ControlPlane
from testbed.manifests import Json
from testbed.processes import Process, running


@contextmanager
def controllers(plane: ControlPlane, names: str, *flags: str) -> Iterator[Process]:
    """`names` are separated by commas."""
    command = [
        str(programs.kube_controller_manager()),
        f"--kubeconfig={plane.kubeconfig}",
        f"--controllers={names}",
        "--leader-elect=false",
        "--secure-port=0",
        *flags,
    ]
    with running(command, plane.folder / "kube-controller-manager.log") as process:
        yield process


def start_pod(api: Api, name: str) -> Json:
    """A budget protects only pods that are running and ready."""
    status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
    return api.patch("Pod", name, {"status": status}, subresource="status")


def allow_disruptions(api: Api, budget: str, allowed: int) -> None:
    """Write a budget's status, where no disruption controller is running."""
    generation = api.get("PodDisruptionBudget", budget)["metadata"]["generation"]
    status = {"observedGeneration": generation, "disruptionsAllowed": allowed}
    api.patch("PodDisruptionBudget", budget, {"status": status}, subresource="status")


def terminating(api: Api) -> set[str]:
    """The pods that stay until the test, as their kubelet, deletes them."""
    pods = (pod["metadata"] for pod in api.list("Pod"))
    return {pod["name"] for pod in pods if "deletionTimestamp" in pod}
