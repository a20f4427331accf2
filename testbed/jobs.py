"""Jobs under the real Job controller, whose pods a test starts and ends as their kubelet."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import Any

from testbed.api import Api
from testbed.control_plane import ControlPlane
from testbed.controllers import controllers
from testbed.manifests import Json, pod
from testbed.processes import Process

JOB_NAME_LABEL = "batch.kubernetes.io/job-name"


@contextmanager
def job_controller(plane: ControlPlane, *others: str) -> Iterator[Process]:
    limits = "--kube-api-qps=1000", "--kube-api-burst=1000"
    with controllers(plane, ",".join(("job", *others)), *limits) as process:
        yield process


def job(name: str, pods: int, template: Json | None = None, **spec: Any) -> Json:
    """All its pods run at once. `template` is a pod."""
    template = template or pod(name)
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name},
        "spec": {
            "parallelism": pods,
            "completions": pods,
            "template": {
                "metadata": {"labels": template["metadata"]["labels"]},
                "spec": {"restartPolicy": "Never"} | template["spec"],
            },
            **spec,
        },
    }


def live_pods(api: Api, name: str) -> list[Json]:
    """Those of the Job that have not ended and are not terminating."""
    path = f"/api/v1/namespaces/default/pods?labelSelector={JOB_NAME_LABEL}={name}"
    return [
        each
        for each in api.request("GET", path)["items"]
        if each["status"]["phase"] in ("Pending", "Running")
        and "deletionTimestamp" not in each["metadata"]
    ]


def end_pod(api: Api, name: str, exit_code: int, ago_s: int = 0) -> Json:
    """A kubelet reports this of an evicted pod too, before it deletes it."""
    moment = datetime.now(UTC) - timedelta(seconds=ago_s)
    ended = {"exitCode": exit_code, "finishedAt": f"{moment:%Y-%m-%dT%H:%M:%SZ}"}
    container = {"name": "main", "image": "none", "state": {"terminated": ended}}
    status = {"phase": "Failed" if exit_code else "Succeeded", "containerStatuses": [container]}
    return api.patch("Pod", name, {"status": status}, subresource="status")


def job_result(api: Api, name: str) -> tuple[str, int, int] | None:
    """Once its end is certain: the reason, and how many pods it counts as succeeded and failed."""
    status = api.get("Job", name)["status"]
    for each in status.get("conditions", ()):
        if each["type"] in ("Complete", "FailureTarget"):
            return each["reason"], status.get("succeeded", 0), status.get("failed", 0)
    return None
