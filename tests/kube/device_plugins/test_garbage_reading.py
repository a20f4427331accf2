"""Whatever stands in a dialect's annotations, labels and resources, reading never raises."""

import copy

from hypothesis import given, seed, settings
from hypothesis import strategies as st

from headrace.kube.device_plugins import hami
from headrace.kube.objects.nodes import read_node
from headrace.kube.objects.pods import read_pod
from headrace.kube.objects.validation import MAX_OBJECT_BYTES
from tests.kube.device_plugins.garbage import NODES, PIECES, PODS, survives_the_log
from tests.kube.device_plugins.readings import (
    ALLOCATED,
    GPU,
    gpu_pod,
)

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
