"""Paths on the command line to parsed documents."""

import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NoReturn

from headrace.errors import HeadraceError
from headrace.manifests.json_documents import parse_json
from headrace.manifests.remarks import Remarks
from headrace.manifests.syntax import Document
from headrace.manifests.yaml_documents import parse_yaml

MAX_FILE_BYTES = 512 * 2**20
STANDARD_INPUT = "-"

_YAML_SUFFIXES = (".yaml", ".yml")
_SUFFIXES = (*_YAML_SUFFIXES, ".json")
_JSON_OPENING = re.compile(r'[\s\[]*+\{\s*+"')


def read_documents(paths: Sequence[str], remarks: Remarks) -> Iterator[tuple[str, Document]]:
    """Yield each document with the name of its file. A file named twice is read once."""
    seen = set()
    try:
        for path in (file for named in paths for file in _files(named)):
            if (identity := os.path.realpath(path)) not in seen:
                seen.add(identity)
                file = "standard input" if path == STANDARD_INPUT else path
                documents = _parse(_content(path, file), file)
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


def _content(path: str, file: str) -> bytes:
    if path == STANDARD_INPUT:
        content = sys.stdin.buffer.read(MAX_FILE_BYTES + 1)
    else:
        with Path(path).open("rb") as stream:
            content = stream.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise HeadraceError(
            f"{file} is over the limit of {MAX_FILE_BYTES // 2**20} MiB",
            "Split it, for example into one dump for each namespace.",
        )
    return content


def _parse(content: bytes, file: str) -> list[Document]:
    """JSON goes first: it is much faster, and YAML cannot read every JSON file."""
    try:
        return parse_json(content, file)
    except json.JSONDecodeError as error:
        may_be_yaml = file.lower().endswith(_YAML_SUFFIXES) or "\n---" in error.doc
        meant_as_json = file.lower().endswith(".json") or _JSON_OPENING.match(error.doc)
        if meant_as_json and not may_be_yaml:
            raise HeadraceError(
                f"{file}, line {error.lineno}: not valid JSON ({error.msg.removesuffix(' at')})",
                "Correct it there or, if the file is cut short, dump it again.",
            ) from None
    except ValueError:
        # Bytes that are no text, or a number of absurd length: the YAML parser can say where.
        pass
    return parse_yaml(content, file)
