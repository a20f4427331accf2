"""Where objects live on the API server."""

from urllib.parse import quote


def group_version(api_version: str) -> str:
    return f"/{'apis' if '/' in api_version else 'api'}/{api_version}"


def collection(api_version: str, resource: str) -> str:
    return f"{group_version(api_version)}/{resource}"


def cluster_scoped(resource: str, name: str, api_version: str = "v1") -> str:
    return f"{collection(api_version, resource)}/{quote(name, safe='')}"


def namespaced(resource: str, key: str, api_version: str = "v1") -> str:
    """`key` is `namespace/name`."""
    namespace, _, name = key.partition("/")
    scope = cluster_scoped("namespaces", namespace, api_version)
    return f"{scope}/{resource}/{quote(name, safe='')}"
