"""YAML and JSON files, read as kubectl reads them and within limits.

`json` and PyYAML do the parsing. Neither limits nesting or aliases, or refuses a repeated key.
"""

import json
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from yaml.constructor import ConstructorError
from yaml.reader import ReaderError

from headrace.errors import HeadraceError
from headrace.kube.objects.validation import quote

YAML_SUFFIXES = (".yaml", ".yml")
MAX_NESTING = 100
# YAML takes many times the time and memory of JSON.
MAX_YAML_BYTES = 64 * 2**20
MAX_ALIASED_VALUES = 1_000_000
MAX_ALIASED_CHARS = 16 * 2**20
MAX_NUMBER_CHARS = 256
# No field's name is this long, and comparing takes time by the square of the length.
_MAX_COMPARED_CHARS = 100

_CHUNK_BYTES = 2**20
_JSON_OPENING = re.compile(r'[\s\[]*+\{\s*+"')
_NOT_SPACE = re.compile(r"[^ \t\r\n]")
_STRUCTURE = re.compile(r'(?P<string>"(?:[^"\\]|\\.)*+")(?P<colon>\s*:)?|[][{}]')
_TAG = "tag:yaml.org,2002:"
_MERGE_KEY = "<<"


class Document(NamedTuple):
    line: int
    value: object


def read_bytes(path: Path | None, limit: int, remedy: str) -> bytes:
    """None is standard input. `remedy` is for a file that is over the limit."""
    name, chunks = path or "standard input", []
    try:
        # A pipe or a device has no size to ask for, so it is counted as it comes.
        size = path.stat().st_size if path else 0
        with path.open("rb") if path else nullcontext(sys.stdin.buffer) as stream:
            # In chunks, since one read would reserve memory for the whole limit.
            while size <= limit and (chunk := stream.read(_CHUNK_BYTES)):
                chunks.append(chunk)
                size = max(size, (len(chunks) - 1) * _CHUNK_BYTES + len(chunk))
    except OSError as error:
        raise HeadraceError(
            f"cannot read {name}: {error.strerror}", "Check the path and its permissions."
        ) from None
    if size > limit:
        most = f"{limit // 2**20} MiB" if limit >= 2**20 else f"{limit // 2**10} KiB"
        raise HeadraceError(f"{name} is over the limit of {most}", remedy)
    return b"".join(chunks)


def parse_documents(content: bytes, file: str, *, verbatim: bool = False) -> list[Document]:
    """JSON goes first: it is much faster, and YAML cannot read every JSON file."""
    try:
        return _parse_json(content, file)
    except json.JSONDecodeError as error:
        may_be_yaml = file.lower().endswith(YAML_SUFFIXES) or "\n---" in error.doc
        meant_as_json = file.lower().endswith(".json") or _JSON_OPENING.match(error.doc)
        if meant_as_json and not may_be_yaml:
            raise HeadraceError(
                f"{file}, line {error.lineno}: not valid JSON ({error.msg.removesuffix(' at')})",
                "Correct it there or, if the file is cut short, dump it again.",
            ) from None
    except ValueError:
        # Bytes that are no text, or a number of absurd length: the YAML parser can say where.
        pass
    return _parse_yaml(content, file, verbatim=verbatim)


def read_mapping(
    file: str, limit: int, remedy: str, *, verbatim: bool = False
) -> dict[object, object]:
    """A file of settings. One with nothing in it has none."""
    documents = parse_documents(read_bytes(Path(file), limit, remedy), file, verbatim=verbatim)
    match [each.value for each in documents if each.value is not None]:
        case []:
            return {}
        case [dict(settings)]:
            return settings
    raise HeadraceError(f"{file} is not one YAML mapping", remedy)


def closest(written: str, names: Iterable[str], likeness: float) -> str | None:
    """Case, dashes and underscores do not count. `likeness` is the least, from 0 to 1."""
    plain = {_plain(name): name for name in names}
    close = get_close_matches(_plain(written), plain, 1, likeness)
    return plain[close[0]] if close else None


def _plain(name: str) -> str:
    return name[:_MAX_COMPARED_CHARS].lower().replace("-", "").replace("_", "")


class _RefusedError(Exception):
    """Well-formed so far, but with a repeated key or too many levels."""


def _parse_json(content: bytes, file: str) -> list[Document]:
    """Raises `ValueError` for what is not JSON, and `HeadraceError` for JSON that we refuse."""
    text = content.decode(json.detect_encoding(content))
    decoder = json.JSONDecoder(object_pairs_hook=_mapping)
    documents = []
    line, start, end = 1, 0, 0
    while following := _NOT_SPACE.search(text, end):
        line += text.count("\n", start, following.start())
        start = following.start()
        try:
            value, end = decoder.raw_decode(text, start)
            _check_nesting(value)
        except (_RefusedError, RecursionError):
            raise _locate_refusal(text, start, file) from None
        documents.append(Document(line, value))
    return documents


def _mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        raise _RefusedError
    return mapping


def _check_nesting(value: object) -> None:
    level: list[Any] = [[value]]
    for _ in range(MAX_NESTING + 1):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) is dict or type(child) is list
        ]
        if not level:
            return
    raise _RefusedError


def _locate_refusal(text: str, start: int, file: str) -> HeadraceError:
    """The decoder keeps no positions, so the line is found by a second pass."""
    open_keys: list[set[str]] = []
    for token in _STRUCTURE.finditer(text, start):
        if token["colon"]:
            key = json.loads(token["string"])
            if key in open_keys[-1]:
                return _repeated_key(file, text.count("\n", 0, token.start()) + 1, key)
            open_keys[-1].add(key)
        elif token[0] in ("}", "]"):
            open_keys.pop()
        elif not token["string"]:
            open_keys.append(set())
            if len(open_keys) > MAX_NESTING:
                start = token.start()
                break
    return _too_deep(file, text.count("\n", 0, start) + 1)


class _Loader(yaml.CSafeLoader):
    """Builds only what JSON can hold, since that is what kubectl would send."""


def _text(loader: _Loader, node: yaml.ScalarNode) -> object:
    return loader.construct_scalar(node)


def _number_or_boolean(loader: _Loader, node: yaml.ScalarNode) -> object:
    text = loader.construct_scalar(node)
    # kubectl has no base 60, so 12:30 is a string to it.
    if ":" in text or len(text) > MAX_NUMBER_CHARS:
        return text
    try:
        return yaml.SafeLoader.yaml_constructors[node.tag](loader, node)
    except (ValueError, LookupError):
        problem = f"this is not a valid {node.tag.removeprefix(_TAG)}"
        raise ConstructorError(problem=problem, problem_mark=node.start_mark) from None


class _Verbatim(_Loader):
    """Keeps 2.10, 007 and no as they were typed."""


for _name in ("timestamp", "binary", "value", "merge", "int", "float", "bool"):
    _Loader.add_constructor(_TAG + _name, _text)
    _Verbatim.add_constructor(_TAG + _name, _text)
for _name in ("int", "float", "bool"):
    _Loader.add_constructor(_TAG + _name, _number_or_boolean)


def _parse_yaml(content: bytes, file: str, *, verbatim: bool = False) -> list[Document]:
    if len(content) > MAX_YAML_BYTES:
        raise HeadraceError(
            f"{file} is over the limit of {MAX_YAML_BYTES // 2**20} MiB for YAML",
            "Dump the cluster with -o json, which may be larger and reads much faster.",
        )
    try:
        lines = _SizeCheck(file, content).first_lines()
        values = yaml.load_all(content, _Verbatim if verbatim else _Loader)
        return [Document(line, value) for line, value in zip(lines, values, strict=True)]
    except ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        raise HeadraceError(
            f"{file}, line {line}: not readable as text ({error.reason})", "Save it as UTF-8."
        ) from None
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, file) from None


def _syntax_error(error: yaml.MarkedYAMLError, file: str) -> HeadraceError:
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    # Newer builds of libyaml have a limit of their own, which they can meet while looking ahead.
    if "nesting depth" in (error.problem or ""):
        return _too_deep(file, line)
    context = ""
    if error.context and error.context_mark:
        context = f", {error.context} from line {error.context_mark.line + 1}"
    return HeadraceError(
        f"{file}, line {line}: not valid YAML ({error.problem}{context})",
        "Check the quotes and the indentation, use no tabs or no-break spaces, and render "
        "templates first.",
    )


@dataclass(slots=True)
class _Extent:
    """The size of a value once its aliases are expanded."""

    values: int = 1
    levels: int = 0
    chars: int = 0

    def include(self, child: "_Extent") -> None:
        self.values += child.values
        self.chars += child.chars
        self.levels = max(self.levels, child.levels + 1)


class _SizeCheck:
    """Checks the parser's events before anything is built from them.

    The loader recurses in C, where deep nesting would crash the process, and it keeps the last of
    two equal keys without a word.
    """

    def __init__(self, file: str, content: bytes) -> None:
        self._file, self._events = file, yaml.parse(content, _Loader)
        self._anchors: dict[str, _Extent] = {}
        self._aliased = _Extent(values=0)

    def first_lines(self) -> list[int]:
        """Return the line on which each document starts."""
        lines = []
        for line, root in self._children():
            lines.append(line)
            self._anchors.clear()
            self._measure(root, line, 0)
        return lines

    def _children(self) -> Iterator[tuple[int, yaml.NodeEvent]]:
        """Of the collection that has just begun, each with its line."""
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                yield event.start_mark.line + 1 if event.start_mark else 1, event
            elif isinstance(event, yaml.CollectionEndEvent):
                return

    def _measure(self, event: yaml.NodeEvent, line: int, depth: int) -> _Extent:
        if isinstance(event, yaml.AliasEvent):
            return self._expand(event.anchor or "", line, depth)
        if isinstance(event, yaml.ScalarEvent):
            extent = _Extent(chars=len(event.value))
        elif depth >= MAX_NESTING:
            raise _too_deep(self._file, line)
        else:
            extent, keys = _Extent(levels=1), set()
            for index, (line, child) in enumerate(self._children()):
                is_key = index % 2 == 0 and isinstance(event, yaml.MappingStartEvent)
                if is_key and isinstance(child, yaml.ScalarEvent) and child.value != _MERGE_KEY:
                    if child.value in keys:
                        raise _repeated_key(self._file, line, child.value)
                    keys.add(child.value)
                extent.include(self._measure(child, line, depth + 1))
        if event.anchor:
            self._anchors[event.anchor] = extent
        return extent

    def _expand(self, anchor: str, line: int, depth: int) -> _Extent:
        extent = self._anchors.get(anchor)
        if extent is None:
            raise HeadraceError(
                f"{self._file}, line {line}: the alias *{anchor} has no complete anchor before it",
                "Define the anchor earlier in the same document, outside the alias's own parents.",
            )
        if depth + extent.levels > MAX_NESTING:
            raise _too_deep(self._file, line)
        self._aliased.include(extent)
        if self._aliased.values > MAX_ALIASED_VALUES or self._aliased.chars > MAX_ALIASED_CHARS:
            raise HeadraceError(
                f"{self._file}, line {line}: aliases expand past the limit of "
                f"{MAX_ALIASED_VALUES:,} values or {MAX_ALIASED_CHARS:,} characters",
                "Use fewer aliases, or split the file.",
            )
        return extent


def _too_deep(file: str, line: int) -> HeadraceError:
    return HeadraceError(
        f"{file}, line {line}: nested deeper than the limit of {MAX_NESTING} levels",
        "Check that it is the right file.",
    )


def _repeated_key(file: str, line: int, key: str) -> HeadraceError:
    return HeadraceError(
        f"{file}, line {line}: the key {quote(key)} appears twice in one mapping",
        "Remove one or, if a new object starts here, put a line of --- before it.",
    )
