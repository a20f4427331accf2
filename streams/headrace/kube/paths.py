"""Where objects live on the API server."""

from urllib.parse import quote


def collection(api_version: str, resource: str) -> str:
    return f"/{'apis' if '/' in api_version else 'api'}/{api_version}/{resource}"


def cluster_scoped(resource: str, name: str) -> str:
    return f"/api/v1/{resource}/{quote(name, safe='')}"


def namespaced(resource: str, key: str) -> str:
    """`key` is `namespace/name`."""
    namespace, _, name = key.partition("/")
    return f"{cluster_scoped('namespaces', namespace)}/{resource}/{quote(name, safe='')}"
