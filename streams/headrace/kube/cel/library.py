"""The functions that Kubernetes adds to CEL: quantities, versions, lists and regular expressions.

The evaluator has no custom types, so a quantity or a version is tagged bytes. Equal values have
equal bytes, which makes `==` right. A function fails by raising.
"""

import math
import re
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from itertools import islice, pairwise
from typing import Any

from headrace.kube.objects.quantity_syntax import parse_quantity

_NANO = 10**9
_QUANTITY, _VERSION = b"quantity ", b"semver "
_NUMBER = "(?:0|[1-9][0-9]*)"
_IDENTIFIER = f"(?:{_NUMBER}|[0-9]*[A-Za-z-][0-9A-Za-z-]*)"
_SEMVER = re.compile(
    rf"({_NUMBER}\.{_NUMBER}\.{_NUMBER}(?:-{_IDENTIFIER}(?:\.{_IDENTIFIER})*)?)"
    r"(?:\+[0-9A-Za-z-]+(?:\.[0-9A-Za-z-]+)*)?"
)


def quantity(text: str) -> bytes:
    try:
        value = parse_quantity(text)
    except ValueError as error:
        raise ValueError(f"{text!r} {error}") from None
    # Kubernetes rounds away from zero, to a billionth.
    nanos = math.ceil(abs(value) * _NANO)
    return _from_nanos(-nanos if value < 0 else nanos)


def semver(text: str, normalize: bool = False) -> bytes:
    """Build metadata has no part in comparisons, so it is dropped."""
    if normalize:
        parts = [re.sub("^0+(?=[0-9])", "", each) for each in text.removeprefix("v").split(".", 2)]
        is_plain = not {"+", "-"}.intersection(parts[-1])
        text = ".".join(parts + ["0"] * (3 - len(parts)) * is_plain)
    if (found := _SEMVER.fullmatch(text)) is None:
        raise ValueError(f"{text!r} should be a semantic version such as 1.2.3")
    return _VERSION + found[1].encode()


def _from_nanos(nanos: int) -> bytes:
    return b"%s%d" % (_QUANTITY, nanos)


def _untagged(value: bytes, tag: bytes) -> str:
    if not value.startswith(tag):
        raise TypeError(f"no such overload: the value is not a {tag.decode().strip()}")
    return value.removeprefix(tag).decode()


def _nanos(value: bytes | int) -> int:
    return value * _NANO if isinstance(value, int) else int(_untagged(value, _QUANTITY))


def _precedence(version: bytes) -> tuple[Any, ...]:
    release, _, pre_release = _untagged(version, _VERSION).partition("-")
    ranks = [(0, int(each)) if each.isdecimal() else (1, each) for each in pre_release.split(".")]
    return *map(int, release.split(".")), not pre_release, ranks


def _compare(one: bytes, other: bytes) -> int:
    key: Callable[[bytes], Any] = _precedence if one.startswith(_VERSION) else _nanos
    return int(key(one) > key(other)) - int(key(one) < key(other))


def _is_integer(value: bytes) -> bool:
    whole, rest = divmod(_nanos(value), _NANO)
    return not rest and -(2**63) <= whole < 2**63


def _as_integer(value: bytes) -> int:
    if not _is_integer(value):
        raise ValueError("cannot convert the quantity to an integer")
    return _nanos(value) // _NANO


def _parses(parse: Callable[..., bytes], *arguments: object) -> bool:
    try:
        parse(*arguments)
    except ValueError:
        return False
    return True


def _find_all(text: str, pattern: str, limit: int = -1) -> list[str]:
    found = (each[0] for each in re.finditer(pattern, text, re.ASCII))
    return list(islice(found, None if limit < 0 else limit))


def _positions(items: list[Any], item: object) -> list[int]:
    return [index for index, each in enumerate(items) if each == item] or [-1]


# Each is given as its signature in CEL, and its result's type.
FUNCTIONS: dict[str, Callable[..., object]] = {
    "quantity(string) bytes": quantity,
    "isQuantity(string) bool": partial(_parses, quantity),
    "sign(bytes) int": lambda value: _compare(value, _from_nanos(0)),
    "bytes.isInteger() bool": _is_integer,
    "bytes.asInteger() int": _as_integer,
    "bytes.asApproximateFloat() double": lambda value: float(Fraction(_nanos(value), _NANO)),
    **dict.fromkeys(
        ("bytes.add(bytes) bytes", "bytes.add(int) bytes"),
        lambda one, other: _from_nanos(_nanos(one) + _nanos(other)),
    ),
    **dict.fromkeys(
        ("bytes.sub(bytes) bytes", "bytes.sub(int) bytes"),
        lambda one, other: _from_nanos(_nanos(one) - _nanos(other)),
    ),
    **dict.fromkeys(("semver(string) bytes", "semver(string,bool) bytes"), semver),
    **dict.fromkeys(
        ("isSemver(string) bool", "isSemver(string,bool) bool"), partial(_parses, semver)
    ),
    "bytes.major() int": lambda version: _precedence(version)[0],
    "bytes.minor() int": lambda version: _precedence(version)[1],
    "bytes.patch() int": lambda version: _precedence(version)[2],
    "bytes.compareTo(bytes) int": _compare,
    "bytes.isLessThan(bytes) bool": lambda one, other: _compare(one, other) < 0,
    "bytes.isGreaterThan(bytes) bool": lambda one, other: _compare(one, other) > 0,
    "string.find(string) string": lambda text, pattern: "".join(_find_all(text, pattern, 1)),
    **dict.fromkeys(("string.findAll(string) list", "string.findAll(string,int) list"), _find_all),
    "list.isSorted() bool": lambda items: all(one <= other for one, other in pairwise(items)),
    "list.sum() dyn": sum,
    "list.min() dyn": min,
    "list.max() dyn": max,
    **{
        f"list.{name}({item}) int": lambda items, item, at=at: _positions(items, item)[at]
        for name, at in (("indexOf", 0), ("lastIndexOf", -1))
        for item in ("bool", "bytes", "double", "int", "string", "uint")
    },
}
