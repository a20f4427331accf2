"""Fetch the servers that the tests run. `python -m testbed.programs` fetches them all ahead."""

import asyncio
import os
import re
import shutil
import ssl
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import rattler

from testbed.cache import cached_folder
from testbed.certificates import write_java_trust_store

KUBERNETES_VERSION = "1.34"
KAFKA_VERSION = "4.3.2"
OLDEST_JAVA_FOR_KAFKA = 17
DEBIAN_SOURCE = (
    "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] "
    "http://deb.debian.org/debian {} main"
)

KAFKA_POM = f"""<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>local</groupId><artifactId>broker</artifactId><version>0</version>
  <dependencies>
    <dependency><groupId>org.apache.kafka</groupId><artifactId>kafka_2.13</artifactId>
      <version>{KAFKA_VERSION}</version></dependency>
    <dependency><groupId>org.slf4j</groupId><artifactId>slf4j-simple</artifactId>
      <version>1.7.36</version></dependency>
  </dependencies>
</project>
"""


def etcd() -> Path:
    # 3.7 drops the experimental flags that the control plane passes.
    return _conda_prefix("etcd", "etcd<3.7") / "bin/etcd"


def kube_apiserver() -> Path:
    return _kubernetes() / "kube-apiserver"


def kube_scheduler() -> Path:
    return _kubernetes() / "kube-scheduler"


def kube_controller_manager() -> Path:
    return _kubernetes() / "kube-controller-manager"


def kubelet() -> Path:
    return _conda_prefix("kubelet", f"kubernetes-node={KUBERNETES_VERSION}") / "bin/kubelet"


def kubectl() -> Path:
    return _conda_prefix("kubectl", f"kubernetes-client={KUBERNETES_VERSION}") / "bin/kubectl"


def buildah() -> Path:
    return _container_tools() / "bin/buildah"


def netavark() -> Path:
    """buildah does not start without it."""
    return _container_runtime() / "usr/lib/podman/netavark"


def cni_plugins() -> Path:
    return _container_tools() / "lib/cni"


def containerd() -> Path:
    """Its shim and `ctr` lie beside it."""
    return _container_runtime() / "usr/bin/containerd"


def containerd_with_cdi() -> Path:
    """Debian 12's is too old to give a container the devices that a DRA driver has prepared."""
    return _debian_root("containerd-cdi", "containerd", suite="trixie") / "usr/bin/containerd"


def runc() -> Path:
    return _container_runtime() / "usr/sbin/runc"


def busybox() -> Path:
    return _container_runtime() / "usr/bin/busybox"


def python_root() -> Path:
    """A root file system with Python, pip and a shell."""
    return _debian_root("python", "python3", "python3-pip", "libstdc++6", "dash")


def docker_compose() -> Path:
    return _conda_prefix("compose", "docker-compose>=2") / "bin/docker-compose"


def helm() -> Path:
    return _conda_prefix("helm", "kubernetes-helm=4") / "bin/helm"


def prometheus() -> Path:
    return _conda_prefix("prometheus", "prometheus>=2.34") / "bin/prometheus"


def java() -> Path:
    return _installed_java() or _conda_java_home() / "bin/java"


def kafka_jars() -> Path:
    return cached_folder("kafka", KAFKA_POM, _resolve_kafka_jars)


def _kubernetes() -> Path:
    return _conda_prefix("kubernetes", f"kubernetes-server={KUBERNETES_VERSION}") / "bin"


def _container_tools() -> Path:
    return _conda_prefix("buildah", "buildah=1.43", "cni-plugins=1.3")


def _container_runtime() -> Path:
    return _debian_root("containerd", "containerd", "runc", "busybox-static", "netavark")


@cache
def _installed_java() -> Path | None:
    """The Java on the PATH, if Kafka can run on it."""
    if not (found := shutil.which("java")):
        return None
    banner = subprocess.run([found, "-version"], capture_output=True, text=True).stderr
    major = re.search(r'version "(\d+)', banner)
    return Path(found) if major and int(major[1]) >= OLDEST_JAVA_FOR_KAFKA else None


def _conda_java() -> Path:
    return _conda_prefix("java", f"openjdk>={OLDEST_JAVA_FOR_KAFKA}", "maven")


def _conda_java_home() -> Path:
    return _conda_java() / "lib/jvm"


def _conda_prefix(name: str, *specs: str) -> Path:
    async def install(prefix: Path) -> None:
        records = await rattler.solve(
            ["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect()
        )
        with tempfile.TemporaryDirectory(dir=prefix) as packages:
            await rattler.install(records, prefix, cache_dir=Path(packages), show_progress=False)

    def fill(prefix: Path) -> None:
        print(f"Fetching {', '.join(specs)} from conda-forge", file=sys.stderr)
        # On a thread, because an async test may be the first to ask.
        with ThreadPoolExecutor() as thread:
            thread.submit(asyncio.run, install(prefix)).result()

    return cached_folder(name, " ".join(specs), fill)


def _debian_root(name: str, *packages: str, suite: str | None = None) -> Path:
    """The packages and all that they depend on, unpacked. The machine gains no service."""

    def fill(root: Path) -> None:
        print(f"Fetching {', '.join(packages)} from Debian", file=sys.stderr)
        for folder in ("bin", "sbin", "lib", "lib64"):
            (root / "usr" / folder).mkdir(parents=True)
            (root / folder).symlink_to(f"usr/{folder}")
        with tempfile.TemporaryDirectory(prefix="apt-") as scratch:
            apt = ["apt-get", "-qq", "--yes", "--no-install-recommends"]
            if suite:
                (sources := root / "sources").mkdir()
                (sources / "debian.list").write_text(DEBIAN_SOURCE.format(suite))
                apt += ["-o", f"Dir::Etc::sourceparts={sources}"]
                apt += ["-o", "Dir::Etc::sourcelist=/dev/null"]
            for setting in (
                f"Dir::State::lists={scratch}",
                f"Dir::Cache::archives={scratch}",
                "Dir::State::status=/dev/null",
                "Debug::NoLocking=true",
                "APT::Sandbox::User=root",
                "Acquire::Retries=3",
            ):
                apt += ["-o", setting]
            subprocess.run([*apt, "update"], check=True)
            subprocess.run([*apt, "install", "--download-only", *packages], check=True)
            for package in sorted(Path(scratch).glob("*.deb")):
                files = subprocess.check_output(["dpkg-deb", "--fsys-tarfile", package])
                unpack = ["tar", "--extract", "--keep-directory-symlink", f"--directory={root}"]
                subprocess.run(unpack, input=files, check=True)

    return cached_folder(name, " ".join(packages), fill)


def _resolve_kafka_jars(jars: Path) -> None:
    print(f"Fetching Kafka {KAFKA_VERSION} with Maven", file=sys.stderr)
    with tempfile.TemporaryDirectory(dir=jars) as scratch:
        project = Path(scratch)
        (project / "pom.xml").write_text(KAFKA_POM)
        maven, environment = _maven(project)
        subprocess.run(
            [
                *maven,
                "--quiet",
                "--batch-mode",
                f"-Dmaven.repo.local={project / 'repository'}",
                f"-DoutputDirectory={jars}",
                "dependency:copy-dependencies",
            ],
            cwd=project,
            env=os.environ | environment,
            check=True,
        )


def _maven(project: Path) -> tuple[list[str], dict[str, str]]:
    """Maven's command, and what it needs added to the environment."""
    if _installed_java() and shutil.which("mvn"):
        return ["mvn"], {}
    command = [str(_conda_java() / "bin/mvn")]
    # This JDK brings its own trust store, which knows no private certificate authority.
    if bundle := ssl.get_default_verify_paths().cafile:
        store = project / "authorities.p12"
        write_java_trust_store(Path(bundle), store)
        command.append(f"-Djavax.net.ssl.trustStore={store}")
    return command, {"JAVA_HOME": str(_conda_java_home())}


if __name__ == "__main__":
    for fetch in (
        etcd,
        kube_apiserver,
        kube_scheduler,
        kube_controller_manager,
        kubectl,
        docker_compose,
        helm,
        prometheus,
        java,
        kafka_jars,
    ):
        print(fetch())
