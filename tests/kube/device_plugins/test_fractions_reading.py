import pytest

from headrace.kube.device_plugins.adapter import AgentSettings
from headrace.kube.objects.kinds import sources_for
from headrace_schemas import GpuRequest, Portion
from tests.kube.device_plugins.readings import GPU, MEMORY, gpu_pod, refused, slim_pod

FRACTION, MIB, DEVICES = "gpu-fraction", "gpu-memory", "gpu-fraction-num-devices"
CARDS, GROUPS, GROUP = "headrace.io/gpu-cards", "headrace.io/gpu-groups", "runai-gpu-group"
OURS = {"namespace": "headrace-reservations", "labels": {"headrace.io/reserved-card": "3"}}
KAIS = {"namespace": "kai-resource-reservation", "labels": {GROUP: "g"}}
PLACED = {"nodeName": "n1", "scheduler": "default-scheduler"}


@pytest.mark.parametrize(
    ("annotations", "expected"),
    [
        ({FRACTION: "0.07"}, GpuRequest(count=1, milli=70)),
        ({FRACTION: ".3333", DEVICES: "2"}, GpuRequest(count=2, milli=334)),
        ({FRACTION: "0.99999"}, GpuRequest(count=1, milli=999)),
        ({FRACTION: "1e-9"}, GpuRequest(count=1, milli=1)),
        (
            {MIB: "2000", "gpu-fraction-container-name": "app0"},
            GpuRequest(count=1, memory_mib=2000),
        ),
        ({FRACTION: ""}, None),
    ],
)
def test_requests(annotations, expected):
    assert slim_pod(annotations=annotations).needs.gpus == expected


@pytest.mark.parametrize(
    ("annotations", "named", "held"),
    [
        *(({FRACTION: x}, FRACTION, {}) for x in ("1", "0", "-0.5", "1/2", "0,5", "NaN", 0.5)),
        ({MIB: "16Gi", DEVICES: "2"}, f'{MIB}, which counts MiB, is "16Gi"', {"count": 2}),
        ({FRACTION: "0.5", MIB: "1"}, "exactly one", {}),
        ({DEVICES: "2"}, DEVICES, {"count": 2}),
        ({FRACTION: "0.5", DEVICES: "0"}, DEVICES, {}),
        ({FRACTION: "0.5", "gpu-fraction-container-name": "b"}, 'name is "b"', {"milli": 500}),
    ],
)
def test_refused_request_names_its_annotation_and_still_holds_room(annotations, named, held):
    needs = refused(annotations=annotations, nodeName="n1")

    assert named in needs.obstacle.detail
    assert needs.gpus == GpuRequest(**{"count": 1} | held)


@pytest.mark.parametrize(
    ("annotations", "labels", "expected"),
    [
        ({CARDS: "2,0"}, {}, (Portion(card=2), Portion(card=0))),
        ({CARDS: "2,0", GROUPS: ",g"}, {}, (Portion(card=2), Portion(card=0, card_id="g"))),
        ({}, {f"{GROUP}/b": "b", f"{GROUP}/a": "a"}, (Portion(card_id="a"), Portion(card_id="b"))),
        ({}, {GROUP: "b", f"{GROUP}/a": "a"}, (Portion(card_id="a"), Portion(card_id="b"))),
        ({}, {GROUP: "a"}, None),
        ({CARDS: "2,0", GROUPS: "g"}, {}, None),
        ({CARDS: "2,2"}, {}, None),
    ],
)
def test_portions(annotations, labels, expected):
    annotations = annotations | {FRACTION: "0.5", DEVICES: "2"}

    assert slim_pod(annotations=annotations, labels=labels, nodeName="n1").portions == expected
    assert slim_pod(annotations=annotations, labels=labels).portions is None


@pytest.mark.parametrize(("whose", "card"), [(OURS, Portion(card=3)), (KAIS, Portion(card_id="g"))])
@pytest.mark.parametrize("init", [[], [{GPU: 1}]])
def test_reservation_pods_are_placeholders(whose, card, init):
    pod = slim_pod({GPU: 1}, init=init, **whose, **PLACED)

    assert (pod.needs.gpus, pod.portions) == (GpuRequest(count=1, placeholder=True), (card,))


@pytest.mark.parametrize("whose", [OURS, KAIS])
@pytest.mark.parametrize(
    ("limits", "fields"),
    [
        ({GPU: 1}, {"namespace": "team"}),
        ({GPU: 1}, {"scheduler": "headrace"}),
        ({GPU: 1}, {"nodeName": ""}),
        ({GPU: 2}, {}),
        ({GPU: 1, MEMORY: 500}, {}),
    ],
)
def test_a_label_alone_makes_no_placeholder(whose, limits, fields):
    pod = slim_pod(limits, **whose | PLACED | fields)

    assert (pod.needs.gpus.placeholder, pod.portions) == (None, None)


def test_our_namespace_is_the_configured_one():
    read = sources_for(AgentSettings(reservation_namespace="kept"))["Pod"].read

    usual, kept = (
        gpu_pod({GPU: 1}, **OURS | PLACED | more) for more in ({}, {"namespace": "kept"})
    )

    assert [read(each).object.needs.gpus.placeholder for each in (usual, kept)] == [None, True]
