"""Nodes and pods of every dialect, and pieces to garble them with."""

from headrace.kube.device_plugins import fractions, hami
from testbed.agents.hami_mig import CARD, INSTANCES
from tests.kube.device_plugins.readings import (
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
    INSTANCES: '[{"containerIndex":0,"deviceIndex":0,"gpuUUID":"a","profile":"1g.5gb",'
    '"placement":{"start":6,"size":1}}]',
    hami.WEIGHTS_ANNOTATION: "slot=1,core=1,memory=1",
}
RULES = {key: value for key, value in USUAL.items() if not key.startswith("gpu-")}
PLANS = {NOS + "spec-partitioning-plan": "1", "headrace.io/mps-reserved-mib": "1"}
NODES = [
    hami_node({}, {}, annotations={hami.CORDON_ANNOTATION: "GPU-0"}),
    hami_node(CARD),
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


def survives_the_log(slim):
    return type(slim).model_validate_json(slim.encode()) == slim
