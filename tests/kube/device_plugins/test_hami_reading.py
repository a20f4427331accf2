import pytest

from headrace.kube.device_plugins.hami import decode_allocation, decode_register, encode_allocation
from headrace.kube.objects.pods import read_pod
from headrace_schemas import Card, CardRules, ContainerGpus, GpuRequest, Portion
from tests.kube.device_plugins.readings import (
    ALLOCATED,
    CORES,
    GPU,
    MEMORY,
    PERCENT,
    REGISTER,
    cases,
    gpu_node,
    gpu_pod,
    gpu_problem,
    hami_node,
    refused,
    slim_node,
    slim_pod,
)

SHARE = {GPU: 1, MEMORY: 500}
WEIGHTS = "hami.io/device-scoring-weights"


def registered(text, slots=20):
    return gpu_node({GPU: slots}, annotations={REGISTER: text})


@pytest.mark.parametrize("case", cases("hami_node_decode"), ids=lambda case: case["id"])
def test_register_cases(case):
    text = case["input"]["text"]
    if case["expected"] == "error":
        assert f"{REGISTER} is garbled in devmem of entry 1" in gpu_problem(registered(text))
    else:
        cards = [card.model_dump(exclude={"mig_profiles"}) for card in decode_register(text)]
        assert [{"mib": card.pop("memory_mib")} | card for card in cards] == case["expected"]


@pytest.mark.parametrize("case", cases("hami_pod_codec"), ids=lambda case: case["id"])
def test_allocation_cases(case):
    containers = case["input"]["containers"]
    portions = [
        Portion(container=position, card_id=card, memory_mib=mib, cores=cores)
        for position, cards in enumerate(filter(None, containers))
        for card, mib, cores in cards
    ]

    assert encode_allocation(portions, [bool(each) for each in containers]) == case["expected"]
    assert [list(map(list, each)) for each in decode_allocation(case["expected"])] == containers


@pytest.mark.parametrize("case", cases("hami_request"), ids=lambda case: case["id"])
def test_request_cases_always_get_the_webhooks_cores(case):
    limits, expected = case["input"]["limits"], case["expected"]

    asked, _ = slim_pod(limits, limits).needs.gpus.containers

    assert (asked.count, asked.memory_mib or 0) == (expected["cards"], expected["mib"])
    assert (asked.memory_percent, asked.cores) == (expected["percent"], 100)


def test_cards_are_sorted_and_replace_the_slots_in_allocatable():
    text = "GPU-a,10,7680,100,NVIDIA-P4,1,true,1,mps:GPU-b,4,100,200,NVIDIA-P4,0,true,0,hami-core:"

    node = slim_node(registered(text))

    assert (node.dialect, GPU in node.allocatable) == ("hami", False)
    assert node.cards[0] == Card(
        id="GPU-b", model="NVIDIA-P4", memory_mib=100, cores=200, slots=4, numa=0, mode="hami-core"
    )
    assert (node.cards[1].id, node.cards[1].numa, node.cards[1].mode) == ("GPU-a", 1, "mps")


def test_what_the_agent_keeps_rewriting_changes_nothing():
    cards = ["GPU-a,10,7680,100,NVIDIA-P4,0,true:", "GPU-b,10,7680,100,NVIDIA-P4,0,true:"]
    later = registered("".join(reversed(cards)))
    later["metadata"]["annotations"] |= {"hami.io/node-handshake": "x", "hami.io/mutex.lock": "y"}
    given = {ALLOCATED: "GPU-a,NVIDIA,500,0:;"}
    done = given | {"hami.io/bind-phase": "success", "hami.io/vgpu-devices-to-allocate": ";"}

    before, after = (slim_pod(SHARE, annotations=each, nodeName="n1") for each in (given, done))

    assert slim_node(registered("".join(cards))).encode() == slim_node(later).encode()
    assert before.encode() == after.encode()


def test_each_card_has_its_own_fault():
    cards = ({}, {"health": False}, {}, {"mode": "mig"}, {"type": "MLU"}, {"devmem": 0})

    node = slim_node(hami_node(*cards, annotations={"hami.io/device-cordon": " GPU-2 ,,GPU-9"}))

    assert [card.fault for card in node.cards] == [
        None,
        "unhealthy",
        "cordoned",
        "in the MIG mode of HAMi before 2.10",
        "not of type NVIDIA",
        "registered without memory",
    ]


def test_cards_are_faulty_while_the_plugin_is_down():
    [card] = slim_node(registered("GPU-a,10,7680,100,NVIDIA-P4,0,true:", slots=0)).cards

    assert card.fault == "not offered by the device plugin"


@pytest.mark.parametrize(
    ("raw", "named"),
    [
        (registered(""), "lists no cards"),
        (registered("GPU-a,10,7680:"), "7 or 9 fields"),
        (registered("[" * 5000), "garbled"),
        (registered(["GPU-a"]), "should be a string"),
        (hami_node({}, {"id": "GPU-0"}), '"GPU-0" more than once'),
        (hami_node({}, {"id": "a;b"}), "id of entry 2"),
        (hami_node({"devmem": 2**26 + 1}), "devmem"),
        (hami_node({"count": -1}), "count"),
        (hami_node({"health": "yes"}), "health"),
        (hami_node(*[{}] * 1025), "at most 1024"),
    ],
)
def test_garbled_register_costs_only_the_cards(raw, named):
    problem = gpu_problem(raw)

    assert REGISTER in problem
    assert named in problem


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({MEMORY: "3k"}, {"memory_mib": 3000, "cores": 0}),
        ({MEMORY: 3000, PERCENT: 50, CORES: 30}, {"memory_mib": 3000, "cores": 30}),
        ({PERCENT: 50}, {"memory_percent": 50, "cores": 0}),
        ({PERCENT: 150}, {}),
        ({MEMORY: 0, PERCENT: 0}, {}),
        ({CORES: 0}, {"cores": 0}),
        ({CORES: 120, "nvidia.com/priority": 1}, {}),
    ],
)
def test_defaults_and_caps(limits, expected):
    needs = slim_pod({GPU: 2, "cpu": 1} | limits).needs

    container = ContainerGpus(count=2, **expected)
    assert needs.gpus == GpuRequest(count=2, dialect="hami", containers=(container,))
    assert needs.requests == {"cpu": 1000}


def test_a_limit_wins_over_a_request():
    manifest = gpu_pod({GPU: 1, MEMORY: 4000})
    manifest["spec"]["containers"][0]["resources"]["requests"] = {MEMORY: 2000, CORES: 30}

    (asked,) = read_pod(manifest).object.needs.gpus.containers

    assert (asked.memory_mib, asked.cores) == (4000, 30)


def test_count_is_the_peak_and_only_ordinary_init_containers_pass():
    gpus = slim_pod({}, SHARE, sidecars=[SHARE], init=[{}, {GPU: 3}]).needs.gpus

    assert gpus.count == 4
    assert [(c.count, c.passing) for c in gpus.containers] == [(1, False), (3, True), (1, False)]


@pytest.mark.parametrize(
    ("limits", "named", "held_mib"),
    [
        ({MEMORY: 3000}, f"{MEMORY} is set, but {GPU} is not", 3000),
        ({GPU: 0, CORES: 30}, f"{CORES} is set, but {GPU} is not", None),
        ({GPU: 1, MEMORY: "16Gi"}, f"{MEMORY} is 17,179,869,184 MiB", None),
    ],
)
def test_refused_request_names_its_field(limits, named, held_mib):
    needs = refused({}, limits)

    assert f"spec.containers[1].resources.limits.{named}" in needs.obstacle.detail
    [held] = needs.gpus.containers
    assert (needs.gpus.count, held.memory_mib, held.memory_percent) == (1, held_mib, 100)


def test_containers_past_the_limit_hold_whole_cards():
    needs = refused(*[SHARE] * 70, nodeName="n1")

    assert "70 containers with GPUs, over the limit of 64" in needs.obstacle.detail
    assert (needs.gpus.count, needs.gpus.containers[63:]) == (70, (ContainerGpus(count=7),))


def test_annotations_become_rules_even_for_a_bare_count():
    annotations = {
        "nvidia.com/use-gputype": "v100, a100,",
        "nvidia.com/nouse-gputype": "t4",
        "nvidia.com/use-gpuuuid": "GPU-b,GPU-a",
        "nvidia.com/nouse-gpuuuid": "GPU-c",
        "nvidia.com/vgpu-mode": "mps",
        "nvidia.com/numa-bind": "True",
        "hami.io/node-scheduler-policy": "spread",
        "hami.io/gpu-scheduler-policy": "numa, mutex,binpack,numa,topology-aware",
        WEIGHTS: "memory=3, slot = 0,core=1",
    }

    gpus = slim_pod({GPU: 1}, annotations=annotations).needs.gpus

    assert gpus.dialect is None
    assert gpus.rules == CardRules(
        models=("A100", "V100"),
        barred_models=("T4",),
        ids=("GPU-a", "GPU-b"),
        barred_ids=("GPU-c",),
        modes=("mps",),
        one_numa_node=True,
        idle_only=True,
        node_order="spread",
        card_order=("numa", "binpack"),
        weights_milli=(0, 1000, 3000),
    )


def test_blank_and_unknown_values_make_no_rules():
    annotations = {"nvidia.com/use-gputype": " ", "hami.io/node-scheduler-policy": "best"}

    assert slim_pod({GPU: 1}, annotations=annotations).needs.gpus == GpuRequest(count=1)


@pytest.mark.parametrize("text", ["memory=3", "slot=0,core=0,memory=0", "slot=1,core=1,memory=.5"])
def test_weights_that_hami_refuses_are_refused(text):
    assert WEIGHTS in refused(SHARE, annotations={WEIGHTS: text}).obstacle.detail


INIT = Portion(card_id="a", memory_mib=500, passing=True)
# Its size is what it requests, whatever the annotation says.
APP = Portion(container=1, card_id="b", memory_mib=500)
INITIALISED = {"conditions": [{"type": "Initialized", "status": "True"}]}


@pytest.mark.parametrize(
    ("text", "status", "expected"),
    [
        ("a,NVIDIA,500,0:;;b,NVIDIA,700,5:;", {}, (INIT, APP)),
        ("a,NVIDIA,500,0:;b[1-2],NVIDIA,700,5:;", {}, (INIT, APP)),
        ("a,NVIDIA,500,0:;;b,NVIDIA,700,5:;", {"phase": "Running"}, (APP,)),
        ("a,NVIDIA,500,0:;;b,NVIDIA,700,5:;", INITIALISED, (APP,)),
        (",,0,0:;b,NVIDIA,700,5:;", {}, (APP,)),
        ("b,NVIDIA,0,5:;", {}, (APP,)),
        ("a,NVIDIA,500,0:b,NVIDIA,700,5:;", {}, None),
        ("b,NVIDIA,lots,5:;", {}, None),
        (";;", {}, None),
    ],
)
def test_portions_are_matched_to_the_containers_that_ask(text, status, expected):
    fields = {"init": [SHARE], "annotations": {ALLOCATED: text}, "status": status}

    assert slim_pod({}, SHARE, nodeName="n1", **fields).portions == expected
    assert slim_pod({}, SHARE, **fields).portions is None
