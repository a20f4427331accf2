"""Hundreds of seeded storms break no promise. `python -m testbed.faults` runs more."""

from collections import Counter
from dataclasses import fields

from testbed.faults.network import Weather
from testbed.faults.roles import ROLES
from testbed.faults.storm import run_seed

SEEDS = 200
EXPECTED = {
    *(each.name.replace("_", " ") for each in fields(Weather)),
    *(f"{harm} {role}" for harm in ("killed", "frozen", "second") for role in ROLES),
    *("log outage", "API outage", "repeated commands", "denied binding", "denied eviction"),
    *("binds", "evictions", "fenced decisions", "expired watches"),
}


def test_no_storm_breaks_a_promise_and_they_have_every_kind_of_fault():
    counts = sum((run_seed(seed).counts for seed in range(SEEDS)), Counter())

    assert {kind for kind in EXPECTED if counts[kind] < 5} == set()
