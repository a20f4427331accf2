"""The scores, orders, fits and reshapes of `device-cases.json`. The readers test the rest."""

import json
from pathlib import Path

import pytest

from headrace.core.ledger.device_model import Load, Misfit, allocation_of_shares, load_of
from headrace.core.ledger.devices import shares
from headrace.core.table_rows import node_rows
from headrace.kube.objects.pods import read_pod
from headrace.simulation.plan import make_plan
from headrace_schemas import CardRules, Needs, PartitionNode, Policy, Portion
from testbed import manifests
from tests.core.devices import gear
from tests.core.fold import stories
from tests.core.fold.stories import START_MS, cluster, pod

CASES = json.loads((Path(__file__).parents[2] / "cases/device-cases.json").read_text())["cases"]
READ_AT_THE_EDGE = {"hami_node_decode", "hami_pod_codec", "hami_request"}
TKE_BLOCK_MIB = 256
# The right results, where the file records a fault of upstream's.
MENDED = {
    "case-34": {"cpu": {"n1": 300}},
    "case-37": {"bindings": {"ns/a": "n1", "ns/b": "n2", "ns/c": "n1"}},
    "case-39": {"cpu": {"n1": 10}},
    "case-48": {"10gb": 3},
}
tested = set()


def cases_of(*kinds):
    tested.update(kinds)
    chosen = [case for case in CASES if case["kind"] in kinds]
    values = [(case["input"], _mended(case)) for case in chosen]
    return pytest.mark.parametrize(("given", "expected"), values, ids=[c["id"] for c in chosen])


def _mended(case):
    return case["expected"] | MENDED[case["id"]] if case["id"] in MENDED else case["expected"]


def card_of(given):
    known = {name: given[name] for name in ("slots", "cores", "numa") if name in given}
    model = given.get("type", "NVIDIA")
    return gear.hami_card(given.get("id"), given.get("mib", 8192), model=model, **known)


def used_of(given):
    return Load(*(given.get(f"used_{name}", 0) for name in ("slots", "cores", "mib")))


def policy_of(given):
    return Policy(hami_scoring=given["version"])


@cases_of("hami_card_score")
def test_a_card_scores_as_in_hami(given, expected):
    card, load = card_of(given["card"]), used_of(given["card"])
    classic = given["version"] == "classic"
    for each in given["requests"]:
        asked = gear.ask(
            each.get("mib"), each.get("cores", 0), each.get("cards", 1), each.get("percent", 100)
        )
        # We have one vendor, so a request's type is told by the card that it meets.
        alike = each.get("type", "NVIDIA") == card.model
        met = card.model_copy(update={"model": "NVIDIA" if alike else "another"})
        load = load.plus(shares.anticipated(met, asked, classic))
    weights = [1000 * weight for weight in given.get("weights", (1, 1, 1))]

    found = shares.score(shares.capacity_of(card), load, weights)

    assert found / shares.SCORE_SCALE == pytest.approx(expected, abs=0.0001)


@cases_of("hami_node_score")
def test_a_node_scores_as_in_hami(given, expected):
    cards = given["cards"]

    found = shares.node_score([card_of(c) for c in cards], [used_of(c) for c in cards])

    assert found / shares.SCORE_SCALE == pytest.approx(expected, abs=0.0001)


@cases_of("hami_node_order")
@pytest.mark.parametrize("order", ["binpack", "spread"])
def test_nodes_are_taken_in_hamis_order(given, expected, order):
    sim = cluster()
    for name, score in given["scores"].items():
        # Ten slots of thirty, and so a third of each figure, score ten.
        sim.create([gear.hami_node(name, cards=[gear.hami_card(name, 3000, slots=30, cores=300)])])
        tenant = gear.shares(*[gear.ask(100, 10)] * score)
        sim.create([pod(f"on-{name}", needs=tenant, node=name)])
    sim.create([pod("new", needs=gear.shares(gear.ask(1), node_order=order))])

    assert [bind.node for bind in sim.reserve()] == expected[order][:1]


@cases_of("hami_card_order")
def test_cards_are_taken_in_hamis_order(given, expected):
    listed = sorted(given["cards"], key=lambda card: card.get("index", 0))
    rules = CardRules(card_order=given["policy"].split(","), one_numa_node="numa_bind" in given)

    order = shares.hami_order(
        [card_of(c) for c in listed], [c["score"] for c in listed], rules, policy_of(given)
    )

    assert [listed[index]["id"] for index in order] == expected


@cases_of("hami_pod_charge")
def test_a_pod_is_charged_its_peak(given, expected):
    entries = [entry.rstrip(":").split(",") for entry in given["text"].split(";") if entry]
    portions = [
        Portion(
            container=at,
            card_id=card,
            memory_mib=mib,
            cores=cores,
            passing=at < given["init_entries"],
        )
        for at, (card, _, mib, cores) in enumerate(entries)
    ]

    (load,) = allocation_of_shares([gear.hami_card("GPU-a")], portions).loads

    assert {"GPU-a": {"slots": load.slots, "mib": load.memory_mib, "cores": load.cores}} == expected


@cases_of("hami_fit")
def test_a_request_fits_as_in_hami(given, expected):
    names = {"cards": "gpu", "mib": "gpumem", "percent": "gpumem-percentage", "cores": "gpucores"}
    limits = {
        f"nvidia.com/{names[k]}": str(v) for k, v in ({"cards": 1} | given["request"]).items()
    }
    manifest = manifests.pod("p", containers=[{"name": "c", "resources": {"limits": limits}}])
    manifest["metadata"] |= {"uid": "p", "annotations": given.get("annotations", {})}
    wanted = read_pod(manifest).object.needs.gpus
    (asked,), cards = wanted.containers, [card_of(card) for card in given["cards"]]
    loads = [used_of(card) for card in given["cards"]]

    picked = shares.pick(cards, loads, list(range(len(cards))), asked, wanted.rules or CardRules())

    if isinstance(picked, Misfit):
        assert expected is None
    else:
        assert [
            [cards[i].id, load_of(asked, cards[i]).memory_mib, asked.cores] for i in picked
        ] == expected


@cases_of("tke_place")
def test_pods_are_placed_as_by_tkes_admission(given, expected):
    sim = cluster(
        *(
            gear.tke_node(name, cores // 100, blocks // (cores // 100) * TKE_BLOCK_MIB)
            for name, (cores, blocks) in given["nodes"].items()
        )
    )
    found = []
    for number, containers in enumerate(given["pods"]):
        asking = {at: each for at, each in enumerate(containers) if each[0]}
        asks = [
            gear.ask(blocks * TKE_BLOCK_MIB, cores)
            if cores < 100
            else gear.ask(None, 100, cores // 100)
            for cores, blocks in asking.values()
        ]
        sim.create([pod(f"p{number}", needs=gear.shares(*asks, dialect="tke"))])
        found.append(None)
        for bind in sim.schedule():
            indexes = {
                str(at): ",".join(str(p.card) for p in bind.portions if p.container == position)
                for position, at in enumerate(asking)
            }
            found[-1] = {"node": bind.node, "indexes": indexes}

    assert found == expected


@cases_of("nos_state")
def test_the_state_counts_what_nos_should(given, expected):
    sim, pods, unknown = cluster(), {}, 0

    def on(node, seen):
        name, needs = seen["pod"].removeprefix("ns/"), Needs(requests={"cpu": seen["cpu"]})
        pods[seen["pod"]] = pod(name, needs=needs, node=node, phase=seen["phase"])
        return pods[seen["pod"]]

    for step in given["steps"]:
        match step["op"]:
            case "update_node":
                make = {"mig": gear.mig_node, "mps": gear.mps_node}.get(step.get("kind"))
                sim.create([make(step["node"], {}) if make else gear.plain_node(step["node"])])
                sim.delete([pods.pop(k) for k, p in list(pods.items()) if p.node == step["node"]])
                sim.create([on(step["node"], seen) for seen in step["pods"]])
            case "update_usage":
                sim.create([on(step["node"], step)])
            case "delete_node":
                sim.delete([gear.plain_node(step["node"])])
            case "delete_pod":
                # No error here: the deletion of an unknown pod changes nothing.
                digest = sim.state.digest.hex()
                sim.delete([pod(step["pod"].removeprefix("ns/"))])
                unknown += digest == sim.state.digest.hex()
    rows = node_rows(sim.state).values()

    assert expected == {
        "cpu": {row.name: row.used.get("cpu", 0) for row in rows},
        "bindings": {key: each.node for key, each in sim.state.pods.items()},
        "errors": unknown,
        "enabled": [row.dialect.removeprefix("nos-") for row in rows if row.dialect],
    }


@cases_of("nos_equal")
def test_states_are_equal_whatever_the_order_of_their_cards(given, expected):
    def present(state):
        by_index = {index: gear.profiles_of(geometry) for index, geometry in state["n1"]}
        node = gear.mig_node("n1", *(by_index.get(index, {}) for index in range(2)))
        return cluster(node).state.nodes["n1"].partitioning.present

    assert (present(given["a"]) == present(given["b"])) == expected


@cases_of("nos_mig_reshape", "nos_mps_reshape")
def test_a_card_is_reshaped_as_by_nos(given, expected):
    used, free = given["used"], given["free"]
    card = {p: (used.get(p, 0) + free.get(p, 0), used.get(p, 0)) for p in used | free}
    if "model" in given:
        node = gear.mig_node("n1", card, model=given["model"])
    else:
        node = gear.mps_node("n1", card, mib=given["gb"] * 1024 + gear.MPS_SERVER_MIB)
    # As nos orders them, which we leave to the queues.
    smallest_first = sorted(given["wanted"].items(), key=lambda each: (len(each[0]), each[0]))
    wanted = [profile for profile, count in smallest_first for _ in range(count)]
    pods = [pod(f"p{n}", needs=gear.slices(p), created_ms=n) for n, p in enumerate(wanted)]

    partitions = make_plan([node, *pods], Policy(), START_MS).partitions

    unchanged = {profile: count for profile, (count, _) in card.items()}
    assert partitions == ({} if expected == unchanged else {"n1": {0: expected}})


def test_pods_on_a_deleted_node_are_charged_again_when_it_returns():
    node = gear.mig_node("n1", {"1g.5gb": (1, 1)})
    sim = cluster(node, pod("a", needs=gear.slices("1g.5gb"), node="n1", phase="Running"))
    sim.delete([node])
    sim.create([node, pod("b", needs=gear.slices("1g.5gb"))])

    (command,) = (each for each in stories.cycle(sim).commands if isinstance(each, PartitionNode))

    assert gear.profiles_of(command.cards[0])["1g.5gb"] >= 2


def test_no_case_is_left_out():
    assert {case["kind"] for case in CASES} == tested | READ_AT_THE_EDGE
    assert {case["id"] for case in CASES if case["origin"] == "fault"} == MENDED.keys()
