"""What the real API server lets the chart's service accounts do, with their own tokens."""

from contextlib import ExitStack
from functools import partial
from http import HTTPStatus
from itertools import product
from types import SimpleNamespace

import pytest
import urllib3
import yaml

from headrace.doctor.cluster_checks import device_plugin_permissions
from headrace.kube.device_plugins.adapter import DEFAULT_AGENTS
from headrace.kube.objects.kinds import SOURCES
from headrace.kube.permissions import binder_needs, informer_needs
from headrace_schemas.events import Policy
from testbed.api import Api, ApiError
from testbed.chart import ALL_SHARING, KAFKA, create_accounts, may, of_kind, render, render_text
from testbed.controllers import start_pod, terminating
from testbed.headrace_run import BYTECODE, PROGRAM
from testbed.manifests import node, pod
from testbed.notices import node_of
from testbed.ports import HOST, free_ports, is_listening
from testbed.processes import running
from testbed.sharing import install_crds, queue
from testbed.waiting import eventually
from tests.deploy.modes import arguments, pods

KINDS = {source.kind for source in SOURCES}
HOME = "default"
RELEASES = {
    "apart": KAFKA,
    "gentle": KAFKA | {"evictions": False},
    "sharing": KAFKA | ALL_SHARING,
    "single": {},
    "watch": {"shadow": True},
}
DIALECTS = {
    "hami": ["hami"],
    "tke": ["tke"],
    "nos-mig": ["nos"],
    "nos-mps": ["nos", "nosMps"],
    None: ["fractions"],
}
# For four processes at once, on a loaded machine.
START_S = 180
LEASES = {(verb, "leases", "coordination.k8s.io") for verb in ("get", "create", "patch")}


def needs(*roles, **policy):
    needed = (each for role in roles for each in role(Policy(**policy), KINDS))
    return {(each.verb, each.resource, each.group) for each in needed}


def sharing_needs(*dialects):
    nodes = [SimpleNamespace(dialect=dialect, cards=1) for dialect in dialects]
    return {
        each for grant in device_plugin_permissions(nodes, DEFAULT_AGENTS) for each in grant.needed
    }


@pytest.fixture(scope="module")
def accounts(plane):
    for release, values in RELEASES.items():
        create_accounts(plane, render(values, f"headrace-{release}", HOME))
    return lambda name: Api(plane, f"headrace-{name}")


@pytest.fixture
def rights(accounts):
    """All that an account may do in a namespace, beyond what one with no role may."""

    def listed(name, namespace):
        path = "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews"
        status = accounts(name).request("POST", path, {"spec": {"namespace": namespace}})["status"]
        assert not status["incomplete"]
        return {
            (verb, resource, group)
            for rule in status["resourceRules"]
            for verb in rule["verbs"]
            for resource in rule["resources"]
            for group in rule["apiGroups"]
        }

    anyones = listed("apart-allocator", "kube-system")
    assert {resource[:4] for _, resource, _ in anyones} == {"self"}
    return lambda name, namespace="kube-system": listed(name, namespace) - anyones


@pytest.mark.parametrize(
    ("account", "anywhere", "at_home"),
    [
        ("apart-informer", needs(informer_needs), LEASES),
        ("apart-binder", needs(binder_needs), LEASES),
        ("apart-allocator", set(), set()),
        ("apart-processor", set(), set()),
        ("gentle-informer", needs(informer_needs, evictions=False), LEASES),
        ("gentle-binder", needs(binder_needs, evictions=False), LEASES),
        ("sharing-informer", needs(informer_needs), LEASES),
        ("single", needs(informer_needs, binder_needs), set()),
        ("watch-shadow", needs(informer_needs), set()),
    ],
)
def test_an_account_may_do_what_it_needs_and_no_more(rights, account, anywhere, at_home):
    assert rights(account) == anywhere
    assert rights(account, HOME) == anywhere | at_home


def test_sharing_lets_the_binder_make_pods_in_one_namespace_only(rights, accounts):
    anywhere, binder = rights("sharing-binder"), accounts("sharing-binder")

    assert anywhere == needs(binder_needs) | {
        each[:3] for each in sharing_needs(*DIALECTS) if not each.namespace
    }
    reserving = rights("sharing-binder", "headrace-reservations") - anywhere
    assert reserving == {("create", "pods", ""), ("delete", "pods", "")}
    plugin = {"verb": "patch", "resource": "configmaps", "namespace": "nebuly-nvidia"}
    assert may(binder, name="nos-device-plugin-configs", **plugin)
    assert not may(binder, name="another", **plugin)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_sharing_value_grants_just_what_the_doctor_asks_for(dialect):
    objects = render(KAFKA | {"gpuSharing": dict.fromkeys(DIALECTS[dialect], True)})
    usual = ("headrace-informer", "headrace-binder", "headrace-leases")

    assert sharing_needs(dialect) == {
        (verb, resource, group, role["metadata"].get("namespace", ""), name)
        for role in of_kind(objects, "Role", "ClusterRole")
        if role["metadata"]["name"] not in usual
        for rule in role["rules"]
        for verb, resource, group, name in product(
            rule["verbs"], rule["resources"], rule["apiGroups"], rule.get("resourceNames", [""])
        )
    }


@pytest.mark.parametrize(
    ("values", "accounts"), [(KAFKA, ["headrace-binder"]), ({"shadow": True}, [])]
)
def test_where_karpenter_is_served_the_binder_may_patch_nodes(values, accounts):
    objects = yaml.safe_load_all(render_text(values, "--api-versions=karpenter.sh/v1"))
    added = [each for each in objects if each["metadata"]["name"] == "headrace-karpenter"]

    assert [to["name"] for each in added for to in each.get("subjects", ())] == accounts
    assert [rule for each in added for rule in each.get("rules", ())] == [
        {"apiGroups": [""], "resources": ["nodes"], "verbs": ["patch"]} for _ in accounts
    ]


def test_a_shadow_reads_and_cannot_write(api, accounts, rights):
    api.create(node("n1"), pod("p"))
    shadow, binding = (
        accounts("watch-shadow"),
        {"metadata": {"name": "p"}, "target": {"name": "n1"}},
    )

    assert {verb for verb, _, _ in rights("watch-shadow", HOME)} == {"list", "watch"}
    assert len(shadow.request("GET", "/api/v1/pods")["items"]) == 1
    with pytest.raises(ApiError) as refusal:
        shadow.request("POST", "/api/v1/namespaces/default/pods/p/binding", binding)
    assert refusal.value.status == HTTPStatus.FORBIDDEN


@pytest.mark.parametrize(
    ("account", "path"),
    [
        ("apart-informer", "/api/v1/nodes"),
        ("apart-informer", "/apis/coordination.k8s.io/v1/namespaces/default/leases/any"),
        ("apart-binder", "/api/v1/namespaces/default/pods/any"),
        ("apart-binder", "/apis"),
        ("single", "/api/v1/pods"),
        ("watch-shadow", "/api/v1/pods"),
    ],
)
def test_the_flow_schema_takes_an_accounts_calls(plane, accounts, account, path):
    admin, name = Api(plane), f"headrace-{account.partition('-')[0]}"
    ours = [
        admin.get(kind, name)["metadata"]["uid"]
        for kind in ("FlowSchema", "PriorityLevelConfiguration")
    ]

    def taken_by():
        with plane.connect(f"headrace-{account}") as http:
            headers = http.request("GET", path).headers
        return [headers[f"X-Kubernetes-PF-{each}-UID"] for each in ("FlowSchema", "PriorityLevel")]

    eventually(lambda: taken_by() == ours)


def passes(probe, port):
    url = f"http://{HOST}:{port}{probe['httpGet']['path']}"
    return is_listening(port) and urllib3.request("GET", url).status == HTTPStatus.OK


def test_the_roles_bind_and_evict_as_the_chart_runs_them(api, plane, accounts, broker, tmp_path):
    values = {"kafka": {"brokers": [broker.address], "prefix": "chart"}}
    install_crds(api)
    api.create(node("n1", gpus=2), queue("vision", quota=1), queue("speech", quota=1))
    borrowers = ["a0", "a1"]
    api.create(*(pod(name, labels={"kai.scheduler/queue": "vision"}) for name in borrowers))

    with ExitStack() as stack:
        started = []
        templates = pods(render(values, "headrace-apart", HOME))
        for (role, template), port in zip(templates.items(), free_ports(4), strict=True):
            spec = template["spec"]
            [container] = spec["containers"]
            # The pods would each have an address of their own.
            own = f"{HOST}:{port}"
            words = [word.replace("0.0.0.0:9090", own) for word in arguments(container, tmp_path)]
            assert f"--metrics-address={own}" in words
            token = plane.kubeconfig_for(spec["serviceAccountName"])
            found = token if spec["automountServiceAccountToken"] else tmp_path / "missing"
            environment = BYTECODE | {"KUBECONFIG": str(found)}
            process = running([PROGRAM, *words], tmp_path / f"{role}.out", environment)
            started.append((stack.enter_context(process), container, port))
        for process, container, port in started:
            for name in ("startupProbe", "readinessProbe", "livenessProbe"):
                process.wait_until(partial(passes, container[name], port), START_S)

        eventually(lambda: all(node_of(api, name) for name in borrowers), START_S)
        for name in borrowers:
            start_pod(api, name)
        api.create(pod("owner", labels={"kai.scheduler/queue": "speech"}))
        [victim] = eventually(lambda: terminating(api))
        api.delete("Pod", victim)
        eventually(lambda: node_of(api, "owner"))

        for process, _, _ in started:
            process.check_alive()
            assert "forbidden" not in process.output()
