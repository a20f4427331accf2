"""YAML files."""

from dataclasses import dataclass, field

import yaml
from yaml.constructor import ConstructorError
from yaml.reader import ReaderError

from headrace.errors import HeadraceError
from headrace.kube.documents.syntax import MAX_NESTING, Document, repeated_key, too_deep

# YAML takes many times the time and memory of JSON.
MAX_YAML_BYTES = 64 * 2**20
MAX_ALIASED_VALUES = 1_000_000
MAX_ALIASED_CHARS = 16 * 2**20
MAX_NUMBER_CHARS = 256

_TAG = "tag:yaml.org,2002:"
_MERGE_KEY = "<<"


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


for _name in ("timestamp", "binary", "value", "merge"):
    _Loader.add_constructor(_TAG + _name, _text)
for _name in ("int", "float", "bool"):
    _Loader.add_constructor(_TAG + _name, _number_or_boolean)


class _Verbatim(_Loader):
    """Keeps 2.10, 007 and no as they were typed."""


for _name in ("int", "float", "bool"):
    _Verbatim.add_constructor(_TAG + _name, _text)


def parse_yaml(content: bytes, file: str, *, verbatim: bool = False) -> list[Document]:
    if len(content) > MAX_YAML_BYTES:
        raise HeadraceError(
            f"{file} is over the limit of {MAX_YAML_BYTES // 2**20} MiB for YAML",
            "Dump the cluster with -o json, which may be larger and reads much faster.",
        )
    try:
        lines = _SizeCheck(file).first_lines(content)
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
        return too_deep(file, line)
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


@dataclass(slots=True)
class _OpenCollection:
    anchor: str | None
    keys: set[str] | None
    """None in a sequence."""
    children: int = 0
    extent: _Extent = field(default_factory=lambda: _Extent(levels=1))


class _SizeCheck:
    """Checks the parser's events before anything is built from them.

    The loader recurses in C, where deep nesting would crash the process, and it keeps the last of
    two equal keys without a word.
    """

    def __init__(self, file: str) -> None:
        self._file = file
        self._open: list[_OpenCollection] = []
        self._anchors: dict[str, _Extent] = {}
        self._aliased = _Extent(values=0)

    def first_lines(self, content: bytes) -> list[int]:
        """Return the line on which each document starts."""
        lines = []
        for event in yaml.parse(content, _Loader):
            if isinstance(event, yaml.NodeEvent):
                line = event.start_mark.line + 1 if event.start_mark else 1
                if not self._open:
                    lines.append(line)
                    self._anchors.clear()
                self._begin(event, line)
            elif isinstance(event, yaml.CollectionEndEvent):
                closed = self._open.pop()
                self._finish(closed.anchor, closed.extent)
        return lines

    def _begin(self, event: yaml.NodeEvent, line: int) -> None:
        if isinstance(event, yaml.ScalarEvent):
            self._check_key(event.value, line)
            self._finish(event.anchor, _Extent(chars=len(event.value)))
        elif isinstance(event, yaml.AliasEvent):
            self._finish(None, self._expand(event.anchor or "", line))
        elif len(self._open) >= MAX_NESTING:
            raise too_deep(self._file, line)
        else:
            keys: set[str] | None = set() if isinstance(event, yaml.MappingStartEvent) else None
            self._open.append(_OpenCollection(event.anchor, keys))

    def _check_key(self, text: str, line: int) -> None:
        parent = self._open[-1] if self._open else None
        if parent is None or parent.keys is None or parent.children % 2 or text == _MERGE_KEY:
            return
        if text in parent.keys:
            raise repeated_key(self._file, line, text)
        parent.keys.add(text)

    def _expand(self, anchor: str, line: int) -> _Extent:
        extent = self._anchors.get(anchor)
        if extent is None:
            raise HeadraceError(
                f"{self._file}, line {line}: the alias *{anchor} has no complete anchor before it",
                "Define the anchor earlier in the same document, outside the alias's own parents.",
            )
        if len(self._open) + extent.levels > MAX_NESTING:
            raise too_deep(self._file, line)
        self._aliased.values += extent.values
        self._aliased.chars += extent.chars
        if self._aliased.values > MAX_ALIASED_VALUES or self._aliased.chars > MAX_ALIASED_CHARS:
            raise HeadraceError(
                f"{self._file}, line {line}: aliases expand past the limit of "
                f"{MAX_ALIASED_VALUES:,} values or {MAX_ALIASED_CHARS:,} characters",
                "Use fewer aliases, or split the file.",
            )
        return extent

    def _finish(self, anchor: str | None, extent: _Extent) -> None:
        if anchor:
            self._anchors[anchor] = extent
        if self._open:
            parent = self._open[-1]
            parent.children += 1
            parent.extent.values += extent.values
            parent.extent.chars += extent.chars
            parent.extent.levels = max(parent.extent.levels, extent.levels + 1)
