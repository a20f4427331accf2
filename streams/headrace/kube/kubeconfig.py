"""Finding the API server and a way in, as kubectl does."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from ssl import SSLContext

import yaml
from kubernetes import config
from kubernetes.aio.client import Configuration
from kubernetes.aio.client.rest import RESTClientObject

from headrace.errors import HeadraceError

_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


@dataclass(frozen=True, slots=True)
class Access:
    host: str
    authorization: str | None = field(repr=False)
    tls: SSLContext
    tls_server_name: str | None
    proxy: str | None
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
        # Its default is localhost, which would get the token of a kubeconfig that names no server.
        found = Configuration(host="")
        try:
            namespace = self._load_pod(found) if self._in_pod else self._load_files(found)
            if found.host:
                return Access(
                    host=str(found.host).rstrip("/"),
                    authorization=found.api_key.get("BearerToken", "").strip() or None,
                    tls=RESTClientObject(found).ssl_context,
                    tls_server_name=found.tls_server_name,
                    proxy=found.proxy,
                    namespace=namespace,
                )
            cause = "its cluster has no server"
        except (
            config.ConfigException,
            OSError,
            ValueError,
            TypeError,
            AttributeError,
            KeyError,
            RuntimeError,
        ) as error:
            cause = str(error)
        except yaml.YAMLError:
            # Its message quotes the file, which holds credentials.
            cause = "it is not valid YAML"
        source = "the pod's service account" if self._in_pod else f"the kubeconfig {self._files}"
        raise HeadraceError(
            f"cannot use {source}: {cause}", "Give --kubeconfig a file that works with kubectl."
        )

    def _load_pod(self, found: Configuration) -> str:
        config.load_incluster_config(found)  # type: ignore[no-untyped-call]
        return _POD_NAMESPACE.read_text().strip()

    def _load_files(self, found: Configuration) -> str:
        paths = (Path(name).expanduser() for name in self._files.split(os.pathsep) if name)
        files = {str(path): yaml.safe_load(path.read_bytes()) for path in paths if path.exists()}
        files = {name: content for name, content in files.items() if content is not None}
        # The loader would take the last file's, and kubectl takes the first's. It is then kept,
        # so that `kubectl config use-context` cannot move a scheduler that is running.
        currents = (content.get("current-context") for content in files.values())
        self._context = self._context or next(filter(None, currents), None)
        with _plugin_failures_raised():
            config.load_kube_config(  # type: ignore[no-untyped-call]
                os.pathsep.join(files), self._context, found, persist_config=False
            )
        contexts = (each for content in files.values() for each in content.get("contexts") or ())
        chosen = next(each["context"] for each in contexts if each["name"] == self._context)
        return str(chosen.get("namespace") or "default")


@contextmanager
def _plugin_failures_raised() -> Iterator[None]:
    """The loader only logs them, and goes on as the anonymous user."""
    failures: list[str] = []
    thread = threading.get_ident()

    def note(record: logging.LogRecord) -> bool:
        # A load that hangs keeps its filter, which must not take the failures of later ones.
        if ours := record.module == "kube_config" and record.thread == thread:
            failures.append(record.getMessage().removeprefix("exec: "))
        return not ours

    logging.getLogger().addFilter(note)
    try:
        yield
    finally:
        logging.getLogger().removeFilter(note)
    if failures:
        raise ValueError(f"its credential plugin failed: {failures[0]}")
