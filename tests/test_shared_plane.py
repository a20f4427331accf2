"""No test can see what an earlier one did to the shared API server."""

import pytest

from testbed.api import Api
from testbed.manifests import node, pod
from testbed.rollback import WRITES_IN_A_TRANSACTION, rolled_back
from testbed.sharing import install_crds, queue, served_resources


def named(kind, name, **fields):
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **fields}


@pytest.fixture(scope="module", autouse=True)
def of_the_module(plane):
    Api(plane).create(node("of-the-module"))


@pytest.mark.parametrize("attempt", ["first", "second"])
def test_a_test_finds_what_its_module_made_and_nothing_else(plane, attempt):
    api = Api(plane)
    assert [each["metadata"]["name"] for each in api.list("Node")] == ["of-the-module"]

    api.create(node(attempt), named("ConfigMap", "same-name"))
    api.delete("Node", "of-the-module")


def test_objects_of_any_kind_are_removed_and_changed_ones_restored(plane, api):
    rules, served = api.get("ClusterRole", "system:node")["rules"], served_resources(api)
    held = pod("held", namespace="team")
    held["metadata"]["finalizers"] = ["example.com/for-ever"]

    with rolled_back(plane):
        install_crds(api)
        api.create(named("Namespace", "team"), held, queue("team"), ordered=True)
        api.create(*(named("Secret", f"s{n}") for n in range(WRITES_IN_A_TRANSACTION)))
        api.patch("ClusterRole", "system:node", {"rules": []})

    assert served_resources(api) == served
    assert api.list("Pod") == api.list("Secret") == []
    assert api.get("ClusterRole", "system:node")["rules"] == rules
    api.create(named("Namespace", "team"))
    install_crds(api)
    assert api.list("Queue") == []
