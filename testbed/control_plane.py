"""A throwaway Kubernetes control plane (etcd and kube-apiserver) on loopback."""

import json
import secrets
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import urllib3

from testbed import programs
from testbed.certificates import write_self_signed
from testbed.ports import HOST, free_ports, is_listening
from testbed.processes import Process, running

ADMIN = "admin"  # In system:masters, so it skips RBAC and priority and fairness.
SERVICE_HOST, SERVICE_PORT = "10.0.0.1", 443  # Of the Service `kubernetes`, which pods call.


class ControlPlane:
    """The API server keeps its port, credentials and etcd across a kill and a start."""

    etcd: Process
    apiserver: Process

    def __init__(
        self,
        folder: Path,
        cleanup: ExitStack,
        users: Sequence[str],
        apiserver_args: Sequence[str],
        real_nodes: bool = False,
    ) -> None:
        """`real_nodes` is for `testbed.cluster`, whose own network has the Service's address."""
        port, self._etcd_port, self._peer_port = free_ports(3)
        self._host, self._port = (SERVICE_HOST, SERVICE_PORT) if real_nodes else (HOST, port)
        # Without controllers, nothing makes service accounts or lifts the not-ready taint.
        self._disabled_plugins = "" if real_nodes else "ServiceAccount,TaintNodesByCondition"
        self.url = f"https://{self._host}:{self._port}"
        self.etcd_url = f"http://{HOST}:{self._etcd_port}"
        self.folder = folder
        self.ca_file = folder / "tls.crt"
        self.tokens = {user: secrets.token_hex(16) for user in (ADMIN, *users)}
        self._cleanup = cleanup
        self._apiserver_args = apiserver_args
        self._key_file = folder / "tls.key"
        self._token_file = folder / "tokens.csv"
        write_self_signed(self._host, self.ca_file, self._key_file)
        self._write_credentials()

    @property
    def etcd_pid(self) -> int:
        return self.etcd.pid

    @property
    def apiserver_pid(self) -> int:
        return self.apiserver.pid

    @property
    def kubeconfig(self) -> Path:
        return self.kubeconfig_for(ADMIN)

    def kubeconfig_for(self, user: str) -> Path:
        if user not in self.tokens:
            raise KeyError(f"{user} is not among this control plane's users")
        return self.folder / f"{user.replace(':', '-')}.kubeconfig"

    def remember(self, user: str, token: str) -> None:
        """From now on `user` stands for this token, such as one of a service account."""
        self.tokens[user] = token
        cluster = {"server": self.url, "certificate-authority": str(self.ca_file)}
        kubeconfig = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "testbed", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": token}}],
            "contexts": [{"name": "testbed", "context": {"cluster": "testbed", "user": user}}],
            "current-context": "testbed",
        }
        self.kubeconfig_for(user).write_text(json.dumps(kubeconfig))

    def connect(self, user: str = ADMIN, connections: int = 1) -> urllib3.HTTPSConnectionPool:
        return urllib3.HTTPSConnectionPool(
            self._host,
            self._port,
            ca_certs=str(self.ca_file),
            headers={"Authorization": f"Bearer {self.tokens[user]}"},
            maxsize=connections,
            timeout=120,
            retries=False,
        )

    def start_etcd(self) -> None:
        peer_url = f"http://{HOST}:{self._peer_port}"
        self.etcd = self._run(
            programs.etcd(),
            f"--data-dir={self.folder / 'etcd'}",
            f"--listen-client-urls={self.etcd_url}",
            f"--advertise-client-urls={self.etcd_url}",
            f"--listen-peer-urls={peer_url}",
            f"--initial-advertise-peer-urls={peer_url}",
            f"--initial-cluster=default={peer_url}",
            "--unsafe-no-fsync",
            # Without it, listing a quiet resource at a recent version times out.
            "--experimental-watch-progress-notify-interval=1s",
        )
        self.etcd.wait_until(lambda: is_listening(self._etcd_port))

    def start_apiserver(self) -> None:
        self.apiserver = self._run(
            programs.kube_apiserver(),
            f"--etcd-servers={self.etcd_url}",
            f"--bind-address={self._host}",
            f"--secure-port={self._port}",
            f"--advertise-address={self._host}",
            "--endpoint-reconciler-type=none",
            f"--tls-cert-file={self.ca_file}",
            f"--tls-private-key-file={self._key_file}",
            f"--token-auth-file={self._token_file}",
            "--authorization-mode=RBAC",
            f"--service-account-issuer={self.url}",
            f"--service-account-key-file={self._key_file}",
            f"--service-account-signing-key-file={self._key_file}",
            "--service-cluster-ip-range=10.0.0.0/24",
            f"--disable-admission-plugins={self._disabled_plugins}",
            "--delete-collection-workers=16",
            *self._apiserver_args,
        )
        self.apiserver.wait_until(self._is_ready, timeout=180)

    def kill_apiserver(self) -> None:
        self.apiserver.kill()

    @contextmanager
    def apiserver_down(self) -> Iterator[None]:
        """It comes back even if the block fails, since other tests may share it."""
        self.kill_apiserver()
        try:
            yield
        finally:
            self.start_apiserver()

    def back_up_etcd(self) -> Path:
        backup = self.folder / "backup.db"
        self._etcdctl(f"--endpoints={self.etcd_url}", "snapshot", "save", backup)
        return backup

    def restore_etcd(self, backup: Path) -> None:
        """Its revisions go back with it. Kubernetes asks that the API server be down meanwhile."""
        self.etcd.kill()
        shutil.rmtree(data := self.folder / "etcd")
        peer_url = f"http://{HOST}:{self._peer_port}"
        self._etcdctl(
            "snapshot",
            "restore",
            backup,
            f"--data-dir={data}",
            f"--initial-advertise-peer-urls={peer_url}",
            f"--initial-cluster=default={peer_url}",
        )
        self.start_etcd()

    def _etcdctl(self, *words: str | Path) -> None:
        program = programs.etcd().with_name("etcdctl")
        subprocess.run([program, *words], check=True, capture_output=True)

    def _run(self, program: Path, *flags: str) -> Process:
        log = self.folder / f"{program.name}.log"
        return self._cleanup.enter_context(running([program, *flags], log))

    def _is_ready(self) -> bool:
        # The default namespace may appear a moment after the server reports ready.
        paths = ("/readyz", "/api/v1/namespaces/default")
        try:
            with self.connect() as http:
                return all(http.request("GET", path, timeout=5).status == 200 for path in paths)
        except urllib3.exceptions.HTTPError:
            return False

    def _write_credentials(self) -> None:
        rows = []
        for user, token in self.tokens.items():
            groups = ",system:masters" if user == ADMIN else ""
            rows.append(f"{token},{user},{user}{groups}\n")
            self.remember(user, token)
        self._token_file.write_text("".join(rows))


@contextmanager
def control_plane(
    users: Sequence[str] = (), apiserver_args: Sequence[str] = (), *, real_nodes: bool = False
) -> Iterator[ControlPlane]:
    """Run a control plane. Each of `users` gets a token, and only what RBAC grants it."""
    with tempfile.TemporaryDirectory(prefix="control-plane-") as folder, ExitStack() as cleanup:
        plane = ControlPlane(Path(folder), cleanup, users, apiserver_args, real_nodes)
        plane.start_etcd()
        plane.start_apiserver()
        yield plane
