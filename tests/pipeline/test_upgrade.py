"""`headrace run` takes over a log that an earlier release wrote, snapshotted and trimmed."""

from testbed.headrace_run import headrace_run, report, stop_cleanly
from testbed.manifests import node, pod
from testbed.notices import events, node_of, told
from testbed.waiting import eventually
from tests.golden.recordings import GOLDEN, unpack


def test_a_released_log_goes_on_against_the_real_api_server(api, kubeconfig, tmp_path):
    said, log = unpack(GOLDEN / "0.1.0" / "trimmed.tar.xz", tmp_path), str(tmp_path / "log.db")
    last = list(said["effects"])[-1]
    api.create(node("n1", gpus=2), pod("a", gpus=2))

    with headrace_run(log, kubeconfig, tmp_path) as processes:
        eventually(lambda: events(api, "a", "Scheduled"))
        api.create(pod("b"))
        eventually(lambda: told(api, "b", "insufficient GPUs"))
        stop_cleanly(*processes)

    assert (node_of(api, "a"), list(report("state", log)["nodes"])) == ("n1", ["n1"])
    replayed, audited = report("replay", log), report("audit", log)
    assert (replayed["diverged"], replayed["snapshots"]["wrong"]) == (0, [])
    assert replayed["verified"] >= 2
    assert [(each["release"], each["decisions"]) for each in replayed["unverified"]] == [
        ("0.1.0", said["replay"]["decisions"])
    ]
    assert (audited["violations"], audited["unacknowledged"]) == ([], [])
    hours = report("audit", log, "--list", "gpu-hours", "--until", last)
    assert hours["gpu_hours"] == said["gpu_hours"]["gpu_hours"]
