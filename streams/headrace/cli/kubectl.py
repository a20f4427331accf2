"""`kubectl headrace`: jobs and explanations for those who have a kubeconfig, and no log.

kubectl itself makes each request, so every way that it has to log in works.
"""

import json as json_text
import subprocess
import sys
from typing import Annotated, Any
from urllib.parse import quote, urlencode

import typer

from headrace.cli.app import exit_status_of_command
from headrace.cli.options import MOMENT, words
from headrace.cli.terminal import print_json
from headrace.errors import HeadraceError
from headrace.report_server.paths import ROOT

_NOT_INSTALLED = "the server could not find the requested resource"

app = typer.Typer(
    help="Ask Headrace about jobs, with your own Kubernetes credentials.",
    context_settings={"help_option_names": ["-h", "--help"]},
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_Namespace = Annotated[str | None, typer.Option("--namespace", "-n", metavar="NAME")]
_Kubeconfig = Annotated[str | None, typer.Option("--kubeconfig", metavar="FILE")]
_Context = Annotated[str | None, typer.Option("--context", metavar="NAME")]
_Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]


@app.command()
def jobs(
    name: Annotated[str | None, typer.Argument(help="A job, or a workload such as a Job.")] = None,
    ended: Annotated[bool, typer.Option("--all", help="Those that have ended too.")] = False,
    queue: Annotated[list[str] | None, typer.Option(metavar="NAME")] = None,
    since: Annotated[
        str | None, typer.Option(help="Those that ended since.", metavar=MOMENT)
    ] = None,
    namespace: _Namespace = None,
    kubeconfig: _Kubeconfig = None,
    context: _Context = None,
    json: _Json = False,
) -> None:
    """List the jobs that wait and run. Those of namespaces that are not yours have no names."""
    from headrace.cli.views.reports import print_jobs, print_rows

    kubectl = _Kubectl(kubeconfig, context)
    rows = kubectl.get(
        "joblists/all",
        name=name and kubectl.qualified(name, namespace),
        all=ended,
        queue=words(queue),
        since=since,
        namespace=None if name else namespace,
    )["jobs"]
    if json:
        print_rows("jobs", rows)
    else:
        print_jobs(rows, with_ended=ended or since is not None)


@app.command()
def explain(
    name: Annotated[str, typer.Argument(help="A pod, a job or a workload.")],
    at: Annotated[str | None, typer.Option(help="Default: now.", metavar=MOMENT)] = None,
    job: Annotated[bool, typer.Option("--job", help="The job, if a pod has its name.")] = False,
    namespace: _Namespace = None,
    kubeconfig: _Kubeconfig = None,
    context: _Context = None,
    json: _Json = False,
) -> None:
    """Say why it was placed, was evicted or is pending, and when it is expected to start."""
    from headrace.cli.views.explain import print_explanation
    from headrace.history.explain.model import Explanation

    kubectl = _Kubectl(kubeconfig, context)
    own, _, bare = (quote(part, "") for part in kubectl.qualified(name, namespace).partition("/"))
    found = kubectl.get(f"namespaces/{own}/explanations/{bare}", at=at, job=job)
    if json:
        print_json(found)
    else:
        print_explanation(Explanation.model_validate(found))


class _Kubectl:
    def __init__(self, kubeconfig: str | None, context: str | None) -> None:
        given = {"kubeconfig": kubeconfig, "context": context}
        self._command = [
            "kubectl",
            *(f"--{flag}={value}" for flag, value in given.items() if value),
        ]

    def qualified(self, name: str, namespace: str | None) -> str:
        if "/" in name:
            return name.strip()
        namespace = namespace or self._run(
            "config", "view", "--minify", "-o=jsonpath={..namespace}"
        )
        return f"{namespace or 'default'}/{name.strip()}"

    def get(self, path: str, **query: object) -> Any:
        given = urlencode({key: value for key, value in query.items() if value}, doseq=True)
        return json_text.loads(self._run("get", f"--raw={ROOT}/{path}?{given}"))

    def _run(self, *words: str) -> str:
        done = subprocess.run([*self._command, *words], capture_output=True, encoding="utf-8")
        if done.returncode == 0:
            return done.stdout
        cause = (done.stderr.strip().splitlines() or ["kubectl failed"])[-1].rstrip(".")
        if _NOT_INSTALLED in cause:
            raise HeadraceError(
                "this cluster does not serve Headrace's reports",
                "Ask its administrator to set reports.enabled in Headrace's chart.",
            )
        raise HeadraceError(cause, "See `kubectl headrace --help`.")


def main() -> None:
    sys.exit(exit_status_of_command(app, "kubectl headrace"))
