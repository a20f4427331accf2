"""The one error that users see, and the exit statuses."""

FOUND_A_FAULT = 1
BAD_INPUT = 2


class HeadraceError(Exception):
    """Bad input or a faulty environment, said in one line: the cause, then the remedy."""

    def __init__(self, cause: str, remedy: str) -> None:
        self.cause, self.remedy = cause.rstrip("."), remedy
        stop = "" if self.cause.endswith("?") else "."
        super().__init__(f"{self.cause}{stop} {remedy}")
