"""Running a kubeconfig's credential plugin.

The `kubernetes` package would go on as the anonymous user if it fails, and it passes over
`interactiveMode`, `installHint` and a certificate that comes with a token.
"""

import base64
import json
import os
import subprocess
import sys
from pathlib import Path

from pydantic import ValidationError

from headrace.kube.kubeconfig_files import Cluster, Exec, User
from headrace.kube.objects.validation import Shape

PLUGIN_HUNG_S = 300
MAX_COMPLAINT_CHARS = 500

_CLUSTER_EXTENSION = "client.authentication.k8s.io/exec"
_CLUSTER_FACTS = (
    "server",
    "tls-server-name",
    "insecure-skip-tls-verify",
    "certificate-authority-data",
    "proxy-url",
    "disable-compression",
)


class _Status(Shape):
    token: str | None = None
    client_certificate_data: str | None = None
    client_key_data: str | None = None


class _Credential(Shape):
    api_version: str
    status: _Status


def run_plugin(plugin: Exec, cluster: Cluster) -> User:
    """Return a user with the token or certificate that it gives. Raises `ValueError`."""
    try:
        credential = _Credential.model_validate_json(_output(plugin, cluster))
        status = credential.status
        user = User.model_validate(
            {
                "token": status.token,
                "client-certificate-data": _encoded(
                    (status.client_certificate_data or "").encode()
                ),
                "client-key-data": _encoded((status.client_key_data or "").encode()),
            }
        )
    except ValidationError:
        raise _failure("it printed no valid ExecCredential") from None
    if credential.api_version != plugin.api_version:
        raise _failure(f"its answer is not of the apiVersion {plugin.api_version}")
    if not (user.token or user.has_certificate):
        raise _failure("it gave neither a token nor a certificate")
    return user


def _output(plugin: Exec, cluster: Cluster) -> bytes:
    interactive = plugin.interactive_mode != "Never" and bool(sys.stdin and sys.stdin.isatty())
    if plugin.interactive_mode == "Always" and not interactive:
        raise _failure("its interactiveMode is Always, and standard input is no terminal")
    spec: dict[str, object] = {"interactive": interactive}
    if plugin.provide_cluster_info:
        spec["cluster"] = _cluster_info(cluster)
    request = {"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec}
    variables = {each.name: each.value for each in plugin.env}
    try:
        ended = subprocess.run(
            [plugin.command, *plugin.args],
            env=os.environ | variables | {"KUBERNETES_EXEC_INFO": json.dumps(request)},
            stdin=None if interactive else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            # It may tell the user at the terminal how to log in.
            stderr=None if sys.stderr.isatty() else subprocess.PIPE,
            timeout=PLUGIN_HUNG_S,
        )
    except OSError as error:
        cause = f"cannot run {plugin.command}: {error.strerror}. {plugin.install_hint}"
        raise _failure(cause) from None
    except subprocess.TimeoutExpired:
        raise _failure(f"it did not answer within {PLUGIN_HUNG_S} s") from None
    if ended.returncode:
        said = (ended.stderr or b"").decode(errors="replace")[-MAX_COMPLAINT_CHARS:]
        raise _failure(f"it ended with the status {ended.returncode}. {said}")
    return ended.stdout


def _cluster_info(cluster: Cluster) -> dict[str, object]:
    info = {key: value for key, value in cluster.as_written().items() if key in _CLUSTER_FACTS}
    if cluster.certificate_authority:
        authority = Path(cluster.certificate_authority).read_bytes()
        info["certificate-authority-data"] = _encoded(authority)
    for each in cluster.extensions:
        if each.name == _CLUSTER_EXTENSION:
            info["config"] = each.extension
    return info


def _encoded(pem: bytes) -> str:
    return base64.b64encode(pem).decode()


def _failure(cause: str) -> ValueError:
    return ValueError(f"its credential plugin failed: {' '.join(cause.split())}")
