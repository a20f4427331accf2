"""Fields that an object's kind does not have, what each was meant to be, and whether it matters."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, lru_cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import yaml

from headrace.kube.documents import closest
from headrace.kube.objects.kinds import ApiKind
from headrace.kube.objects.validation import FieldPath, Raw, Shape, spell_path

KUBERNETES_FIELDS = Path(__file__).with_name("kubernetes-fields.yaml")
OTHER_FIELDS = Path(__file__).with_name("other-fields.yaml")
MAX_NAMED_FIELDS = 20

# "quata" is this much like "quota". A name that is less alike is only offered as a guess.
_MISSPELT = 0.8
_GUESSED = 0.6
# In steps up and down the object. A Deployment's spec is four from its containers' resources.
_MAX_DISTANCE = 4
_MAX_LISTED_FIELDS = 6
_MAX_ADDED_CHARS = 2
# Their fields have such common names that a stray one is seldom meant for them.
_UNLIKELY_HOMES = frozenset(("ownerReferences", "managedFields"))
# We know these CRDs in full. Operators add fields to theirs at any time.
_FULLY_KNOWN_KINDS = ("Queue", "QueuePolicy", "Reservation", "NextJob", "Topology", "PodGroup")
_READERS = ("headrace.kube.", "headrace.manifests.")
_READ_WITHOUT_A_SHAPE = ("generateName", "items")

_Names = tuple[str, ...]


@dataclass(eq=False, slots=True)
class Struct:
    """A mapping with fixed keys."""

    names: set[str] = field(default_factory=set)
    nested: dict[str, tuple[str, "Struct"]] = field(default_factory=dict)
    """For the fields that hold structs: `[]` for a list, `{}` for a mapping, or nothing."""


class UnknownField(NamedTuple):
    remark: str
    is_fault: bool
    """It could have changed the plan."""


class _Guess(NamedTuple):
    hint: str
    meant: _Names | None = None
    """The path of the field that it very likely stands for."""
    distance: int = 0


@cache
def _structs() -> dict[str, Struct]:
    structs: dict[str, Struct] = {}
    for file in (KUBERNETES_FIELDS, OTHER_FIELDS):
        for name, row in yaml.load(file.read_bytes(), yaml.CSafeLoader).items():
            struct = structs.setdefault(name, Struct())
            for key, _, held in (each.partition("=") for each in row.split()):
                struct.names.add(key)
                if inner := held.lstrip("[]{}"):
                    container = held.removesuffix(inner)
                    struct.nested[key] = container, structs.setdefault(inner, Struct())
    return structs


@cache
def struct_of(kind: ApiKind | None) -> Struct:
    """None is a list of objects."""
    structs = _structs()
    if kind is None or kind.built_in:
        return structs[kind.api_kind if kind else "List"]
    nested = {"metadata": ("", structs["ObjectMeta"])}
    if spec := structs.get(f"{kind.api_kind}.{kind.group}"):
        nested["spec"] = "", spec
    return Struct({"apiVersion", "kind", "metadata", "spec", "status"}, nested)


def unknown_fields(kind: ApiKind | None, raw: Raw, *, stored: bool) -> Iterator[UnknownField]:
    """`stored` objects come from an API server, which may be newer than our tables."""
    root = struct_of(kind)
    complete = not stored and (kind is None or kind.built_in or kind.api_kind in _FULLY_KNOWN_KINDS)
    for place in islice(_unknown(root, raw, (), ()), MAX_NAMED_FIELDS):
        guess = _guess(root, place.names, str(place.key))
        is_fault = place.mapping[place.key] is not None and (
            _could_matter(place, guess) if complete else _is_typo(place, guess)
        )
        # What a newer server reports of an object is not the user's doing.
        if is_fault or not (stored and place.names[:1] == ("status",)):
            path = spell_path((*place.path, str(place.key)))
            verb = "is an unknown field" if is_fault else "is an unknown field, and is ignored"
            yield UnknownField(f"{path} {verb}{guess.hint}", is_fault)


class _Place(NamedTuple):
    path: FieldPath
    names: _Names
    """The path without its indexes and free keys."""
    mapping: dict[object, object]
    key: object


def _unknown(struct: Struct, value: object, path: FieldPath, names: _Names) -> Iterator[_Place]:
    """A value of the wrong type is left to the object's reader."""
    if not isinstance(value, dict):
        return
    for key, child in value.items():
        if key not in struct.names:
            yield _Place(path, names, value, key)
        elif child and key in struct.nested:
            container, inner = struct.nested[key]
            below = (*names, key)
            if not container:
                yield from _unknown(inner, child, (*path, key), below)
            elif isinstance(child, list if container == "[]" else dict):
                for step, item in child.items() if isinstance(child, dict) else enumerate(child):
                    yield from _unknown(inner, item, (*path, key, step), below)


def _could_matter(place: _Place, guess: _Guess) -> bool:
    """Where we know all fields, only one that is plainly about something else is let pass."""
    if guess.meant and not guess.distance:
        return _is_read(guess.meant)
    return _is_read(place.names) or bool(guess.meant and _is_read(guess.meant))


def _is_typo(place: _Place, guess: _Guess) -> bool:
    """Where it may be a new field, it is a fault only if it plainly stands for one that we read."""
    if not (guess.meant and _is_read(guess.meant) and _is_read(place.names)):
        return False
    # New fields extend old names, as restartPolicyRules does, or stand beside them, as podIPs.
    if len(str(place.key)) > len(guess.meant[-1]) + _MAX_ADDED_CHARS:
        return False
    if not guess.distance:
        return guess.meant[-1] not in place.mapping
    # One level of indentation off. A status repeats the names of the spec.
    in_status = "status" in (place.names[:1] + guess.meant[:1])
    return guess.distance == 1 and not in_status


def _is_read(names: _Names) -> bool:
    return _read_names().issuperset(names)


@cache
def _read_names() -> frozenset[str]:
    """Taken from the readers themselves, so that a field counts as soon as one reads it."""
    names, shapes = set(_READ_WITHOUT_A_SHAPE), [Shape]
    while shapes:
        shapes += (shape := shapes.pop()).__subclasses__()
        if shape.__module__.startswith(_READERS):
            names.update(each.alias or name for name, each in shape.model_fields.items())
    return frozenset(names)


@lru_cache(maxsize=1024)
def _guess(root: Struct, names: _Names, key: str) -> _Guess:
    places = _places(root)
    beside = sorted(places[names].names)
    misspelt = closest(key, beside, _MISSPELT)
    nearby = [
        (distance, path)
        for path in places
        if 0 < (distance := _distance(names, path)) <= _MAX_DISTANCE
        and _UNLIKELY_HOMES.isdisjoint(path)
    ]
    homes = [(far, (*path, key)) for far, path in nearby if key in places[path].names]
    # A right name that is a little astray is likelier than a wrong one in the right place.
    if misspelt and not any(far <= 2 and _is_read(home) for far, home in homes):
        return _Guess(f". Did you mean {misspelt}?", (*names, misspelt))
    for far, path in () if homes else nearby:
        if far == 1 and (near := closest(key, sorted(places[path].names), _MISSPELT)):
            homes.append((far, (*path, near)))
    if homes:
        ranked = sorted(((not _is_read(home), far), home) for far, home in homes)
        (_, far), home = ranked[0]
        best = " or ".join(".".join(each) for rank, each in ranked if rank == ranked[0][0])
        level = "" if len(home) > 1 else ", at the top level"
        return _Guess(f". Did you mean {best}{level}?", home, far)
    if guessed := closest(key, beside, _GUESSED):
        return _Guess(f". Did you mean {guessed}?")
    listed = f". The fields there are {', '.join(beside)}"
    return _Guess(listed if len(beside) <= _MAX_LISTED_FIELDS else "")


@cache
def _places(root: Struct) -> dict[_Names, Struct]:
    places: dict[_Names, Struct] = {(): root}
    for key, (_, inner) in root.nested.items():
        places |= {(key, *path): struct for path, struct in _places(inner).items()}
    return places


def _distance(one: _Names, other: _Names) -> int:
    shared = 0
    while shared < min(len(one), len(other)) and one[shared] == other[shared]:
        shared += 1
    return len(one) + len(other) - 2 * shared
