"""Build the images, and run tests/cluster confined. The arguments are pytest's."""

import os
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from testbed import programs
from testbed.cluster import images
from testbed.cluster.confinement import run_confined

# Inside, there is no network to fetch them by.
NEEDED = (
    programs.etcd,
    programs.kube_apiserver,
    programs.kubelet,
    programs.kubectl,
    programs.containerd,
    programs.containerd_with_cdi,
    programs.cni_plugins,
    programs.helm,
    programs.java,
    programs.kafka_jars,
    images.busybox_archive,
    images.released_source,
    images.released_archive,
)


def main(arguments: list[str]) -> int:
    if os.geteuid() != 0:
        sys.exit("real kubelets need root, to map user ids into their namespaces")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.chdir(images.REPOSITORY)
    with tempfile.TemporaryDirectory(prefix="headrace-image-") as folder:
        archive = Path(os.environ.get(images.VARIABLE) or f"{folder}/image.tar").resolve()
        with ThreadPoolExecutor(3) as threads:
            pending = []
            if not archive.exists():
                build = (images.build_headrace, images.REPOSITORY, images.CURRENT, archive)
                pending.append(threads.submit(*build))
            for each in (*pending, *map(threads.submit, NEEDED)):
                each.result()
        pytest = [sys.executable, "-m", "pytest", "-n0", "--timeout=900"]
        pytest += ["--override-ini=testpaths=tests/cluster", *arguments]
        # gRPC would pause its servers around each child process.
        return run_confined(
            pytest, {images.VARIABLE: str(archive), "GRPC_ENABLE_FORK_SUPPORT": "0"}
        )


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
