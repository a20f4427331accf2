"""Requests that get no answer, and the HTTP status that says why."""

from http import HTTPStatus

from headrace.errors import HeadraceError


class RefusalError(HeadraceError):
    def __init__(self, status: HTTPStatus, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.status = status
