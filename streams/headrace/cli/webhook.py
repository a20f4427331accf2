"""`headrace webhook`"""

from pathlib import Path
from typing import Annotated

from headrace.cli.options import ConfigOption, option, words
from headrace.cli.service_logs import LogFormat, LogFormatOption, log_to_stderr
from headrace.kube.objects.containers import MAX_PORT
from headrace_schemas.events import Policy


def webhook(
    *,
    tls_cert: Annotated[Path, option("tls-cert", "The PEM certificate.", metavar="FILE")],
    tls_key: Annotated[Path, option("tls-key", "Its PEM key. Both may rotate.", metavar="FILE")],
    host: Annotated[str, option("host", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, option("port", "The port to listen on.", min=1, max=MAX_PORT)] = 8443,
    scheduler_name: Annotated[
        list[str] | None,
        option(
            "scheduler-name", "Change pods with this schedulerName. Repeatable. Default: headrace."
        ),
    ] = None,
    runtime_class: Annotated[
        str | None, option("runtime-class", "For GPU pods that name none.", metavar="NAME")
    ] = None,
    cdi: Annotated[bool, option("cdi", "Give fractions their cards by CDI name.")] = False,
    log_format: LogFormatOption = LogFormat.TEXT,
    config: ConfigOption = None,
) -> None:
    import uvloop

    from headrace.webhook import Certificate, Mutation, serve_until_signalled

    names = tuple(words(scheduler_name)) or Policy().scheduler_names
    mutation, certificate = Mutation(names, runtime_class, cdi), Certificate(tls_cert, tls_key)
    log_to_stderr(log_format)
    uvloop.run(serve_until_signalled(mutation, certificate, host, port))
