"""The roles that `headrace run` can take."""

from enum import StrEnum


class Role(StrEnum):
    INFORMER = "informer"
    PROCESSOR = "processor"
    ALLOCATOR = "allocator"
    BINDER = "binder"
