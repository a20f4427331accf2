import pytest

from headrace.doctor.queue_checks import check_queues
from headrace.kube.objects.kinds import SOURCE_OF
from testbed.manifests import node
from testbed.sharing import queue, queue_policy

POOL = "kai.scheduler/node-pool"
H100 = node("h", 8, labels={"nvidia.com/gpu.product": "NVIDIA-H100"})
DEFAULT = queue("default-queue")


def found(*manifests):
    for each in manifests:
        each["metadata"]["uid"] = "u"
    findings = check_queues([SOURCE_OF[each["kind"]].read(each).object for each in manifests])
    return [f"{each.status} {each.check}: {each.message}" for each in findings]


def test_sound_queues_pass():
    policy = queue_policy("a", models={"*H100*": {"quota": 8}, "NVIDIA-H100": {"quota": 4}})

    assert found(H100, DEFAULT, queue("a"), policy) == [
        "ok queues: all 2 can run jobs, and their quotas fit"
    ]


def test_without_a_default_queue_unlabelled_pods_wait():
    (said,) = found(H100, queue("a"))

    assert 'name no queue stay pending. Queue "default-queue" does not exist' in said


@pytest.mark.parametrize(
    ("manifests", "said"),
    [
        ([queue("a", "gone")], 'queue a: it runs no jobs: the parent "gone"'),
        ([queue("a", limit=0)], "queue a: it gets no GPUs: its limit is 0"),
        ([queue("a", resources={})], "it gets no GPUs: it has no resources.gpu"),
        ([queue("a"), queue_policy("a", paused=True)], "it is paused"),
        ([queue("a"), queue_policy("a", namespaces=[])], "admits no namespace"),
        ([queue("a"), queue_policy("a", resources={"cpu": {"limit": 0}})], "asks for cpu"),
        ([queue("a"), queue_policy("a", models={"*H*": {"limit": 0}})], "for every model"),
        ([queue("a"), queue_policy("a", pause=True)], "fault queue policy a: it cannot be read"),
        ([queue_policy("typo", paused=True)], 'there is no Queue "typo"'),
        ([queue("a"), queue_policy("a", models={"H100": {"limit": 1}})], 'matches "H100"'),
        ([queue("a", quota=5), queue("b", quota=4)], "the cluster add up to 9, and it has 8"),
        ([queue("a", quota=2), queue("b", "a", 3)], 'queue "a" add up to 3, and it has 2'),
        (
            [node("other", 8), queue("a"), queue_policy("a", models={"*H100": {"quota": 9}})],
            'the "*H100" quotas in the cluster add up to 9, and it has 8',
        ),
        (
            [
                node("far", 2, labels={POOL: "p"}),
                queue("a", quota=3) | {"metadata": {"name": "a", "labels": {POOL: "p"}}},
            ],
            'in pool "p" add up to 3, and it has 2',
        ),
    ],
)
def test_each_mistake_is_told_once(manifests, said):
    (finding,) = found(H100, DEFAULT, *manifests)

    assert said in finding
