"""Which devices a pod's claims get, and what a pod is told that gets none."""

import pytest

from headrace.core.ledger.dra import search
from headrace_schemas import (
    DeviceConstraint,
    DeviceTaintRule,
    Needs,
    NodeRules,
    NodeTerm,
    PodClaim,
    Requirement,
    Taint,
    Toleration,
    WatchLost,
    WatchResumed,
)
from tests.core.dra.objects import (
    CLASSES,
    DRIVER,
    add,
    allocation,
    changed,
    claim,
    cluster,
    device,
    devices,
    dra_node,
    gpu,
    partitionable,
    request,
    resource_slice,
    selector_results,
    shareable_gpu,
    stored,
    templated,
    user,
)
from tests.core.fold.stories import node, places, pod, told, tracked

IN_RACK_A = Requirement(key="rack", operator="In", values=("a",))


def scheduled(*objects):
    sim = cluster(*objects)
    sim.schedule()
    return sim


def test_pods_of_one_template_share_a_shape_and_get_a_device_each():
    sim = cluster(dra_node("n1", 2), node("n2"), *(templated(name) for name in "abc"))
    assert len({tracked(sim, name).shape for name in "abc"}) == 1

    first, _ = sim.schedule()

    assert [devices(sim, name) for name in "abc"] == [("n1", "gpu-0"), ("n1", "gpu-1"), None]
    (given,) = first.claims
    assert (given.claim, given.uid) == ("a-devices", "claim-a-devices")
    assert given.node_selector == allocation("n1").node_selector
    assert told(sim, "c").message.startswith(
        '0/2 nodes fit: 1 with too few free devices for request "gpu" of class gpu '
        '(1 needed, at most 0 free); 1 with no device for request "gpu" of class gpu'
    )


@pytest.mark.parametrize(
    ("objects", "message"),
    [
        ([user("p", "c")], 'ResourceClaim "c" does not exist'),
        ([user("p", "c"), claim("c", terminating=True)], '"c" is being deleted'),
        ([user("p", "c"), claim("c", problem="it has a novelty")], "supported: it has a novelty"),
        ([user("p", "c"), claim("c", request(of="tpu"))], 'DeviceClass "tpu", which does not'),
        ([user("p", "c"), claim("c", *map(request, map(str, range(65))))], "the limit is 64"),
        ([templated("p")[0], claim("p-devices")], "was not created for this pod"),
        ([pod("p", 0, resource_claims=(PodClaim(entry="e"),))], "from its template yet"),
    ],
)
def test_a_pod_waits_for_its_claim_and_asks_nothing_of_its_queue(objects, message):
    sim = scheduled(dra_node("n1"), objects)

    assert told(sim, "p").reason == "ClaimNotReady"
    assert message in told(sim, "p").message
    assert not sim.state.job_index.demand

    add(sim, templated("p"))
    sim.schedule()
    assert devices(sim, "p") == ("n1", "gpu-0")


def test_a_selectors_error_stops_only_its_own_pods_and_only_for_nodes_they_may_use():
    in_rack = Needs(node_rules=NodeRules(selector=(IN_RACK_A,)))
    by_numa = request("gpu", "numa=0")
    sim = scheduled(
        dra_node("n1", [gpu(i, attributes={"numa": 0}) for i in range(3)], labels={"rack": "a"}),
        dra_node("n2", 1),
        templated("anywhere", by_numa),
        templated("in-rack", by_numa, needs=in_rack),
        templated("other"),
    )

    assert places(sim).keys() == {"in-rack", "other"}
    assert f"{DRIVER}/n2/gpu-0: no such key: numa" in told(sim, "anywhere").message


def test_a_result_for_another_version_of_a_device_is_never_used():
    sim = cluster(dra_node("n1", [gpu(0, "H100")]), templated("p", request("gpu", "model=H100")))
    swapped = resource_slice("n1", [gpu(0, "A100"), gpu(1, "H100")])

    sim.create([swapped])
    sim.schedule()
    assert "whose devices have not met its selectors yet" in told(sim, "p").message

    sim.create(selector_results([swapped, *CLASSES, stored(sim, "p-devices")]))
    sim.schedule()
    assert devices(sim, "p") == ("n1", "gpu-1")


def test_all_takes_every_match_of_a_node_where_none_is_taken():
    taken = claim("taken", allocation=allocation("n1", "gpu-0"))
    sim = scheduled(dra_node("n1", 3), dra_node("n2", 2), taken, templated("p", request(all=True)))

    assert devices(sim, "p") == ("n2", "gpu-0", "gpu-1")


@pytest.mark.parametrize(
    ("slices", "message"),
    [
        ([resource_slice("n1", [gpu(0)], slice_count=2)], "lacks some of its ResourceSlices"),
        ([resource_slice("n1", [gpu(0)], name, slice_count=2) for name in "ab"], "a device twice"),
        ([resource_slice("n1", [gpu(0)], problem="too large")], "could not be read (too large)"),
        ([resource_slice("n1", [gpu(0, problem="it has a list")])], "understood (it has a list)"),
    ],
)
def test_nothing_is_allocated_from_what_is_not_known_in_full(slices, message):
    sim = scheduled(node("n1", 0), slices, templated("p"))

    assert message in told(sim, "p").message


def test_only_the_newest_generation_of_a_pool_counts():
    old, new = (resource_slice("n1", [gpu(n)], f"s{n}", generation=n) for n in (1, 2))
    sim = scheduled(node("n1", 0), new, old, templated("a"), templated("b"))

    assert [devices(sim, name) for name in "ab"] == [("n1", "gpu-2"), None]


def test_the_first_alternative_is_taken_wherever_it_is_free():
    either = [request("gpu/large", "model=H100"), request("gpu/small", "model=L4", count=2)]
    small = dra_node("n1", [gpu(0, "L4"), gpu(1, "L4")])
    sim = cluster(small, dra_node("n2", [gpu(0), *(gpu(i, "T4") for i in (1, 2, 3))]))
    add(sim, templated("a", either), templated("b", either))

    _, second = sim.schedule()

    assert [devices(sim, name) for name in "ab"] == [("n2", "gpu-0"), ("n1", "gpu-0", "gpu-1")]
    assert {each.request for each in second.claims[0].devices} == {"gpu/small"}


def test_a_loose_request_leaves_to_a_strict_one_what_only_that_can_use():
    cards = [gpu(index, "H100" if index < 8 else "L4") for index in range(16)]
    loose, strict = (
        claim("loose", request(count=8)),
        claim("strict", request("a", "model=H100", count=8)),
    )
    sim = scheduled(dra_node("n1", cards), loose, strict, user("p", "loose", "strict"))

    assert devices(sim, "p") == ("n1", *(f"gpu-{i % 16}" for i in range(8, 24)))


def test_match_attribute_pairs_devices_by_value_and_skips_those_without():
    cards = [gpu(0), *(gpu(i, attributes={"root": i}) for i in (1, 2))]
    nics = [device("nic-0"), device("nic-1", attributes={"root": 2})]
    same_root = [DeviceConstraint(attribute=f"{DRIVER}/root")]
    pair = request(), request("nic", of="nic")
    sim = scheduled(
        dra_node("n1", cards + nics), *(templated(n, *pair, constraints=same_root) for n in "ab")
    )

    assert [devices(sim, name) for name in "ab"] == [("n1", "gpu-2", "nic-1"), None]


def test_distinct_attribute_keeps_two_shares_off_one_device():
    cards = [
        changed(shareable_gpu(i), attributes={"type": "s:gpu", "id": f"i:{i}"}) for i in (0, 1)
    ]
    two = [request(name, capacity={"memory": 10}) for name in "ab"]
    apart = [DeviceConstraint(attribute=f"{DRIVER}/id", distinct=True)]
    sim = scheduled(
        dra_node("n1", cards), templated("p", *two), templated("q", *two, constraints=apart)
    )

    assert devices(sim, "p") == ("n1", "gpu-0", "gpu-0")
    assert devices(sim, "q") == ("n1", "gpu-0", "gpu-1")


def test_a_search_that_is_too_long_gives_up_once_for_alike_nodes_and_holds_up_nobody(monkeypatch):
    searched, solve = [], search.Search.solve
    monkeypatch.setattr(search.Search, "solve", lambda *a: searched.append(a[0]) or solve(*a))
    cards = [gpu(index, attributes={"socket": index % 15}) for index in range(60)]
    apart = [DeviceConstraint(attribute=f"{DRIVER}/socket", distinct=True)]
    sim = scheduled(
        *(dra_node(f"n{n}", cards) for n in range(1, 7)),
        templated("hard", request(count=16), constraints=apart),
        templated("z"),
    )

    assert f"within {search.MAX_STEPS} steps" in told(sim, "hard").message
    assert places(sim) == {"z": "n1"}
    # Once for an empty node, and once for the node that has a pod.
    assert sum(each.gave_up for each in searched) == 2


def test_a_claim_holds_at_most_32_devices():
    halves = request("a", count=17), request("b", count=16)
    sim = scheduled(dra_node("n1", 33), templated("p", request(count=33)), templated("q", *halves))

    assert "takes over 32 devices" in told(sim, "p").message
    assert places(sim) == {}


def test_admin_access_ignores_other_claims_and_holds_nothing():
    admin = request(all=True, admin_access=True)
    sim = scheduled(dra_node("n1", 2), templated("a"), templated("b", admin), templated("c"))

    assert devices(sim, "b") == ("n1", "gpu-0", "gpu-1")
    assert devices(sim, "c") == ("n1", "gpu-1")
    assert tracked(sim, "b").charge.gpu == 0


def test_a_partition_rules_out_those_that_overlap_it_and_costs_its_part():
    one, two = (request("mig", f"profile={size}g", of="mig") for size in (1, 2))
    sim = scheduled(
        dra_node("n1", partitionable(0)),
        *(templated("a", one), templated("b", two), templated("c", two), templated("d")),
    )

    assert [devices(sim, name) for name in "abcd"] == [
        ("n1", "gpu-0-mig-1g-0"),
        ("n1", "gpu-0-mig-2g-2"),
        None,
        None,
    ]
    assert [tracked(sim, name).charge.gpus_by_model for name in "ab"] == [
        {"H100": 250},
        {"H100": 500},
    ]
    assert sim.state.allocations.shareable.gpu == 1000


@pytest.mark.parametrize(
    ("policy", "asked", "consumed"),
    [
        ({}, {"memory": 21}, 21),
        ({}, None, 80),
        ({"default": 10}, None, 10),
        ({"valid_values": (20, 40)}, {"memory": 21}, 40),
        ({"valid_values": (20, 40)}, {"memory": 41}, None),
        ({"min": 10, "step": 15}, {"memory": 1}, 10),
        ({"min": 10, "step": 15}, {"memory": 26}, 40),
        ({"min": 10, "step": 15, "max": 30}, {"memory": 26}, None),
        ({}, {"bandwidth": 1}, None),
    ],
)
def test_a_share_is_rounded_by_its_policy_and_costs_its_part(policy, asked, consumed):
    pods = [templated(f"p{n}", request(capacity=asked)) for n in range(9)]
    sim = cluster(dra_node("n1", [shareable_gpu(0, **policy)]), *pods)

    binds = sim.schedule()

    assert len(binds) == (80 // consumed if consumed else 0)
    for bind in binds:
        assert bind.claims[0].devices[0].consumed == {"memory": consumed}
        assert sim.state.pods[bind.pod].charge.gpu == consumed * 1000 // 80


def test_shares_of_a_partition_draw_on_its_counters_once():
    whole, *parts = partitionable(0)
    shared = changed(shareable_gpu(0), consumes=whole.consumes)
    pods = [templated(name, request(capacity={"memory": 40})) for name in "ab"]
    sim = scheduled(dra_node("n1", [shared, *parts]), *pods, templated("c", request(of="mig")))

    assert places(sim).keys() == {"a", "b"}


@pytest.mark.parametrize("by_rule", [False, True])
def test_a_tainted_device_needs_a_toleration(by_rule):
    taint = Taint(key="ecc", effect="NoSchedule")
    rules = [DeviceTaintRule(name="r", uid="r", pool="n1", device="gpu-0", taint=taint)] * by_rule
    sim = scheduled(
        dra_node("n1", [gpu(0, taints=None if by_rule else (taint,))]),
        rules,
        templated("a"),
        templated("b", request(tolerations=(Toleration(key="ecc"),))),
    )

    assert places(sim) == {"b": "n1"}
    assert "with the untolerated device taint ecc:NoSchedule" in told(sim, "a").message


@pytest.mark.parametrize("name", ["0", "GPU-0", "gpu-0", "gpu-0-mig-1g-3"])
def test_a_cordoned_gpu_gives_none_of_its_devices_and_no_share(name):
    cards = dra_node("n1", partitionable(1) + partitionable(0), cordoned_gpus=(name,))
    sim = scheduled(cards, templated("a"), templated("b"), templated("c", request(of="mig")))

    assert [devices(sim, name) for name in "abc"] == [("n1", "gpu-1"), None, None]
    assert sim.state.allocations.shareable.gpu == 1000


def test_a_device_with_binding_conditions_is_taken_last():
    slow = {"binding_conditions": ("attached",), "binding_failure_conditions": ("failed",)}
    sim = cluster(dra_node("n1", [gpu(0, **slow)]), dra_node("n2", [gpu(0, **slow), gpu(1)]))
    add(sim, templated("a"), templated("b"))

    first, second = sim.schedule()

    assert (first.node, first.claims[0].devices[0].device) == ("n2", "gpu-1")
    assert second.claims[0].devices[0].binding_conditions == ("attached",)


def test_a_device_that_many_nodes_reach_is_given_once():
    rack = (NodeTerm(labels=(IN_RACK_A,)),)
    nodes = [node("n1", 0), *(node(name, 0, labels={"rack": "a"}) for name in ("n2", "n3"))]
    fabric = resource_slice(None, [gpu(0)], "fabric", node_selector=rack)
    sim = cluster(nodes, fabric, templated("a"), templated("b"))

    (bind,) = sim.schedule()

    assert (bind.node, bind.claims[0].node_selector) == ("n2", rack)
    assert sim.state.allocations.shareable.gpu == 1000


def test_a_plain_request_is_served_by_devices_where_no_plugin_offers_it():
    serving = changed(CLASSES[0], extended_resource="nvidia.com/gpu")
    sim = cluster(node("n1", 1), dra_node("n2", 3), pod("a", 2), pod("b", 1), pod("c", 1), pod("d"))
    add(sim, serving)

    binds = {bind.pod: bind for bind in sim.schedule()}

    assert [devices(sim, name) for name in "abcd"] == [
        ("n2", "gpu-0", "gpu-1"),
        ("n2", "gpu-2"),
        ("n1",),
        None,
    ]
    (made,) = binds["ns/a"].claims
    assert (made.uid, made.classes) == (None, {"nvidia.com/gpu": "gpu"})
    assert tracked(sim, "a").charge.gpus_by_model == {"H100": 2000}
    assert "2 with insufficient GPUs (1 needed, at most 0 free)" in told(sim, "d").message


def test_any_class_serves_the_resource_of_its_own_name():
    needs = Needs(requests={"deviceclass.resource.kubernetes.io/nic": 1})
    pods = [pod(name, needs=needs) for name in "ab"]
    sim = scheduled(node("n1"), dra_node("n2", [device("nic-0")]), pods)

    assert [devices(sim, name) for name in "ab"] == [("n2", "nic-0"), None]


def test_a_pod_may_have_cards_from_a_plugin_and_a_channel_by_claim():
    channel = resource_slice("n1", [device("channel-0", "channel")])
    pods = [templated(name, request("imex", of="channel"), gpus=2) for name in "ab"]
    sim = scheduled(node("n1", 8), channel, *pods)

    assert (tracked(sim, "a").cards, devices(sim, "a")) == ((0, 1), ("n1", "channel-0"))
    assert tracked(sim, "a").charge.gpu == 2000
    assert devices(sim, "b") is None


def test_only_pods_with_claims_wait_while_claims_cannot_be_followed():
    sim = cluster(dra_node("n1"), node("n2"), templated("a"), pod("b"))

    sim.publish([WatchLost(kind="ResourceClaim", cause="forbidden", isolated=True)])
    sim.schedule()
    assert places(sim) == {"b": "n2"}

    sim.publish([WatchResumed(kind="ResourceClaim")])
    sim.schedule()
    assert places(sim) == {"a": "n1", "b": "n2"}


def test_value_places_claims_of_whole_gpus_as_it_places_plain_requests():
    sizes = {
        f"n{n}": (gpus, cpu) for n, (gpus, cpu) in enumerate([(8, 96), (4, 8), (4, 48), (2, 6)])
    }
    asked = [(1, 2), (1, 12), (2, 4), (1, 1), (4, 40), (1, 12), (2, 2), (1, 6)]

    def nodes_under(placement, by_claim):
        sim = cluster(placement=placement)
        for name, (gpus, cpu) in sizes.items():
            add(sim, (dra_node if by_claim else node)(name, gpus, cpu=cpu * 1000))
        for n, (gpus, cpu) in enumerate(asked):
            name, cpu = f"p{n}", cpu * 1000
            add(
                sim,
                templated(name, request(count=gpus), cpu=cpu)
                if by_claim
                else pod(name, gpus, cpu=cpu),
            )
            sim.schedule()
        return places(sim)

    assert nodes_under("value", True) == nodes_under("value", False) != nodes_under("binpack", True)
