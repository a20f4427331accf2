"""A hundred seeded storms break no promise. `python -m testbed.faults` runs more."""

from collections import Counter
from dataclasses import fields
from functools import cache

import pytest

from testbed.faults.network import Weather
from testbed.faults.roles import ROLES
from testbed.faults.storm import QUICK_SEEDS, run_seed

SEEDS = range(QUICK_SEEDS)
EXPECTED = {
    *(each.name.replace("_", " ") for each in fields(Weather)),
    *(f"{harm} {role}" for harm in ("killed", "frozen", "second") for role in ROLES),
    *("log outage", "API outage", "repeated commands", "denied binding", "denied eviction"),
    *("binds", "evictions", "fenced decisions", "expired watches"),
}

report_of = cache(run_seed)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_storm_breaks_no_promise(seed):
    assert report_of(seed).counts["records"]


def test_the_storms_have_every_kind_of_fault():
    counts = sum((report_of(seed).counts for seed in SEEDS), Counter())

    assert counts.keys() >= EXPECTED
