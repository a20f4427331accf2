"""Files to the objects in them that we use, each with a name and a UID."""

import hashlib
import os
import re
import uuid
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NoReturn

from headrace.errors import HeadraceError
from headrace.kube.documents import YAML_SUFFIXES, Document, closest, parse_documents, read_bytes
from headrace.kube.objects.kinds import ApiKind
from headrace.kube.objects.metadata import DEFAULT_NAMESPACE
from headrace.kube.objects.validation import MAX_NAME_CHARS, Raw, quote
from headrace.manifests.fields import unknown_fields
from headrace.manifests.kinds import KINDS, Recognised, recognise

MAX_FILE_BYTES = 512 * 2**20
STANDARD_INPUT = "-"
GENERATED_SUFFIX_CHARS = 5

_SUFFIXES = (*YAML_SUFFIXES, ".json")
_SOURCES = {source.kind: source for source in KINDS}
# Looser than the API server, which also refuses capitals and underscores.
_NAME = re.compile(r"[A-Za-z0-9_.:-]+")
_OBJECT_FIELDS = ("apiVersion", "metadata", "spec")
_LIKE_KIND = 0.75
_SPLIT_IT = "Split it, for example into one dump for each namespace."


@dataclass(frozen=True, slots=True)
class Remarks:
    """What there is to tell the user about the input, short of refusing it."""

    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    _alike: dict[Hashable, tuple[int, str, int]] = field(default_factory=dict)

    def note_once(self, subject: Hashable, note: str) -> None:
        """For what may hold of every object in a dump. Later notes on a subject are counted."""
        index, first, others = self._alike.get(subject, (len(self.notes), note, 0))
        self._alike[subject] = index, first, others + 1
        if others:
            self.notes[index] = f"{first} (and in {others:,} more)"
        else:
            self.notes.append(note)


def read_documents(paths: Sequence[str], remarks: Remarks) -> Iterator[tuple[str, Document]]:
    """Yield each document with the name of its file. A file named twice is read once."""
    seen = set()
    try:
        for path in (file for named in paths for file in _files(named)):
            if (identity := os.path.realpath(path)) not in seen:
                seen.add(identity)
                source = None if path == STANDARD_INPUT else Path(path)
                file = path if source else "standard input"
                documents = parse_documents(read_bytes(source, MAX_FILE_BYTES, _SPLIT_IT), file)
                if not documents:
                    remarks.notes.append(f"{file} is empty")
                yield from ((file, document) for document in documents)
    except OSError as error:
        raise HeadraceError(
            f"cannot read {error.filename or 'the input'}: {error.strerror}",
            "Check the path and its permissions.",
        ) from None


def _files(named: str) -> list[str]:
    if named in (STANDARD_INPUT, "") or not Path(named).is_dir():
        return [named]
    found = []
    for folder, subfolders, names in os.walk(named, onerror=_raise):
        # Hidden entries belong to editors and version control, and a mounted ConfigMap keeps a
        # second copy of each file in one.
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        found += [
            Path(folder, name)
            for name in names
            if name.lower().endswith(_SUFFIXES) and not name.startswith(".")
        ]
    if not found:
        raise HeadraceError(
            f"the folder {named} holds no .yaml, .yml or .json files",
            "Name a folder of manifests, or the files themselves.",
        )
    return [str(path) for path in sorted(found)]


def _raise(error: OSError) -> NoReturn:
    raise error


@dataclass(frozen=True, slots=True)
class Entry:
    """One object of the input. Its `raw` has a name, a UID and, if it takes one, a namespace."""

    file: str
    kind: str
    """The name of its collection, such as `Pod` or `Job.batch`."""
    namespace: str
    name: str
    uid: str
    raw: Raw
    hand_written: bool
    """It came with no UID, so no API server or controller has seen it."""
    made_from: "Entry | None" = None
    """For a pod or a claim that is not in the input, the object whose template it follows."""
    fault: str | None = None
    """Why the API server would refuse it, where its reader cannot tell."""

    @property
    def source(self) -> ApiKind:
        return _SOURCES[self.kind]

    @property
    def identity(self) -> tuple[str, str, str]:
        return self.kind, self.namespace, self.name

    @property
    def title(self) -> str:
        key = f"{self.namespace}/{self.name}" if self.namespace else self.name
        return f"{self.file}: {self.source.api_kind} {key}"

    def describe(self, remark: str) -> str:
        if self.made_from is not None:
            part = "spec.template" if self.kind == "Pod" else "spec"
            return self.made_from.describe(f"in {part}, {remark}")
        return f"{self.title}: {remark}"


@dataclass(frozen=True, slots=True)
class _Found:
    file: str
    place: str
    kind: str
    raw: Raw


def lookup(value: object, *path: str) -> object:
    """Follow keys into JSON that nothing has validated. None if they lead nowhere."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def is_stored(raw: Raw) -> bool:
    """Whether it was read from an API server. People write a UID or an age, but seldom both."""
    version, uid, created = (
        lookup(raw, "metadata", key) for key in ("resourceVersion", "uid", "creationTimestamp")
    )
    return bool(version or (uid and created))


def make_entry(file: str, kind: str, namespace: str, name: str, raw: Raw) -> Entry:
    """Fill in the identity. A missing UID comes out the same on every run."""
    metadata = raw.get("metadata", {})
    uid = metadata.get("uid") or str(uuid.uuid5(uuid.NAMESPACE_URL, f"{kind}/{namespace}/{name}"))
    filled = {key: value for key, value in raw.items() if key not in ("kind", "apiVersion")}
    filled["metadata"] = metadata | {"namespace": namespace, "name": name, "uid": uid}
    return Entry(file, kind, namespace, name, uid, filled, hand_written=not metadata.get("uid"))


def collect_entries(documents: Iterable[tuple[str, Document]], remarks: Remarks) -> list[Entry]:
    """Return, in order and once each, the objects of the kinds that we read."""
    found = [
        each
        for file, (line, value) in documents
        for each in _objects(value, file, f"line {line}", None, remarks)
        if _is_identifiable(each, remarks)
    ]
    taken = {(each.kind, _namespace(each), each.raw["metadata"].get("name")) for each in found}
    generated: dict[tuple[str, str, str], Iterator[str]] = {}
    entries: dict[tuple[str, str, str], Entry] = {}
    for each in found:
        namespace, name = _namespace(each), each.raw["metadata"].get("name")
        if not name:
            prefix = each.raw["metadata"]["generateName"]
            names = generated.setdefault((each.kind, namespace, prefix), _generated_names(prefix))
            name = next(new for new in names if (each.kind, namespace, new) not in taken)
            taken.add((each.kind, namespace, name))
        entry = make_entry(each.file, each.kind, namespace, name, each.raw)
        if fault := _check_fields(entry.source, each.raw, entry.title, entry.file, remarks):
            entry = replace(entry, fault=fault)
        first = entries.setdefault(entry.identity, entry)
        if first is not entry and first.raw != entry.raw:
            remarks.problems.append(
                entry.describe(f"differs from an earlier one of the same name in {first.file}")
            )
    return list(entries.values())


def _check_fields(
    kind: ApiKind | None, raw: Raw, title: str, file: str, remarks: Remarks
) -> str | None:
    """Report the unknown fields, and return the first that could have changed the plan."""
    fault = None
    for remark, is_fault in unknown_fields(kind, raw, stored=is_stored(raw)):
        if is_fault:
            fault = fault or remark
            remarks.problems.append(f"{title}: {remark}")
        else:
            remarks.note_once((file, kind, remark), f"{title}: {remark}")
    return fault


def _objects(
    value: object, file: str, place: str, implied: ApiKind | None, remarks: Remarks
) -> Iterator[_Found]:
    """`implied` is what the enclosing list says that its items are."""
    if isinstance(value, list):
        for number, item in enumerate(value, start=1):
            yield from _objects(item, file, f"{place}, item {number}", implied, remarks)
    elif isinstance(value, dict):
        known = _ours(value, file, place, implied, remarks)
        if known and known.is_list:
            _check_fields(None, value, f"{file}, {place}: {known.kind}", file, remarks)
            yield from _objects(value.get("items"), file, place, known.source, remarks)
        elif known and known.source:
            yield _Found(file, place, known.source.kind, dict(value))
    elif value is not None:
        remarks.problems.append(f"{file}, {place}: holds a bare value, not a Kubernetes object")


def _ours(
    raw: Raw, file: str, place: str, implied: ApiKind | None, remarks: Remarks
) -> Recognised | None:
    kind, version = raw.get("kind"), raw.get("apiVersion")
    if implied and kind in (None, "", implied.api_kind):
        kind, version = implied.api_kind, version or implied.api_version
    if not kind or not isinstance(kind, str):
        _remark_on_no_kind(raw, f"{file}, {place}", remarks)
        return None
    known = recognise(kind, version)
    if known and (mistake := known.mistake(kind, version)):
        remarks.problems.append(f"{file}, {place}: {_titled(known.kind, raw)}: {mistake}")
        return None
    if not known and lookup(raw, "spec", "template", "spec", "containers"):
        remarks.notes.append(no_pods_made(file, kind))
    return known


def no_pods_made(file: str, kind: str) -> str:
    return f"{file}: pods are not made from the kind {quote(kind)}"


def _remark_on_no_kind(raw: Raw, where: str, remarks: Remarks) -> None:
    if any(key in raw for key in _OBJECT_FIELDS):
        written = closest("kind", map(str, raw.keys() - {"kind"}), _LIKE_KIND)
        hint = f". Is {quote(written)} meant to be kind?" if written else ""
        remarks.problems.append(f"{where}: {_titled('object', raw)}: kind is missing{hint}")
    elif raw:
        remarks.notes.append(f"{where}: skipped, since it is not a Kubernetes object")


def _titled(kind: str, raw: Raw) -> str:
    name = lookup(raw, "metadata", "name")
    return f"{kind} {name}" if _is_name(name) else kind


def _is_name(value: object) -> bool:
    return isinstance(value, str) and len(value) <= MAX_NAME_CHARS and bool(_NAME.fullmatch(value))


def _is_identifiable(found: _Found, remarks: Remarks) -> bool:
    """Report an identity that cannot be read, and repair it where the name is good."""
    title = f"{found.file}, {found.place}: {_titled(_SOURCES[found.kind].api_kind, found.raw)}"
    metadata = lookup(found.raw, "metadata")
    given = dict(metadata) if isinstance(metadata, dict) else {}
    faulty = [
        key
        for key in ("name", "generateName", "namespace", "uid")
        if given.get(key) not in (None, "") and not _is_name(given[key])
    ]
    for key in faulty:
        wanted = (
            f"at most {MAX_NAME_CHARS} letters, digits, dashes and dots"
            if isinstance(given[key], str)
            else "a string: quote it"
        )
        remarks.problems.append(
            f"{title}: metadata.{key} is {quote(given[key])}, but should be {wanted}"
        )
        # An unquoted number leaves no doubt about what was meant.
        given[key] = quote(given[key]) if type(given[key]) is int else None
    if given.get("name") or given.get("generateName"):
        found.raw["metadata"] = given
        return True
    _check_fields(_SOURCES[found.kind], found.raw, title, found.file, remarks)
    if not faulty:
        remarks.problems.append(f"{title}: metadata.name is missing")
    return False


def _namespace(found: _Found) -> str:
    if not _SOURCES[found.kind].namespaced:
        return ""
    return found.raw["metadata"].get("namespace") or DEFAULT_NAMESPACE


def _generated_names(prefix: str) -> Iterator[str]:
    digest = prefix
    while True:
        digest = hashlib.sha256(digest.encode()).hexdigest()
        yield prefix + digest[:GENERATED_SUFFIX_CHARS]
