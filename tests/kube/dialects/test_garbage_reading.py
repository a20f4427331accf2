"""Whatever stands in a dialect's annotations, labels and resources, reading never raises."""

import copy

from hypothesis import given, seed, settings
from hypothesis import strategies as st

from headrace.kube.dialects.fractions import names as fractions
from headrace.kube.dialects.hami import names as hami
from headrace.kube.objects.nodes import read_node
from headrace.kube.objects.pods import read_pod
from headrace.kube.objects.validation import MAX_OBJECT_BYTES
from tests.kube.dialects.readings import (
    ALLOCATED,
    CORES,
    GPU,
    MEMORY,
    MIG,
    NOS,
    PERCENT,
    REGISTER,
    VCUDA_CORES,
    VCUDA_MEMORY,
    gfd,
    gpu_node,
    gpu_pod,
    hami_node,
    nos_node,
)

USUAL = {
    key: "1"
    for names in (hami, fractions)
    for name, key in vars(names).items()
    if name.endswith("_ANNOTATION")
} | {
    ALLOCATED: "a,NVIDIA,5,5:;b[0-1],NVIDIA,5,5:;",
    hami.WEIGHTS_ANNOTATION: "slot=1,core=1,memory=1",
}
RULES = {key: value for key, value in USUAL.items() if not key.startswith("gpu-")}
PLANS = {NOS + "spec-partitioning-plan": "1", "headrace.io/mps-reserved-mib": "1"}
NODES = [
    hami_node({}, {}, annotations={hami.CORDON_ANNOTATION: "GPU-0"}),
    gpu_node({GPU: 1}, None, {REGISTER: "GPU-a,10,7680,100,NVIDIA-P4,0,true,1,mps:"}),
    gpu_node({VCUDA_CORES: 200, VCUDA_MEMORY: 8}),
    gpu_node(
        {GPU: 2, MIG + "1g.5gb": 1}, gfd("A30-MIG-1g.6gb", replicas=2, sharing_strategy="mps")
    ),
    nos_node("mig", "A30", 1, {"0-1g.6gb-used": 1}, annotations=PLANS),
    nos_node("mps", "T4", 1, {"0-1gb-used": 1}, annotations=PLANS),
]
PODS = [
    gpu_pod({GPU: 1, MEMORY: 5, CORES: 5}, init=[{GPU: 1, PERCENT: 5}], annotations=RULES),
    gpu_pod(
        {VCUDA_CORES: 5, VCUDA_MEMORY: 5}, annotations={"tencent.com/predicate-gpu-idx-0": "1"}
    ),
    gpu_pod(annotations=USUAL | {"gpu-memory": "", "gpu-fraction": "0.5"}),
    gpu_pod(annotations={"gpu-memory": "5"}, labels={"runai-gpu-group": "g"}),
    gpu_pod({f"{GPU}-1gb": 1, MIG + "1g.5gb": 1}),
    gpu_pod(
        {GPU: 1},
        namespace="headrace-reservations",
        scheduler="",
        labels={fractions.RESERVED_CARD_LABEL: "1"},
    ),
]
PIECES = [*',:;[]{}"=.-0\n', "", "9" * 5000, "67108865", "1E", "1e99", "\ud800", r"\ud800", "٣"]
JUNK = st.sampled_from(PIECES) | st.text(max_size=3)


def garbled(data, raw, *amounts):
    """Splice junk into one value of `raw`, or replace it, for a few values."""
    maps = [raw["metadata"]["labels"], raw["metadata"]["annotations"] or {}, *amounts]
    places = [(each, key) for each in maps for key in each if key not in ("cpu", "memory", "pods")]
    for values, key in data.draw(st.lists(st.sampled_from(places), min_size=1, max_size=3)):
        text = str(values[key])
        cut = data.draw(st.integers(0, len(text)))
        spliced = text[:cut] + data.draw(JUNK) + text[cut + data.draw(st.integers(0, 3)) :]
        values[key] = data.draw(st.sampled_from([spliced] * 5 + [None, 1.5, [], 10**30]))
    return raw


def survives_the_log(slim):
    return type(slim).model_validate_json(slim.encode()) == slim


@seed(5)
@settings(max_examples=100)
@given(st.data())
def test_garbled_node_has_cards_or_a_problem_but_never_both(data):
    raw = copy.deepcopy(data.draw(st.sampled_from(NODES)))

    node, _ = read_node(garbled(data, raw, raw["status"]["allocatable"], raw["status"]["capacity"]))

    assert survives_the_log(node)
    assert not (node.gpu_problem and node.cards)
    assert "\n" not in (node.gpu_problem or "")
    assert node.allocatable["cpu"] == 96_000


@seed(5)
@settings(max_examples=100)
@given(st.data())
def test_garbled_pod_is_read(data):
    raw = copy.deepcopy(data.draw(st.sampled_from(PODS)))
    raw["spec"]["nodeName"] = "n1"

    pod, _ = read_pod(garbled(data, raw, raw["spec"]["containers"][0]["resources"]["limits"]))

    assert survives_the_log(pod)
    assert pod.needs.obstacle is None or "\n" not in pod.needs.obstacle.detail


def test_oversized_rules_and_portions_go_before_the_cards_that_a_pod_holds():
    ids = ",".join(f"{number:0250}" for number in range(1000))
    entry = "".join(f"{number},NVIDIA,1,1:" for number in range(1000)) + ";"
    annotations = {hami.USE_UUID_ANNOTATION: ids, hami.NO_USE_UUID_ANNOTATION: ids}

    pod, problem = read_pod(
        gpu_pod(*[{GPU: 1000}] * 6, annotations=annotations | {ALLOCATED: entry * 6}, nodeName="n1")
    )

    assert "limit of 256 KiB" in problem
    assert len(pod.encode()) <= MAX_OBJECT_BYTES
    assert pod.needs.gpus.count == 6000
