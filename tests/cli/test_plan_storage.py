"""`plan` on what CSI drivers publish."""

import json

from testbed.manifests import node, pod
from tests.core.placement.storage import (
    DRIVER,
    attachment,
    capacity,
    claim,
    csi_disk,
    csi_driver,
    csi_node,
    mounts,
    storage_class,
)


def test_each_storage_rule_gives_its_own_reason(headrace, tmp_path):
    disk = [{"name": "disk", "iscsi": {"targetPortal": "p", "iqn": "iqn.x", "lun": 0}}]
    items = [
        *(node("a"), csi_node("a", 2), attachment("left", "a")),
        *(storage_class(DRIVER), csi_driver(), capacity("pool", {}, "512Mi"), claim("new")),
        *(item for name in ("left", "x", "y") for item in csi_disk(name)),
        *(pod(name, volumes=mounts(name)) for name in ("x", "y", "new")),
        *(pod(name, volumes=disk) for name in ("first", "second")),
    ]
    file = tmp_path / "cluster.json"
    file.write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))

    result = headrace("plan", file, "--json")

    assert (result.status, result.err) == (0, "")
    said = {key: each.get("node") or each["message"] for key, each in result.json["pods"].items()}
    assert {
        key: text.removeprefix("0/1 nodes fit: 1 ").partition(". ")[0] for key, text in said.items()
    } == {
        "default/x": "a",
        "default/y": f"with insufficient volume attachments of {DRIVER} (1 needed, at most 0 free)",
        "default/new": "with insufficient storage capacity for claim new "
        "(1Gi needed, at most 512Mi free)",
        "default/first": "a",
        "default/second": "where another pod uses the disk iqn.x",
    }
