"""What a pod's owner has been told."""

from headrace.kube.event_recorder import FORECAST
from testbed.api import Api
from testbed.manifests import Json


def node_of(api: Api, pod: str) -> str | None:
    return api.get("Pod", pod)["spec"].get("nodeName")


def condition(api: Api, pod: str) -> Json:
    """The pod's PodScheduled condition, which is empty until somebody writes it."""
    conditions = api.get("Pod", pod)["status"].get("conditions", ())
    return next((each for each in conditions if each["type"] == "PodScheduled"), {})


def events(api: Api, pod: str, reason: str) -> list[str]:
    """The messages of the pod's Events that have this reason, oldest first."""
    query = f"fieldSelector=involvedObject.name={pod},reason={reason}"
    found = api.request("GET", f"/api/v1/events?{query}")["items"]
    found.sort(key=lambda event: int(event["metadata"]["resourceVersion"]))
    return [event["message"] for event in found]


def told(api: Api, pod: str, words: str) -> bool:
    """Whether both the condition and the latest Event give these words as why the pod waits."""
    now = condition(api, pod)
    return (
        now.get("status") == "False"
        and words in now["message"]
        and events(api, pod, "FailedScheduling")[-1:]
        == [now["message"].partition(f". {FORECAST}")[0]]
    )
