"""Paths on the command line to parsed documents."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NoReturn

from headrace.errors import HeadraceError
from headrace.kube.documents.files import YAML_SUFFIXES, parse_documents, read_bytes
from headrace.kube.documents.syntax import Document
from headrace.manifests.remarks import Remarks

MAX_FILE_BYTES = 512 * 2**20
STANDARD_INPUT = "-"

_SUFFIXES = (*YAML_SUFFIXES, ".json")


def read_documents(paths: Sequence[str], remarks: Remarks) -> Iterator[tuple[str, Document]]:
    """Yield each document with the name of its file. A file named twice is read once."""
    seen = set()
    try:
        for path in (file for named in paths for file in _files(named)):
            if (identity := os.path.realpath(path)) not in seen:
                seen.add(identity)
                file = "standard input" if path == STANDARD_INPUT else path
                documents = parse_documents(_content(path), file)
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


def _content(path: str) -> bytes:
    return read_bytes(
        None if path == STANDARD_INPUT else Path(path),
        MAX_FILE_BYTES,
        "Split it, for example into one dump for each namespace.",
    )
