"""Requests that get no answer, and the HTTP status that says why."""

import traceback
from http import HTTPStatus

from headrace.errors import HeadraceError


class RefusalError(HeadraceError):
    def __init__(self, status: HTTPStatus, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.status = status


def report_bug(error: Exception) -> str:
    """The rest of the dashboard goes on, since it changes nothing. Return what to tell the user."""
    traceback.print_exception(error)
    return f"an internal error, {type(error).__name__}. Report it, with the server's output."
