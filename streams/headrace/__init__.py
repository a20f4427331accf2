"""Headrace: an event-sourced GPU scheduler for Kubernetes."""

from typing import TYPE_CHECKING, Any

from headrace.errors import HeadraceError

if TYPE_CHECKING:
    from headrace.api import LogReader, open_log

__all__ = ["HeadraceError", "LogReader", "open_log"]


def __getattr__(name: str) -> Any:
    # Every command imports this package, and most have no need of the core.
    if name not in __all__:
        raise AttributeError(f"module 'headrace' has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module("headrace.api"), name)
