import math
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.kube.objects.quantities import MAX_MILLI, amounts, parse_milli
from headrace_schemas.base import MAX_AMOUNT

SCALES = {
    "": 1,
    **{name: Fraction(1, 1000**power) for power, name in enumerate("mun", start=1)},
    **{name: 1000**power for power, name in enumerate("kMGTPE", start=1)},
    **{f"{name}i": 1024**power for power, name in enumerate("KMGTPE", start=1)},
    **{f"e{power}": Fraction(10) ** power for power in (-12, -3, 0, 5)},
    "E+2": 100,
}


@pytest.mark.parametrize(
    ("value", "milli"),
    [
        (".5", 500),
        ("5.", 5000),
        ("+1.5Ki", 1_536_000),
        ("1n", 1),
        ("1001u", 2),
        ("1E", 10**21),
        ("1E1", 10_000),
        ("-0", 0),
        (3, 3000),
        (0.1, 100),
        (1e-07, 1),
        ("8Ei", MAX_MILLI),
        ("1e99999999999999", MAX_MILLI),
        ("1e-99999999999999", 1),
        ("0e99999999999999", 0),
    ],
)
def test_spellings(value, milli):
    assert parse_milli(value) == milli


@pytest.mark.parametrize(
    "value",
    ["", ".", "Gi", "1K", "1GB", "1 Gi", "1e", "1e3Ki", "1_0", "\uff11", True, [1], math.inf],
)
def test_other_text_is_no_quantity(value):
    with pytest.raises(ValueError, match="quantity"):
        parse_milli(value)


@pytest.mark.parametrize(("value", "cause"), [("-1n", "negative"), ("1" * 300, "256 characters")])
def test_negative_and_endless_quantities_are_refused(value, cause):
    with pytest.raises(ValueError, match=cause):
        parse_milli(value)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.integers(0, 10**20), st.text("0123456789", max_size=12), st.sampled_from(sorted(SCALES)))
def test_agrees_with_exact_fractions(whole, fraction, suffix):
    exact = Fraction(f"{whole}.{fraction}0") * SCALES[suffix] * 1000

    assert parse_milli(f"{whole}.{fraction}{suffix}") == min(math.ceil(exact), MAX_MILLI)


def test_amounts_round_up_and_are_capped():
    converted = amounts({"memory": 1001, "cpu": MAX_MILLI, "a/b": 2 * MAX_MILLI, "a/none": 0})

    assert converted == {"a/b": MAX_AMOUNT, "cpu": MAX_AMOUNT, "memory": 2}
