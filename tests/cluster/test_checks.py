"""What the other tests rely on to find a wrong bind does find one."""

from testbed.cluster.nodes import wait_for
from testbed.cluster.workloads import Workloads


def test_refused_pod_and_overbooked_card_are_noticed(cluster):
    before, workloads = cluster.rejections(), Workloads(cluster)
    cluster.api.create(workloads.pod("owner", gpus=2, nodeName="n1"))
    [owner] = workloads.wait_running("owner")
    intruder = workloads.pod("intruder", gpus=0, nodeName="n1")
    card = {"name": "NVIDIA_VISIBLE_DEVICES", "value": owner.cards[0]}
    intruder["spec"]["containers"][0]["env"].append(card)

    cluster.api.create(intruder, workloads.pod("extra", nodeName="n1"))

    assert wait_for(workloads.overbooked) == [("intruder", owner.cards[0])]
    assert wait_for(lambda: cluster.rejections() - before).total() == 1
    workloads.remove()
