"""One `headrace run` on a cluster that mixes every GPU dialect, and its restart on an empty log."""

from testbed.agents.hami import HamiAgent, hami_container, hami_pod
from testbed.agents.kubelet import kubelets
from testbed.agents.nos_mig import MigAgent
from testbed.agents.nos_mps import MpsAgent
from testbed.agents.nos_node import slice_pod
from testbed.agents.nvidia import NvidiaNode, fraction_pod, prepare_for_fractions
from testbed.agents.tke import TkeAgent, tke_pod
from testbed.headrace_run import headrace_run, report, stop_cleanly, table
from testbed.manifests import pod
from testbed.notices import events
from testbed.waiting import eventually

# It covers the start of the process too.
PATIENCE_S = 120
BOOKING = ("used_milli", "used_memory_mib", "used_cores", "used_slots", "slices", "pods")


def on(node, *pods):
    for each in pods:
        each["spec"]["nodeSelector"] = {"kubernetes.io/hostname": node}
    return pods


def staged_pod():
    init = hami_container("warm", 1, 12288, 60)
    sidecar = hami_container("proxy", 1, 1024, 10, restartPolicy="Always")
    apps = [hami_container("logs", 0), hami_container("main", 2, 4096, 20)]
    return pod("staged", initContainers=[init, sidecar], containers=apps)


def workload():
    return [
        *on("hami-1", *(hami_pod(f"share-{n}") for n in range(5))),
        *on("hami-2", staged_pod(), pod("bare")),
        *on("hami-3", hami_pod("rejected")),
        # Those that name no node must find the ones that speak their dialect.
        *(tke_pod(f"vcuda-{n}", cores) for n, cores in enumerate((60, 60, 30))),
        tke_pod("exclusive", 200),
        slice_pod("cut", "mig-3g.20gb"),
        slice_pod("sliced", "gpu-10gb"),
        *on("plain", *(fraction_pod(f"half-{n}", {"gpu-fraction": "0.5"}) for n in range(2))),
        *on("replicas", pod("turn-0"), pod("turn-1")),
        *on("static", slice_pod("instance", "mig-1g.5gb")),
    ]


def unfinished(api):
    pods = api.list("Pod")
    phases = {each["metadata"]["name"]: each["status"]["phase"] for each in pods}
    return {name: phase for name, phase in phases.items() if phase != "Running"}


def until_all_run(api, agents):
    def have_started():
        assert [each for agent in agents for each in agent.violations] == []
        return "Pending" not in unfinished(api).values()

    try:
        eventually(have_started, PATIENCE_S)
    finally:
        assert unfinished(api) == {"rejected": "Failed"}


def bookings(nodes):
    found = {
        name: [{field: card.get(field) for field in BOOKING} for card in row["cards"]]
        for name, row in nodes.items()
    }
    # The kubelet picks among replicas, so only their number means anything.
    found["replicas"] = sorted(card["used_milli"] for card in found["replicas"])
    return found | {"used": {name: row["used"] for name, row in nodes.items()}}


def users(nodes, node):
    return [sorted(card["pods"]) for card in nodes[node]["cards"]]


def true_users(agent, cards):
    """By the agent's own grants. An init container has ended, so it holds nothing."""
    found = [set() for _ in cards]
    for name, containers in agent.grants.items():
        for container, grant in containers.items():
            for card in grant.get("cards") or [uuid for uuid, *_ in grant["shares"]]:
                if container != "warm":
                    found[cards.index(card)].add(f"default/{name}")
    return list(map(sorted, found))


def test_every_dialect_runs_its_pods_and_is_rebuilt_from_the_cluster(
    api, kubeconfig, kafka_url, tmp_path
):
    prepare_for_fractions(api)
    hami = [HamiAgent(api, "hami-1"), HamiAgent(api, "hami-2", 3), HamiAgent(api, "hami-3", 1)]
    tke, plain = TkeAgent(api, "tke", cards=6), NvidiaNode(api, "plain")
    mig, mps = MigAgent(api, "mig", {"7g.40gb": 1}), MpsAgent(api, "mps", {})
    counted = NvidiaNode(api, "replicas", 1, 4), NvidiaNode(api, "static", 1, mig={"1g.5gb": 7})
    agents = [*hami, tke, plain, mig, mps, *counted]
    hami[2].rejects.add("rejected")
    api.create(*workload(), ordered=True)

    def agrees_with_the_agents(nodes):
        return (
            nodes.keys() == {agent.node for agent in agents}
            and all(users(nodes, each.node) == true_users(each, each.uuids) for each in hami)
            and users(nodes, "tke") == true_users(tke, range(6))
            and all(
                sum(each["used"] for each in nodes[name]["cards"][0]["slices"]) == 1
                for name in ("mig", "mps")
            )
        )

    with kubelets(*agents):
        with headrace_run(kafka_url, kubeconfig, tmp_path) as processes:
            until_all_run(api, agents)
            eventually(lambda: all(agent.lock is None for agent in hami))
            # It needs the whole card, so the rejected pod must hold neither the lock nor its share.
            api.create(*on("hami-3", pod("successor")))
            until_all_run(api, agents)
            eventually(lambda: agrees_with_the_agents(table(kafka_url, "nodes")))
            stop_cleanly(*processes)

        placed, new_log = api.list("Pod"), f"{kafka_url}-anew"
        before = report("state", kafka_url)["nodes"]
        with headrace_run(new_log, kubeconfig, tmp_path) as processes:
            # Only a scheduler that has rebuilt every booking finds that this one does not fit.
            api.create(*on("hami-1", hami_pod("late", cards=2, cores=60)))
            eventually(lambda: events(api, "late", "FailedScheduling"), PATIENCE_S)
            stop_cleanly(*processes)

    after = report("state", new_log)["nodes"]
    assert agrees_with_the_agents(after)
    assert bookings(after) == bookings(before)
    assert [each for each in api.list("Pod") if each["metadata"]["name"] != "late"] == placed
    assert [each for agent in agents for each in agent.violations] == []
    assert tke.grants["exclusive"]["main"]["cards"] == [4, 5]
    assert len({*plain.cards_of("half-0"), *plain.cards_of("half-1")}) == 1
    replay = report("replay", kafka_url)
    assert replay["decisions"] >= 3
    assert replay["diverged"] == replay["unreadable"] == 0
