"""A file to its bytes, and those to documents."""

import json
import re
import sys
from contextlib import nullcontext
from pathlib import Path

from headrace.errors import HeadraceError
from headrace.kube.documents.json_documents import parse_json
from headrace.kube.documents.syntax import Document
from headrace.kube.documents.yaml_documents import parse_yaml

YAML_SUFFIXES = (".yaml", ".yml")

_CHUNK_BYTES = 2**20
_JSON_OPENING = re.compile(r'[\s\[]*+\{\s*+"')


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
        return parse_json(content, file)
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
    return parse_yaml(content, file, verbatim=verbatim)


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
