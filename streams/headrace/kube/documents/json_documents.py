"""JSON files, including documents that follow one another with no separator."""

import json
import re
from typing import Any

from headrace.errors import HeadraceError
from headrace.kube.documents.syntax import MAX_NESTING, Document, repeated_key, too_deep

_NOT_SPACE = re.compile(r"[^ \t\r\n]")
_STRUCTURE = re.compile(r'(?P<string>"(?:[^"\\]|\\.)*+")(?P<colon>\s*:)?|[][{}]')


class _RefusedError(Exception):
    """Well-formed so far, but with a repeated key or too many levels."""


def parse_json(content: bytes, file: str) -> list[Document]:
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
                return repeated_key(file, text.count("\n", 0, token.start()) + 1, key)
            open_keys[-1].add(key)
        elif token[0] in ("}", "]"):
            open_keys.pop()
        elif not token["string"]:
            open_keys.append(set())
            if len(open_keys) > MAX_NESTING:
                start = token.start()
                break
    return too_deep(file, text.count("\n", 0, start) + 1)
