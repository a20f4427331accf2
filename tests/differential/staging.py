"""Bringing a scenario's cluster about on a real API server."""

from headrace.kube.objects.kinds import SOURCE_OF, SOURCES
from testbed.waiting import eventually

# No kubelet or controller is running, so whatever is given time to go stays for good.
BUILT_IN = [source for source in SOURCES if not source.optional]
DRA_STABLE = ("DeviceClass", "ResourceClaim", "ResourceSlice")
GRACE_SECONDS = 3600


def stage(api, cluster):
    api.create(*(item for item in cluster if item["kind"] == "Namespace"))
    # Creation discards `deletionTimestamp`, and every status but a node's.
    api.create(*(item for item in cluster if item["kind"] != "Namespace"))
    for item in cluster:
        kind, metadata = item["kind"], item["metadata"]
        name, namespace = metadata["name"], metadata.get("namespace")
        if "status" in item and kind != "Node":
            api.patch(kind, name, {"status": item["status"]}, namespace, "status")
        if "deletionTimestamp" in metadata:
            api.delete(kind, name, namespace, GRACE_SECONDS)
    for source in (*BUILT_IN, *(SOURCE_OF[kind] for kind in DRA_STABLE)):
        _await_watch_cache(api, source)


def _await_watch_cache(api, source):
    """An informer's first list comes from the API server's cache, which may lag behind etcd."""
    group = "api" if source.api_version == "v1" else "apis"
    path = f"/{group}/{source.api_version}/{source.resource}"

    def versions(query):
        items = api.request("GET", path + query)["items"]
        return {(item["metadata"]["uid"], item["metadata"]["resourceVersion"]) for item in items}

    stored = versions("")
    eventually(lambda: versions("?resourceVersion=0") == stored)
