"""Headrace as its users run it: child processes, with no more rights than it ships with."""

import asyncio
import json
import os
import subprocess
import sysconfig
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import yaml

from headrace.log.address import open_log, parse_address
from headrace.log.interface import Table
from testbed.api import Api
from testbed.cache import cache_root
from testbed.control_plane import ControlPlane
from testbed.manifests import Json, grant
from testbed.processes import Process, running
from testbed.waiting import eventually

USER = "headrace"
ROLES = ("informer", "processor", "allocator", "binder")
PROGRAM = Path(sysconfig.get_path("scripts")) / "headrace"
ROLE_FILE = Path(__file__).parent.parent / "deploy/rbac.yaml"
ROLE_NAMESPACES = {
    "headrace-nos-mps": "nebuly-nvidia",
    "headrace-fractions": "headrace-reservations",
}
# Where the environment forbids bytecode, compiling would take most of each child's life.
BYTECODE = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(cache_root() / "bytecode")}


def authorize(plane: ControlPlane) -> Path:
    """Give `USER` every shipped role, and return its kubeconfig. The plane must have `USER`."""
    api = Api(plane)
    for role in api.create(*yaml.safe_load_all(ROLE_FILE.read_text())):
        name = role["metadata"]["name"]
        binding, scope = grant(USER, name), ROLE_NAMESPACES.get(name)
        if scope:
            # No controller empties a namespace here, so the binding outlives a wipe.
            ensure_namespace(api, scope)
            binding["kind"], binding["metadata"]["namespace"] = "RoleBinding", scope
        api.create(binding)
        # The authorizer learns of a grant by a watch of its own.
        eventually(partial(_is_allowed, api, role["rules"][0], scope))
    return plane.kubeconfig_for(USER)


def ensure_namespace(api: Api, name: str) -> None:
    if name not in {each["metadata"]["name"] for each in api.list("Namespace")}:
        api.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}})


def _is_allowed(api: Api, rule: Json, namespace: str | None) -> bool:
    attributes = {
        "verb": rule["verbs"][0],
        "resource": rule["resources"][-1],
        "name": rule.get("resourceNames", [""])[0],
        "namespace": namespace,
    }
    review = {
        "apiVersion": "authorization.k8s.io/v1",
        "kind": "SubjectAccessReview",
        "metadata": {},
        "spec": {"user": USER, "resourceAttributes": attributes},
    }
    return bool(api.create(review)[0]["status"]["allowed"])


@contextmanager
def headrace_run(
    log: str, kubeconfig: Path, folder: Path, *roles: str, options: Sequence[str] = ()
) -> Iterator[list[Process]]:
    """Start one process for each of `roles`, or else one that takes them all."""
    command = [str(PROGRAM), "run", "--log", log, "--kubeconfig", str(kubeconfig), *options]
    commands = {role: [*command, "--role", role] for role in roles} or {"headrace": command}
    run_id = uuid.uuid4().hex[:6]
    with ExitStack() as stack:
        processes = [
            stack.enter_context(running(words, folder / f"{name}-{run_id}.out", BYTECODE))
            for name, words in commands.items()
        ]
        try:
            yield processes
        except Exception as failure:
            for process in processes:
                failure.add_note(f"status {process.poll()}; {process.log_tail()}")
            raise


def stop_cleanly(*processes: Process) -> None:
    """Send SIGTERM, and fail unless each exits with status 0 and has only ever logged."""
    for process in processes:
        process.terminate()
    for process in processes:
        assert process.wait(60) == 0, process.log_tail()
        # Each of Headrace's own lines starts with the date.
        noise = [line for line in process.output().splitlines() if not line[:4].isdecimal()]
        assert not noise, process.log_tail()


def report(command: str, log: str) -> Json:
    """What `headrace COMMAND --json` prints, whether or not it found a fault."""
    words = [str(PROGRAM), command, "--log", log, "--json"]
    result = subprocess.run(words, capture_output=True, env=os.environ | BYTECODE)
    assert result.stdout, result.stderr.decode()
    document: Json = json.loads(result.stdout)
    return document


def table(log: str, name: Table) -> dict[str, Json]:
    async def read() -> dict[str, bytes]:
        async with open_log(parse_address(log)) as opened:
            return await opened.rows(name)

    return {key: json.loads(value) for key, value in asyncio.run(read()).items()}
