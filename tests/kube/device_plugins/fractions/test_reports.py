"""What a reservation pod's status says of its GPU, in the forms that a kubelet writes."""

import pytest

from headrace.kube.device_plugins.adapter import DEFAULT_AGENTS
from headrace.kube.device_plugins.reservation_pods import manifest, read_reservation_pod

UUID = "GPU-fef8089b-4820-abfc-e83e-94318197576e"


def ended(message, code=0):
    return {"terminated": {"exitCode": code, "message": message}}


def waiting(reason):
    return {"waiting": {"reason": reason}}


def read(identify):
    pod = manifest(DEFAULT_AGENTS, {"metadata": {"name": "n1", "uid": "1"}}, "card", 3)
    pod["metadata"] |= {"namespace": DEFAULT_AGENTS.reservation_namespace, "uid": "2"}
    status = {"phase": "Pending", "initContainerStatuses": [identify]}
    return read_reservation_pod(pod | {"status": status}, DEFAULT_AGENTS)


@pytest.mark.parametrize(
    ("identify", "uuid", "faulty"),
    [
        ({"state": ended(f"{UUID}\n")}, UUID, False),
        ({"state": ended(f"the runtime's remark: {UUID}\n")}, UUID, False),
        ({"state": {"running": {}}, "lastState": ended(UUID)}, UUID, False),
        ({"state": ended(f"{UUID}\nGPU-0a\n")}, None, True),
        ({"state": ended(f"{UUID} is lost", 15)}, None, True),
        ({"state": waiting("CrashLoopBackOff"), "lastState": ended("not found", 127)}, None, True),
        ({"state": waiting("PodInitializing"), "lastState": {}}, None, False),
    ],
)
def test_only_a_clean_report_of_one_gpu_counts(identify, uuid, faulty):
    reservation = read(identify)

    assert (reservation.card, reservation.uuid, reservation.faulty) == (3, uuid, faulty)


def test_an_image_that_cannot_be_pulled_is_named_as_the_delay():
    assert read({"state": waiting("ImagePullBackOff")}).news == "it is still ImagePullBackOff"
