"""Undoing every write to a control plane, so that one can serve many tests.

It works on etcd and not through the API server, so it misses no kind, and no finalizer, admission
rule or absent controller stands in its way. The API server follows by its watches of etcd.
"""

from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import contextmanager

import urllib3

from testbed.api import Api
from testbed.control_plane import ControlPlane
from testbed.manifests import Json
from testbed.sharing import served_resources
from testbed.waiting import eventually

# etcd takes 128.
WRITES_IN_A_TRANSACTION = 100
_CRDS = "/registry/apiextensions.k8s.io/customresourcedefinitions/"
# A range ends at the first key that is not in it, and "0" follows "/".
_ALL_OBJECTS = {
    "key": b64encode(b"/registry/").decode(),
    "range_end": b64encode(b"/registry0").decode(),
}


@contextmanager
def rolled_back(plane: ControlPlane) -> Iterator[None]:
    """After the block, the server holds just the objects that it held before, as they were."""
    before = _stored(plane)
    try:
        yield
    finally:
        after = _stored(plane, keys_only=True)
        made = after.keys() - before.keys()
        changed = {
            key
            for key, old in before.items()
            if after.get(key, {}).get("mod_revision") != old["mod_revision"]
        }
        writes = [{"request_delete_range": {"key": key}} for key in made]
        writes += [{"request_put": {"key": key, "value": before[key]["value"]}} for key in changed]
        for start in range(0, len(writes), WRITES_IN_A_TRANSACTION):
            _etcd(plane, "txn", {"success": writes[start : start + WRITES_IN_A_TRANSACTION]})
        if crds := _crd_names(made | changed):
            eventually(lambda: crds & served_resources(Api(plane)) == _crd_names(changed))


def _stored(plane: ControlPlane, *, keys_only: bool = False) -> dict[str, Json]:
    found = _etcd(plane, "range", _ALL_OBJECTS | {"keys_only": keys_only})
    return {each["key"]: each for each in found["kvs"]}


def _crd_names(keys: set[str]) -> set[str]:
    paths = (b64decode(key).decode() for key in keys)
    return {path.removeprefix(_CRDS) for path in paths if path.startswith(_CRDS)}


def _etcd(plane: ControlPlane, method: str, body: Json) -> Json:
    """Keys and values are in base64 there."""
    reply = urllib3.request("POST", f"{plane.etcd_url}/v3/kv/{method}", json=body, timeout=120)
    assert reply.status == 200, reply.data
    return reply.json()
