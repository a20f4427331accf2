"""`headrace run --shadow` beside the real kube-scheduler."""

import asyncio
import json

import pytest
import yaml

from headrace.errors import HeadraceError
from headrace.kube.objects.kinds import SOURCES
from headrace.kube.permissions import Permission, informer_needs
from headrace.log.opening import open_log
from headrace.pipeline.runner import run_roles
from headrace.pipeline.settings import Role, RunSettings
from headrace.simulation.cluster import Simulation
from headrace_schemas.events import Policy
from testbed import kube_scheduler
from testbed.api import Api
from testbed.chart import CHART
from testbed.control_plane import control_plane
from testbed.headrace_run import headrace_run, stop_cleanly
from testbed.manifests import grant, node, pod
from testbed.sharing import install_crds, queue
from testbed.waiting import eventually
from tests.cli.conftest import headrace  # noqa: F401 (a fixture)
from tests.history.stored import store

ROLE = yaml.safe_load(CHART.with_name("rbac-shadow.yaml").read_text())
USER = "shadow"


@pytest.fixture
def audited_plane(tmp_path):
    """A control plane of its own, which writes down every request that the shadow makes."""
    rules = [{"level": "Metadata", "users": [USER]}]
    policy = {"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "rules": rules}
    (tmp_path / "audit.json").write_text(json.dumps(policy))
    flags = [f"--audit-policy-file={tmp_path}/audit.json", f"--audit-log-path={tmp_path}/requests"]
    with control_plane([USER, kube_scheduler.USER], flags) as plane:
        yield plane


async def count_commands(path):
    async with open_log(path) as log:
        return await log.commands.end()


def test_it_judges_kube_scheduler_and_writes_nothing(audited_plane, tmp_path, headrace):  # noqa: F811
    api, log = Api(audited_plane), tmp_path / "shadow.db"
    api.create(ROLE, grant(USER, ROLE["metadata"]["name"]))

    def theirs(name, gpus=1, **details):
        return pod(name, gpus, cpu="24", scheduler="default-scheduler", **details)

    def placed(manifest):
        name = api.create(manifest)[0]["metadata"]["name"]
        return eventually(lambda: api.get("Pod", name)["spec"].get("nodeName"))

    with kube_scheduler.kube_scheduler(audited_plane):
        install_crds(api)
        api.create(node("n1"), node("n2"), queue("default-queue", quota=4, limit=4))
        kubeconfig = audited_plane.kubeconfig_for(USER)
        with headrace_run(str(log), kubeconfig, tmp_path, options=["--shadow"]) as (shadow,):
            eventually(lambda: "shadowing" in shadow.output())
            eventually(lambda: headrace("state", "--log", log, "--json").json["current"])
            placed(theirs("agreed", nodeSelector={"kubernetes.io/hostname": "n1"}))
            # kube-scheduler spreads, and knows nothing of queues.
            assert placed(theirs("spread")) == "n2"
            placed(theirs("greedy", 4))
            eventually(lambda: "default/greedy" in shadow.output())
            stop_cleanly(shadow)

    found = headrace("shadow", "--log", log, "--json").json
    assert [
        (each["kind"], each["subject"], each["our_node"], each["reason"])
        for each in found["differences"]
    ] == [
        ("other_node", "default/spread", "n1", None),
        ("left_pending", "default/greedy", None, "OverLimit"),
    ]
    assert (found["counts"]["placed"], found["counts"]["agreed"]) == (3, 1)
    assert "agreed=1 left_pending=1 other_node=1 placed=3" in shadow.output()
    assert "would have chosen another node" in headrace("shadow", "--log", log).out

    requests = [json.loads(line) for line in (tmp_path / "requests").read_text().splitlines()]
    made = {(each["verb"], each.get("objectRef", {}).get("resource")) for each in requests}
    assert ("watch", "pods") in made
    not_reads = {each for each in made if each[0] not in ("get", "list", "watch")}
    assert not_reads == {("create", "selfsubjectaccessreviews")}
    assert not [each for each in requests if each.get("responseStatus", {}).get("code") == 403]

    replayed = headrace("replay", "--log", log, "--json")
    assert (replayed.status, replayed.json["diverged"], replayed.json["decisions"]) == (0, 0, 0)
    assert headrace("audit", "--log", log, "--json").json["violations"] == []
    assert asyncio.run(count_commands(log)) == 0
    rerun = headrace("what-if", "--log", log, "--json").json
    assert [rerun[run]["total"]["never_started"] for run in ("recorded", "baseline")] == [0, 1]


def test_the_role_only_reads_and_covers_every_kind():
    granted = {
        Permission(verb, resource, group)
        for rule in ROLE["rules"]
        for verb in rule["verbs"]
        for resource in rule["resources"]
        for group in rule["apiGroups"]
    }

    assert {each.verb for each in granted} == {"list", "watch"}
    assert granted >= set(informer_needs(Policy(), {source.kind for source in SOURCES}))


async def test_a_user_without_the_role_is_told_of_it(plane, tmp_path):
    kubeconfig = str(plane.kubeconfig_for("nobody"))

    with pytest.raises(HeadraceError, match=r"deploy/rbac-shadow\.yaml"):
        await run_roles(
            RunSettings(tmp_path / "log.db", set(Role), Policy(), kubeconfig, shadow=True)
        )


async def test_a_schedulers_own_log_is_left_alone(kubeconfig, tmp_path):
    path, records = tmp_path / "log.db", Simulation(Policy(), keep_log=True).log
    await store(path, records)

    with pytest.raises(HeadraceError, match="not a shadow's"):
        await run_roles(RunSettings(path, set(Role), Policy(), str(kubeconfig), shadow=True))

    async with open_log(path) as log:
        assert await log.history.end() == len(records)
