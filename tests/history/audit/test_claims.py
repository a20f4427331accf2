"""The audit finds by its own books what a faulty scheduler would do with DRA's devices."""

import pytest

from headrace.core.ledger.dra.allocator import Allocator
from headrace.core.ledger.dra.claims import Claims
from headrace.history.audit.observed_events import IN_FLIGHT_MS
from headrace_schemas import ClaimAllocation
from tests.core.dra.objects import (
    add,
    allocation,
    changed,
    claim,
    cluster,
    dra_node,
    partitionable,
    request,
    shareable_gpu,
    templated,
    user,
)
from tests.core.fold.stories import succeed, tick
from tests.history.audit.planting import bind, charged, notices, plant, the_violation, violations

POOL = "gpu.example.com/n"


def given(name, device, **fields):
    (result,) = allocation("n", device).devices
    held = ClaimAllocation(claim=f"{name}-devices", devices=(changed(result, **fields),))
    return bind(name, claims=(held,))


@pytest.mark.parametrize("is_rechecked", [True, False])
@pytest.mark.parametrize(
    ("devices", "first", "second", "fields", "words"),
    [
        (1, "gpu-0", "gpu-0", {}, "2 of the device gpu-0"),
        (1, "gpu-0", "gpu-9", {}, "gpu-9, which no slice has"),
        (partitionable(0), "gpu-0", "gpu-0-mig-1g-3", {}, "2 of the counter card-0/position-3"),
        ([shareable_gpu(0)], "gpu-0", "gpu-0", {"consumed": {"memory": 50}}, "100 of memory"),
    ],
)
def test_a_device_that_is_not_free(
    monkeypatch, is_rechecked, devices, first, second, fields, words
):
    if not is_rechecked:
        monkeypatch.setattr(Allocator, "fault", lambda *_: None)
    sim = cluster(dra_node("n", devices), templated("a"), templated("b"))
    plant(sim, given("a", first, **fields))
    offset = plant(sim, given("b", second, **fields))

    found = the_violation(sim)

    assert (found.offset, found.kind, found.subject) == (offset, "Overcommit", POOL)
    assert words in found.message


def test_a_bind_that_ignores_a_claim(monkeypatch):
    monkeypatch.setattr(Allocator, "fault", lambda *_: None)
    sim = cluster(dra_node("n"), templated("a"))

    assert [(plant(sim, bind("a")), "UnallocatedClaim", "ns/a")] == violations(sim)


def test_a_partition_that_is_charged_as_a_whole_gpu():
    sim = cluster(dra_node("n", partitionable(0)), templated("a", request(of="mig")))
    plant(sim, changed(given("a", "gpu-0-mig-2g-0"), charge=0), charges=charged("default", 1000))

    assert the_violation(sim).figures == {"recorded": 1000, "due": 500}


def test_a_shared_claim_that_nobody_pays_for(monkeypatch):
    monkeypatch.setattr(Claims, "changes_of_payer", lambda *_: ())
    sim = cluster(dra_node("n"), claim("c"), pods := [user(name, "c") for name in "abc"])
    sim.schedule()
    sim.delete(pods[:1])

    assert "charged to 0 of the 2 pods" in the_violation(sim).message


def test_another_schedulers_double_allocation_is_only_a_notice():
    sim = cluster(dra_node("n"), templated("a"))
    sim.schedule()
    add(sim, claim("theirs", allocation=allocation("n", "gpu-0")))

    assert notices(sim) == [(sim.state.chain.offset, "Overcommit", POOL)]


def test_a_bind_that_lands_long_after_the_log_showed_its_device_taken():
    sim = cluster(dra_node("n"), templated("a"))
    (command,) = sim.reserve()
    add(sim, claim("theirs", allocation=allocation("n", "gpu-0")))
    tick(sim, IN_FLIGHT_MS + 1)
    succeed(sim, command)

    assert violations(sim) == [(sim.state.chain.offset, "Overcommit", POOL)]
