"""Finding the API server and credentials as kubectl does, and renewing them as they rotate.

`kubernetes.config` loads one user's certificates and tokens for us. It would not read a token file
again, renew a certificate or heed a 401. It would run an exec plugin on the event loop, go on as
the anonymous user if that fails, and pass over `interactiveMode`, `installHint` and a certificate
that comes with a token.
"""

import asyncio
import base64
import json
import math
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from ssl import SSLContext, get_default_verify_paths
from typing import Any
from urllib.parse import quote, urlsplit

import structlog
from kubernetes import config
from kubernetes.aio.client import Configuration
from kubernetes.aio.client.rest import RESTClientObject
from pydantic import AliasPath, BaseModel, Field, ValidationError

from headrace.errors import HeadraceError
from headrace.kube.kubeconfig import Cluster, Exec, User, read_context

# The kubelet replaces a token after 48 minutes, and the old one may be honoured for long after.
MAX_AGE_S = 300
MIN_PAUSE_S = 2
PLUGIN_PATIENCE_S = 30
PLUGIN_HUNG_S = 300
MAX_COMPLAINT_CHARS = 500

_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_LOOPBACK = re.compile(r"localhost|::1|127(\.\d+){3}")
_CLUSTER_EXTENSION = "client.authentication.k8s.io/exec"
_CLUSTER_FACTS = (
    "server",
    "tls-server-name",
    "insecure-skip-tls-verify",
    "certificate-authority-data",
    "proxy-url",
    "disable-compression",
)

Headers = tuple[tuple[str, str], ...]

logger = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class Access:
    host: str
    headers: Headers = field(repr=False)
    """Who we are and whom we act as, for every call. A name may come several times."""
    tls: SSLContext
    tls_server_name: str | None
    proxy: str | None = field(repr=False)
    namespace: str
    """The pod's own, or the context's."""


class Kubeconfig:
    def __init__(self, files: str | None, context: str | None) -> None:
        named = files or os.environ.get("KUBECONFIG")
        usual = Path("~/.kube/config").expanduser()
        self._in_pod = not (named or usual.exists()) and "KUBERNETES_SERVICE_HOST" in os.environ
        self._files, self._context = named or str(usual), context

    def load(self) -> Access:
        """Read the files anew, and run the exec plugin if there is one. It blocks."""
        try:
            return self._load_pod() if self._in_pod else self._load_files()
        except HeadraceError as error:
            cause = error.cause
        except (config.ConfigException, OSError, ValueError, RuntimeError) as error:
            cause = str(error)
        source = "the pod's service account" if self._in_pod else f"the kubeconfig {self._files}"
        raise HeadraceError(
            f"cannot use {source}: {cause}", "Correct it, or give --kubeconfig another file."
        )

    def _load_pod(self) -> Access:
        if self._context:
            raise ValueError(f"it has no contexts, and --context names {self._context}")
        found = Configuration()
        config.load_incluster_config(found)  # type: ignore[no-untyped-call]
        return _access(found, _POD_NAMESPACE.read_text().strip(), ())

    def _load_files(self) -> Access:
        paths = [Path(name).expanduser() for name in self._files.split(os.pathsep) if name]
        # It is kept, so that `kubectl config use-context` cannot move a scheduler that is running.
        self._context, context, cluster, user = read_context(paths, self._context)
        found = _configuration(cluster, _credentials(user, cluster))
        server = urlsplit(cluster.server)
        local = _LOOPBACK.fullmatch(server.hostname or "") and not found.proxy
        if found.api_key and server.scheme == "http" and not local:
            raise ValueError("its server is http://, where the user's credentials could be read")
        if user.auth_provider and not found.api_key:
            raise ValueError("its auth-provider gave no token")
        return _access(found, context.namespace, _impersonation(user))


class Credentials:
    def __init__(self, kubeconfig: Kubeconfig) -> None:
        self._kubeconfig, self._access = kubeconfig, kubeconfig.load()
        self._loaded_at = asyncio.get_running_loop().time()
        self._refused_at = -math.inf
        self._renewal: asyncio.Task[None] | None = None

    def current(self) -> Access:
        """Never waits: ageing credentials serve while new ones are fetched."""
        if asyncio.get_running_loop().time() - self._loaded_at > MAX_AGE_S:
            self._start_renewal()
        return self._access

    async def replace(self, refused: Access) -> bool:
        """Return whether there are newer ones to try."""
        now = asyncio.get_running_loop().time()
        if self._access is refused and now - self._refused_at > MIN_PAUSE_S:
            self._refused_at = now
            self._start_renewal()
        if self._access is refused and self._renewal:
            await asyncio.wait([self._renewal], timeout=PLUGIN_PATIENCE_S)
        return self._access is not refused

    def _start_renewal(self) -> None:
        self._renewal = self._renewal or asyncio.create_task(self._renew())

    async def _renew(self) -> None:
        # The loop's own few threads also resolve names, so none of them may be left hanging.
        loop, thread = asyncio.get_running_loop(), ThreadPoolExecutor(1)
        try:
            async with asyncio.timeout(PLUGIN_HUNG_S):
                renewed = await loop.run_in_executor(thread, self._kubeconfig.load)
            if renewed.host != self._access.host:
                raise HeadraceError("the kubeconfig names another server now", "Restart to move.")
            self._access = renewed
        except (HeadraceError, TimeoutError) as error:
            cause = str(error) or "the credential plugin did not answer"
            logger.warning("the credentials were not renewed", cause=cause)
        finally:
            thread.shutdown(wait=False)
            self._loaded_at, self._renewal = loop.time(), None


def _credentials(user: User, cluster: Cluster) -> dict[str, Any]:
    """Where a user has several, leave those that kubectl would send."""
    if user.exec and not (user.token or user.token_file or user.username or user.has_certificate):
        user = _run_plugin(user.exec, cluster)
    written = user.as_written()
    written.pop("exec", None)
    if user.token and Path(user.token_file).is_file():
        del written["token"]
    if user.auth_provider and user.auth_provider.name == "oidc":
        # Given no authority, the loader would send the refresh token to whoever answers.
        usual = get_default_verify_paths()
        written["auth-provider"].setdefault("config", {}).setdefault(
            "idp-certificate-authority", usual.cafile or usual.openssl_cafile
        )
    return written


def _configuration(cluster: Cluster, user: dict[str, Any]) -> Configuration:
    found, name = Configuration(), "chosen"
    alone = {
        "clusters": [{"name": name, "cluster": cluster.as_written()}],
        "users": [{"name": name, "user": user}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
    }
    try:
        config.load_kube_config_from_dict(  # type: ignore[no-untyped-call]
            alone, name, found, persist_config=False
        )
    except Exception as error:
        # An auth-provider's failure may come from any of several libraries.
        raise ValueError(str(error)) from None
    return found


def _impersonation(user: User) -> Headers:
    return (
        *([("Impersonate-User", user.as_user)] if user.as_user else ()),
        *([("Impersonate-Uid", user.as_uid)] if user.as_uid else ()),
        *(("Impersonate-Group", group) for group in user.as_groups),
        *(
            (f"Impersonate-Extra-{quote(key, safe='')}", value)
            for key, values in user.as_user_extra.items()
            for value in values
        ),
    )


def _access(found: Configuration, namespace: str, impersonation: Headers) -> Access:
    authorization = found.api_key.get("BearerToken", "").strip()
    if not authorization.isprintable():
        raise ValueError("its token should be one line of text")
    return Access(
        host=str(found.host).rstrip("/"),
        headers=(*([("Authorization", authorization)] if authorization else ()), *impersonation),
        tls=RESTClientObject(found).ssl_context,
        tls_server_name=found.tls_server_name,
        proxy=found.proxy,
        namespace=namespace,
    )


class _ExecCredential(BaseModel):
    api_version: str = Field(alias="apiVersion")
    token: str | None = Field(None, validation_alias=AliasPath("status", "token"))
    cert: bytes | None = Field(None, validation_alias=AliasPath("status", "clientCertificateData"))
    key: bytes | None = Field(None, validation_alias=AliasPath("status", "clientKeyData"))


def _run_plugin(plugin: Exec, cluster: Cluster) -> User:
    """Return a user with the token or certificate that it gives. Raises `ValueError`."""
    try:
        credential = _ExecCredential.model_validate_json(_output(plugin, cluster))
        pems = {"client-certificate-data": credential.cert, "client-key-data": credential.key}
        encoded = {name: _encoded(pem) for name, pem in pems.items() if pem}
        user = User.model_validate({"token": credential.token, **encoded})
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
