"""A hundred seeded storms break no promise. `python -m testbed.faults` runs more."""

from collections import Counter
from dataclasses import fields
from functools import cache

import pytest

from testbed.faults.network import Weather
from testbed.faults.roles import ROLES
from testbed.faults.storm import QUICK_SEEDS, run_seed

SEEDS = range(QUICK_SEEDS)
# In how many seeds, at least, each must happen.
EXPECTED = {
    35: {"binds", "evictions"},
    5: {
        *(each.name.replace("_", " ") for each in fields(Weather)),
        *(f"{harm} {role}" for harm in ("killed", "frozen", "second") for role in ROLES),
        *("log outage", "API outage", "repeated commands", "denied binding", "fenced decisions"),
        *("clock jump forward", "clock jump back", "clock apart", "restore", "unlistable CRD"),
        *("pod of another scheduler", "pod with a nodeName", "taint", "node made anew"),
        *("stray in the log topic", "stray in the commands topic", "batch with no epoch"),
        *("damaged batch", "deleted queue", "renamed queue"),
        *("waiting bind", "waiting eviction", "overtaken decision"),
        *("evictions: preempt", "evictions: reclaim"),
    },
    1: {
        *("denied eviction", "damaged command", "damaged decision", "damaged claim"),
        *("stranded allocator", "stranded binder"),
        *("evictions: move", "evictions: reclaim from a deleted queue"),
    },
}

report_of = cache(run_seed)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_storm_breaks_no_promise(seed):
    assert report_of(seed).counts["records"]


def test_the_storms_have_every_kind_of_fault():
    seeds_with = Counter(name for seed in SEEDS for name in report_of(seed).counts)

    rare = {
        name: seeds_with[name]
        for least, names in EXPECTED.items()
        for name in names
        if seeds_with[name] < least
    }
    assert not rare
