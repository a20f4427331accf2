"""The ledger stands without the projections, and its digest shows where two readers differ."""

import pytest

from headrace.core.engine.decide import decide
from headrace.core.ledger.fold import fold
from headrace.core.ledger.ledger import Ledger
from headrace.core.snapshot import encode, restore
from headrace_schemas import Decision, ReportPending
from tests.core.fold.stories import append, cluster, node, pod
from tests.core.worlds.allocator import sample_log
from tests.core.worlds.features import SAMPLES


@pytest.mark.parametrize("kind", SAMPLES)
def test_a_ledger_without_projections_has_the_allocators_digest(kind):
    ledger, digests, compared = Ledger(), {}, 0

    for offset, message in enumerate(sample_log(kind)):
        folded = fold(ledger, offset, message.value)
        digests[offset] = ledger.digest.hex()
        if isinstance(folded.record, Decision):
            assert folded.record.state_digest == digests[folded.record.basis_offset]
            assert not folded.diverged
            assert not any(isinstance(each, ReportPending) for each in folded.commands)
            compared += 1

    assert compared
    assert all(each.job is None for each in ledger.pods.values())


@pytest.mark.parametrize(
    ("stored", "altered"),
    [
        (b'"queue":[["default",null]', b'"queue":[["other",null]'),
        (b"[0],1000,1000,", b"[0],1000,500,"),
        (b'"cpu":1000', b'"cpu":2000'),
        (b'"cpu":64000', b'"cpu":63000'),
        (b'"evicted":[[false]', b'"evicted":[[true]'),
        (b'"now_ms":17', b'"now_ms":18'),
    ],
)
def test_a_reader_with_a_wrong_snapshot_learns_it_from_the_next_decision(stored, altered):
    sim = cluster(node("n1", gpus=2), pod("a"))
    sim.schedule()
    sim.create([pod("b", cpu=500)])
    lines = list(encode(sim.state))
    assert any(stored in line for line in lines)
    right, wrong = restore(lines), restore(line.replace(stored, altered) for line in lines)
    decision = decide(sim.state)
    append(sim, decision)

    assert not fold(right, sim.state.chain.offset, decision.encode()).diverged
    assert fold(wrong, sim.state.chain.offset, decision.encode()).diverged
