"""The other tests rely on the emulated plugin to notice a card that is given out twice."""

from testbed.agents.nvidia import NvidiaNode, fraction_pod
from testbed.manifests import pod


def test_it_notices_unreserved_overfull_and_taken_cards(api):
    agent = NvidiaNode(api, "n1", cards=1)
    (card,) = agent.uuids
    given = {"headrace.io/gpu-uuids": card, "headrace.io/gpu-portion": "0.6"}

    for manifest in (fraction_pod("a", given), fraction_pod("b", given), pod("whole")):
        api.create(manifest | {"spec": manifest["spec"] | {"nodeName": "n1"}})
        agent.step()

    assert agent.violations[0] == f"a shares {card}, which nothing reserves"
    assert f"with b, {card} is shared 6/5 times over" in agent.violations
    assert f"with whole, {card} is both shared and used whole" in agent.violations
