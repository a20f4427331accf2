import pytest

from headrace.errors import HeadraceError
from headrace.kube.api import connect
from headrace.kube.permissions import binder_needs, informer_needs, require
from headrace_schemas.events import Policy
from testbed.chart import create_accounts
from testbed.manifests import grant
from testbed.sharing import install_crds


@pytest.fixture
def lacks(api, plane):
    install_crds(api)

    async def complaint(user, needs, **policy):
        async with connect(str(plane.kubeconfig_for(user)), None) as client:
            with pytest.raises(HeadraceError, match="lacks permission to") as raised:
                await require(client, Policy(**policy), [needs])
        return str(raised.value)

    return complaint


@pytest.mark.parametrize(
    ("needs", "named"),
    [(informer_needs, "list, watch nodes"), (binder_needs, "create pods/binding")],
)
async def test_each_role_names_what_it_lacks(lacks, needs, named):
    assert f"lacks permission to {named};" in await lacks("nobody", needs)


async def test_only_kinds_that_are_served_are_asked_for(lacks):
    complaint = await lacks("nobody", informer_needs)

    assert "list, watch queues.scheduling.run.ai" in complaint
    assert "ray.io" not in complaint


@pytest.mark.parametrize(
    ("needs", "named"),
    [
        (informer_needs, "poddisruptionbudgets"),
        (binder_needs, "pods/eviction"),
        (binder_needs, "get jobs.batch"),
        (binder_needs, "list poddisruptionbudgets"),
    ],
)
async def test_what_evictions_take_is_needed_only_if_they_are_on(lacks, needs, named):
    assert named in await lacks("nobody", needs)
    assert named not in await lacks("nobody", needs, evictions=False)


async def test_kube_schedulers_own_roles_do_not_suffice(lacks):
    complaint = await lacks("system:kube-scheduler", binder_needs)

    assert (
        "permission to create pods/eviction; get jobs.batch; get, patch queues/status" in complaint
    )


async def test_a_role_from_before_an_upgrade_is_told_what_to_apply(api, plane):
    others = ["", "apps", "batch", "policy", "scheduling.k8s.io"]
    rules = [
        {"apiGroups": groups, "resources": resources, "verbs": ["list", "watch"]}
        for groups, resources in ((others, ["*"]), (["storage.k8s.io"], ["storageclasses"]))
    ]
    role = {"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "rules": rules}
    who = {"name": "upgraded", "namespace": "default"}
    account = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": who}
    binding = grant("upgraded", "old") | {"subjects": [{"kind": "ServiceAccount", **who}]}
    create_accounts(plane, [account, role | {"metadata": {"name": "old"}}, binding])

    async with connect(str(plane.kubeconfig_for("upgraded")), None) as client:
        with pytest.raises(HeadraceError, match="after an upgrade, apply that file") as raised:
            await require(client, Policy(), [informer_needs])

    for resource in ("csinodes", "csidrivers", "csistoragecapacities", "volumeattachments"):
        assert f"list, watch {resource}.storage.k8s.io" in str(raised.value)
    assert "storageclasses" not in str(raised.value)
