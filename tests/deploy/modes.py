"""Values of the chart for each way to run it, and what a kubelet would make of its pods."""

from collections.abc import Iterator
from pathlib import Path

from testbed.chart import ALL_SHARING, KAFKA, of_kind
from testbed.manifests import Json

WORKLOADS = ("Deployment", "StatefulSet", "CronJob")
DASHBOARD = {"dashboard": {"enabled": True, "tokenSecret": "token"}}
TRIM = {"trim": {"enabled": True, "archiveClaim": "archive"}}
AUTHORITY = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"
MIG_PROFILES = """\
models:
  X1:
    product_labels: [NVIDIA-X1]
    compute_slices: 4
    memory_slices: 4
    profiles: [{name: 1g.6gb, memory_slices: 1, starts: [0, 1, 2, 3], max_count: 4}]
"""


def webhook(**certificate: str) -> Json:
    return {"webhook": {"enabled": True, "certificate": certificate}}


MODES: dict[str, Json] = {
    "sqlite": {},
    "sqlite with extras": {
        **DASHBOARD,
        **TRIM,
        **webhook(source="secret", secretName="mine", caBundle=AUTHORITY),
        "evictions": False,
        "listenAddress": "::",
        "storage": {"size": "1Ti", "className": "fast"},
    },
    "kafka": KAFKA,
    "kafka with everything": {
        **DASHBOARD,
        **TRIM,
        "kafka": {
            "brokers": ["a.example:9093", "[fd00::1]:9093"],
            "configSecret": "kafka",
            "configSecretOf": {"dashboard": "kafka-reader"},
            "pools": ["default", "a100"],
        },
        "gpuSharing": ALL_SHARING["gpuSharing"] | {"migProfiles": MIG_PROFILES},
        "webhook": webhook(source="certManager")["webhook"]
        | {"cdi": True, "runtimeClass": "nvidia"},
        "metrics": {"podMonitor": True, "prometheusRule": True, "labels": {"release": "watch"}},
        "schedulerNames": ["headrace", "kai-scheduler"],
        "extraArgs": ["--policy=value", "--usage-window", "7d"],
        "imagePullSecrets": ["registry"],
        "priorityClassName": "system-cluster-critical",
        "nodeSelector": {"pool": "system"},
        "tolerations": [{"key": "system", "operator": "Exists"}],
    },
    "shadow": {"shadow": True, **DASHBOARD},
    "shadow on kafka": {"shadow": True, **KAFKA},
}


def pods(objects: list[Json]) -> dict[str, Json]:
    """The template of each workload, by component."""
    templates = (
        each["spec"].get("jobTemplate", each)["spec"]["template"]
        for each in of_kind(objects, *WORKLOADS)
    )
    return {each["metadata"]["labels"]["app.kubernetes.io/component"]: each for each in templates}


def containers(objects: list[Json]) -> Iterator[Json]:
    for pod in pods(objects).values():
        yield from pod["spec"]["containers"]


def arguments(container: Json, root: Path) -> list[str]:
    """With the container's files under `root`. A path that is on no volume fails."""
    mounts = [mount["mountPath"] for mount in container["volumeMounts"]]
    words = []
    for word in container["args"]:
        flag, _, value = word.replace("$$", "$").partition("=")
        if value.startswith("/"):
            assert any(Path(value).is_relative_to(mount) for mount in mounts), word
            value = f"{root}{value}"
        words.append(f"{flag}={value}" if value else flag)
    return words
