"""Finding the API server and a way in, as kubectl does."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from ssl import SSLContext, get_default_verify_paths
from typing import Any
from urllib.parse import quote, urlsplit

from kubernetes import config
from kubernetes.aio.client import Configuration
from kubernetes.aio.client.rest import RESTClientObject

from headrace.errors import HeadraceError
from headrace.kube.exec_plugin import run_plugin
from headrace.kube.kubeconfig_files import Cluster, User, read_context

_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_LOOPBACK = re.compile(r"localhost|::1|127(\.\d+){3}")

Headers = tuple[tuple[str, str], ...]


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
        chosen = read_context(paths, self._context)
        # It is kept, so that `kubectl config use-context` cannot move a scheduler that is running.
        self._context = chosen.context
        found = _configuration(chosen.cluster, _credentials(chosen.user, chosen.cluster))
        server = urlsplit(chosen.cluster.server)
        local = _LOOPBACK.fullmatch(server.hostname or "") and not found.proxy
        if found.api_key and server.scheme == "http" and not local:
            raise ValueError("its server is http://, where the user's credentials could be read")
        if chosen.user.auth_provider and not found.api_key:
            raise ValueError("its auth-provider gave no token")
        return _access(found, chosen.namespace, _impersonation(chosen.user))


def _credentials(user: User, cluster: Cluster) -> dict[str, Any]:
    """Where a user has several, leave those that kubectl would send."""
    if user.exec and not (user.token or user.token_file or user.username or user.has_certificate):
        user = run_plugin(user.exec, cluster)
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
