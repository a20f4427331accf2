"""Device selectors. `tests/differential/` compares them with kube-scheduler's."""

import pytest

from headrace.kube.cel.evaluator import CelDevice, TooCostlyError, evaluate

GPU = CelDevice(
    "gpu.nvidia.com",
    {"productName": "NVIDIA H100 80GB", "index": 3, "mig": False, "k8s.io/numa": 1},
    {"driverVersion": "550.54.15-rc.2+build"},
    {"memory": "80Gi", "slices": "7000m"},
)
NAMES = {
    "A": "device.attributes['gpu.nvidia.com']",
    "MEMORY": "device.capacity['gpu.nvidia.com'].memory",
    "VERSION": "device.attributes['gpu.nvidia.com'].driverVersion",
}


def answer(expression):
    for name, meaning in NAMES.items():
        expression = expression.replace(f"${name}", meaning)
    return evaluate(expression, [GPU])[0]


@pytest.mark.parametrize(
    "expression",
    [
        "device.driver == 'gpu.nvidia.com' && !device.allowMultipleAllocations",
        "$A.index == 3 && !$A.mig && device.attributes['k8s.io'].numa == 1",
        "cel.bind(a, $A, a.productName.lowerAscii().matches('^.*h100'))",
        "$A.?absent.orValue(7) == 7 && !has($A.absent)",
        "$A.absent == 1 || true",
        "!has(device.attributes['other.io'].x) && size(device.capacity['oth' + 'er.io']) == 0",
        "!('other.io' in device.attributes && device.attributes['other.io'].x == 1)",
        "$MEMORY == quantity('81920Mi') && $MEMORY.isGreaterThan(quantity('80G'))",
        "$MEMORY.compareTo(quantity('1Ti')) == -1 && $MEMORY.isLessThan(quantity('1e12'))",
        "$MEMORY.sub(quantity('79Gi')).add(1).asInteger() == 1073741825",
        "sign(quantity('-1n')) == -1 && sign(quantity('0')) == 0",
        "quantity('0.1n') == quantity('1n') && !quantity('1.5').isInteger()",
        "quantity('500m').asApproximateFloat() == 0.5 && 1 < 1.5 && 2u >= 2",
        "isQuantity('1Ki') && !isQuantity('1K')",
        "$VERSION == semver('550.54.15-rc.2') && $VERSION.isLessThan(semver('550.54.15'))",
        "$VERSION.isLessThan(semver('550.54.15-rc.10'))",
        "$VERSION.isGreaterThan(semver('550.9.0')) && $VERSION.isLessThan(semver('550.54.15-x'))",
        "[$VERSION.major(), $VERSION.minor(), $VERSION.patch()] == [550, 54, 15]",
        "semver('v01.2', true) == semver('1.2.0') && !isSemver('1.2') && !isSemver('1-a', true)",
        "$A.productName.find('[0-9]+GB') == '80GB' && $A.productName.find('x') == ''",
        "$A.productName.findAll('[0-9]+') == ['100', '80'] && 'aa'.findAll('a', 1) == ['a']",
        "[1, 2, 2].isSorted() && [1, 2].sum() == 3 && ['b', 'a'].min() == 'a' && [1].max() == 1",
        "[5, 3, 3].indexOf($A.index) == 1 && ['a', 'a'].lastIndexOf('a') == 1",
        "[1].indexOf(2) == -1 && 'abc'.indexOf('c') == 2",
        "sets.contains([1, 3], [$A.index]) && [4, 5].all(i, v, v == i + 4)",
    ],
)
def test_a_selector_matches_and_its_negation_does_not(expression):
    assert (answer(expression), answer(f"!({expression})")) == (True, False)


@pytest.mark.parametrize(
    ("expression", "error"),
    [
        ("$A.absent == 1", "no such key: absent"),
        ("device.attributes['other.io'].x == 1", "no such key: x"),
        ("$A.index", "its result is of type int, and not a bool"),
        ("$MEMORY.isLessThan(quantity('1K'))", "'1K' should be a quantity"),
        ("$VERSION.isLessThan($MEMORY)", "the value is not a semver"),
        ("$A.index.isLessThan($MEMORY)", "No matching overloads"),
        ("quantity('1.5').asInteger() == 1", "cannot convert"),
        ("isURL('a')", "isURL(string)"),
        ("'a'.find('[[:alpha:]]') == 'a'", "nested set"),
        ("device.driver ==", "Syntax error"),
        ("lists.range(200).all(a, lists.range(200).all(b, true))", "Iteration budget exceeded"),
    ],
)
def test_an_error_is_named_and_is_not_false(expression, error):
    assert error in answer(expression)


@pytest.mark.parametrize(
    "expression",
    [
        "'a'" + f".replace('a', '{'a' * 1000}')" * 4 + " == ''",
        f"'{'a' * 60}!'.find('(a+)+$') == ''",
        "true || " * 2000 + "true",
    ],
    ids=["memory", "time", "length"],
)
def test_a_costly_selector_is_stopped_and_the_next_is_answered(expression):
    with pytest.raises(TooCostlyError):
        answer(expression)

    assert answer("$A.index == 3") is True
