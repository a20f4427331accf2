"""How a command that runs until it is stopped tells what it does."""

import logging
import os
import sys
from enum import StrEnum
from typing import Annotated

from headrace.cli.options import option


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


LogFormatOption = Annotated[LogFormat, option("log-format", "Of the lines on standard error.")]


def log_to_stderr(form: LogFormat = LogFormat.TEXT, *, verbose: bool = False) -> None:
    """`verbose` adds the libraries' own lines, in the same form."""
    import structlog
    from structlog.typing import Processor

    stamps: list[Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
    ]
    rendering: list[Processor] = (
        [structlog.processors.format_exc_info, structlog.processors.JSONRenderer()]
        if form is LogFormat.JSON
        # Values are quoted, since they hold the cluster's text.
        else [
            structlog.dev.ConsoleRenderer(
                colors=sys.stderr.isatty() and not os.environ.get("NO_COLOR"),
                repr_native_str=True,
                exception_formatter=structlog.dev.plain_traceback,
            )
        ]
    )
    structlog.configure(
        processors=[*stamps, *rendering], logger_factory=structlog.PrintLoggerFactory(sys.stderr)
    )
    if verbose:
        formatter, handler = structlog.stdlib.ProcessorFormatter, logging.StreamHandler()
        handler.setFormatter(
            formatter(
                foreign_pre_chain=[*stamps, structlog.stdlib.add_logger_name],
                processors=[formatter.remove_processors_meta, *rendering],
            )
        )
        logging.basicConfig(level=logging.INFO, handlers=[handler], force=True)
