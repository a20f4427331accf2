"""The pods of one node, as the API server has them now."""

from headrace.kube.api import Api, Json
from headrace.kube.paths import collection


async def pods_on(api: Api, node: str) -> list[Json]:
    """Those that are bound to it and have not ended. Terminating ones are among them."""
    selector = f"spec.nodeName={node},status.phase!=Succeeded,status.phase!=Failed"
    return await api.items(collection("v1", "pods"), fieldSelector=selector)
