"""`headrace doctor`, on the real broker and API server."""

import asyncio
import re
import shutil
import socket
from pathlib import Path

import pytest
import yaml
from aiokafka.admin import AIOKafkaAdminClient, NewTopic

from headrace.doctor.log_checks import DAY_MS, check_topics, judge_disk
from headrace.errors import HeadraceError
from headrace.log.address import parse_address
from headrace.log.interface import Disk
from headrace.log.kafka_admin import Partition, Topic, TopicReport
from headrace.log.opening import open_log
from testbed import dra
from testbed.chart import kubeconfig_of
from testbed.manifests import node
from testbed.sharing import install_crds, remove_crds, shipped_crds
from tests.cli.inputs import write
from tests.kube.device_plugins.readings import REGISTER, hami_node, nos_node


@pytest.fixture
def doctor(headrace, kubeconfig):
    """The exit status, and each check's findings as `status: message. remedy`."""

    def run(log, *options, user=kubeconfig):
        result = headrace("doctor", "--log", log, "--kubeconfig", user, "--json", *options)
        found = {}
        for each in result.json["checks"]:
            assert bool(each["remedy"]) == (each["status"] in ("warning", "fault"))
            said = f"{each['status']}: {each['message']}. {each['remedy']}"
            found[each["check"]] = found.get(each["check"], "") + said
        assert (result.json["healthy"], result.err) == (result.status == 0, "")
        return result.status, found

    return run


@pytest.fixture
def sharing_nodes(api):
    install_crds(api)
    nodes = {"hami": hami_node({}), "mps": nos_node("mps", "T4", 16384), "plain": node("plain")}
    for name, each in nodes.items():
        each["metadata"] |= {"name": name, "uid": None}
    nodes["plain"]["metadata"]["labels"]["karpenter.sh/nodepool"] = "gpus"
    api.create(*nodes.values())


@pytest.fixture
def closed_port():
    """Ours, and never listened on."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def on_broker(broker, call):
    async def run():
        admin = AIOKafkaAdminClient(bootstrap_servers=broker.address)
        await admin.start()
        try:
            return await call(admin)
        finally:
            await admin.close()

    return asyncio.run(run())


def create_log(url, *pools):
    async def run():
        async with open_log(parse_address(url), write=True, pools=pools):
            pass

    asyncio.run(run())


def troubles(found):
    return {check for check, said in found.items() if not said.startswith("ok")}


def test_a_sound_installation(doctor, sharing_nodes, kafka_url):
    create_log(kafka_url, "default", "a100")

    status, found = doctor(kafka_url)

    assert (status, troubles(found)) == (0, {"broker"})
    assert "one broker, so the history has no replica" in found["broker"]
    assert "pool a100 has 0 records" in found["log"]
    assert "1 hami, 1 nos-mps, 1 nvidia" in found["nodes"]
    asked = {check.removeprefix("permissions for ") for check in found if "permissions" in check}
    assert asked == {
        "informer",
        "binder",
        "dra",
        "leases",
        "hami",
        "nos",
        "nos-mps",
        "fractions",
        "karpenter",
    }


def test_it_counts_dra_devices_and_only_warns_of_their_permissions(doctor, api, kubeconfig):
    api.create(
        node("n1", gpus=0), dra.resource_slice("n1", 2), dra.resource_slice("n1", 1, dra.CHANNELS)
    )

    _, found = doctor("new.db")
    _, of_informer = doctor("new.db", user=kubeconfig_of("informer", kubeconfig))

    assert "1 of compute-domain.nvidia.com, 2 of gpu.nvidia.com" in found["dra"]
    assert "1 of 1 have GPUs: 1 dra" in found["nodes"]
    assert of_informer["permissions for dra"].startswith("warning: this user may not get devicec")
    assert "resource.k8s.io" not in of_informer["permissions for binder"]


def test_before_the_first_run_it_warns_and_creates_nothing(doctor, api, broker, kafka_url):
    remove_crds(api, *shipped_crds())
    before = on_broker(broker, lambda admin: admin.list_topics())

    (status, found), (_, of_file) = doctor(kafka_url), doctor("new.db")

    assert status == 0
    assert "`headrace run` creates it" in found["log"]
    assert "there is no log at new.db" in of_file["log"]
    assert "kubectl apply -f deploy/crds" in found["crd queues.scheduling.run.ai"]
    assert "none of 0 offers a GPU" in found["nodes"]
    assert set(on_broker(broker, lambda admin: admin.list_topics())) == set(before)
    assert (list(Path().iterdir()), "permissions for leases" in of_file) == ([], False)


def test_each_account_lacks_what_is_not_its_own(doctor, sharing_nodes, kubeconfig, kafka_url):
    informer, binder = (kubeconfig_of(role, kubeconfig) for role in ("informer", "binder"))

    status, found = doctor(kafka_url, user=informer)

    assert (status, found["permissions for informer"][:2]) == (1, "ok")
    for purpose, part in {
        "binder": "fault: this user may not create pods/binding",
        "hami": "may not patch nodes. Set gpuSharing.hami=true",
        "karpenter": "warning: this user may not patch nodes, so Karpenter may remove",
        "nos-mps": "may not get, patch configmaps in nebuly-nvidia",
        "fractions": "warning: this user may not create, delete pods in headrace-reservations",
    }.items():
        assert part in found[f"permissions for {purpose}"]
    assert doctor(kafka_url, "--role", "informer", user=informer)[0] == 0
    assert doctor(kafka_url, "--shadow", user=informer)[0] == 0
    status, found = doctor(kafka_url, "--role", "binder", "--lease-namespace", "x", user=binder)
    assert (status, found["nodes"][:7]) == (0, "skipped")
    assert "leases.coordination.k8s.io in x, so only one" in found["permissions for leases"]


def test_topics_that_would_lose_records(doctor, broker, kafka_url):
    prefix = kafka_url.rpartition("/")[2]
    settings = {
        "log": {"retention.ms": "60000", "unclean.leader.election.enable": "true"},
        "nodes": {"cleanup.policy": "compact", "max.message.bytes": "1000"},
        "jobs": {},
        "commands": {},
    }
    topics = [NewTopic(f"{prefix}.{k}", 1, 1, topic_configs=v) for k, v in settings.items()]
    on_broker(broker, lambda admin: admin.create_topics(topics))
    # It waits until they have leaders.
    with pytest.raises(HeadraceError, match="would drop history"):
        create_log(kafka_url)

    status, found = doctor(kafka_url, "--role", "allocator")

    named = {k.rpartition(".")[2]: v for k, v in found.items() if k.startswith("topic ")}
    assert (status, troubles(named)) == (1, {"log", "nodes", "jobs"})
    assert found["api server"].startswith("skipped")
    assert f"--topic {prefix}.log --add-config retention.ms=-1" in named["log"]
    assert "warning: it has unclean.leader.election.enable=true" in named["log"]
    assert "fault: it has max.message.bytes=1000" in named["nodes"]
    assert "--add-config cleanup.policy=compact" in named["jobs"]


@pytest.mark.parametrize(
    ("partition", "pools", "said"),
    [
        (Partition(True, 3, 3), 1, "ok: its settings"),
        (Partition(True, 3, 3), 2, "warning: it has 1 of the 2 partitions"),
        (Partition(True, 3, 2), 1, "warning: some of its replicas are out of sync"),
        (Partition(True, 3, 1), 1, "fault: fewer than 2 replicas are in sync"),
        (Partition(False, 3, 0), 1, "fault: a partition has no leader"),
        (Partition(True, 2, 2), 1, "warning: it has fewer replicas than the 3 brokers allow"),
        (Partition(True, 1, 1), 1, "fault: it has one replica on 3 brokers"),
    ],
)
def test_partitions_on_three_brokers(partition, pools, said):
    survey = TopicReport(3, {"log": Topic([partition], {"min.insync.replicas": "2"})})

    log, *others = check_topics(parse_address("kafka://127.0.0.1:1"), survey, pools)

    assert f"{log.status}: {log.message}".startswith(said)
    assert [each.message for each in others] == ["it is missing"] * 6


@pytest.mark.parametrize(
    ("used_gib", "free_gib", "days", "said"),
    [
        (1, 19, 20, "ok: the log takes 1.0 GiB, and 19.0 GiB are free, which is 380 days"),
        (1, 19, 0.5, "ok: the log takes 1.0 GiB, and 19.0 GiB are free$"),
        (5, 15, 5, "warning: .* which is 15 days"),
        (17, 3, 340, "warning: .* which is 60 days"),
        (0, 0.01, 0, "fault: it is full"),
    ],
)
def test_a_disk_is_judged_by_how_long_it_will_last(used_gib, free_gib, days, said):
    found = judge_disk(Disk(int(used_gib * 2**30), int(free_gib * 2**30)), int(days * DAY_MS))

    assert re.match(said, f"{found.status}: {found.message}")


@pytest.mark.parametrize("exists", [True, False])
def test_a_full_disk_is_a_fault(doctor, demo_log, monkeypatch, exists):
    full = shutil.disk_usage(".")._replace(free=4096)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full)

    status, found = doctor(demo_log if exists else "new.db", "--role", "allocator")

    assert (status, found["disk"][:17]) == (1, "fault: it is full")


def test_nodes_whose_gpus_cannot_be_read(doctor, api):
    garbled = hami_node(annotations={REGISTER: "[{"})
    garbled["metadata"]["uid"] = None
    api.create(garbled, node("n2"))

    assert "warning: 1 of 2 cannot be read in full, such as n1" in doctor("new.db")[1]["nodes"]


def test_it_goes_on_past_a_broker_that_is_down(doctor, api, closed_port):
    status, found = doctor(f"kafka://127.0.0.1:{closed_port}")

    assert (status, found["topics"][:7], found["api server"][:2]) == (1, "skipped", "ok")
    assert "fault: cannot use the Kafka broker" in found["broker"]


@pytest.mark.parametrize(
    ("part", "change", "cause"),
    [
        ("cluster", {"server": "https://127.0.0.1:{}"}, "cannot reach the API server"),
        ("user", {"token": "stale"}, "does not accept the credentials"),
        ("context", {"cluster": "other"}, "cannot use the kubeconfig"),
    ],
)
def test_an_unusable_api_server(doctor, kubeconfig, demo_log, closed_port, part, change, cause):
    content = yaml.safe_load(kubeconfig.read_text())
    content[f"{part}s"][0][part] |= {k: v.format(closed_port) for k, v in change.items()}

    status, found = doctor(demo_log, user=write("kubeconfig", yaml.safe_dump(content)))

    assert (status, troubles(found)) == (1, {"api server", "permissions"})
    assert cause in found["api server"]


def test_people_are_told_how_to_mend_a_file(headrace, api, kubeconfig, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(kubeconfig))

    other, nowhere = (headrace("doctor", "--log", f) for f in (write("a", "a" * 999), "no/a.db"))

    assert (other.status, nowhere.status) == (1, 1)
    assert "fault    log: a is not a Headrace log\n         To fix: Give --log" in other.out
    assert "fault    file: cannot write to" in nowhere.out
    assert "Faults: 1." in other.out
