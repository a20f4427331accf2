"""Images as archives that containerd imports. Nothing comes from an image registry."""

import shlex
import ssl
import subprocess
import sys
import tempfile
from pathlib import Path

from testbed import programs
from testbed.cache import cache_root, cached_folder
from testbed.cluster.confinement import SCRATCH, run_confined

REPOSITORY = Path(__file__).parents[2]
RELEASED_COMMIT = "e40d12c"  # 0.1.0
CURRENT, RELEASED = "localhost/headrace:current", "localhost/headrace:released"
BUSYBOX = "localhost/busybox:1"
VARIABLE = "HEADRACE_TEST_IMAGE"
"""Names the archive of `CURRENT`, which is built only if it is missing."""

_AUTHORITIES = "/etc/ssl/authorities.pem"
# Stand-ins for the images that deploy/Dockerfile starts from. Only the first has pip.
_BUILD_BASE = f"""
FROM scratch
COPY . /
ENV PATH=/usr/local/bin:/usr/bin PIP_BREAK_SYSTEM_PACKAGES=1 PIP_ROOT_USER_ACTION=ignore
ENV SSL_CERT_FILE={_AUTHORITIES} PIP_CERT={_AUTHORITIES} UV_LINK_MODE=copy UV_HTTP_RETRIES=8
"""
_SLIM_BASE = """
FROM scratch
COPY --exclude=usr/share --exclude=usr/lib/python3/dist-packages . /
ENV PATH=/usr/local/bin:/usr/bin
"""
# Every pod's sandbox, and every workload. NVIDIA's runtime would mount nvidia-smi.
_BUSYBOX = r"""
FROM scratch
COPY busybox /bin/
ENV PATH=/bin
RUN ["/bin/busybox", "--install", "-s", "/bin"]
RUN printf '#!/bin/sh\necho $NVIDIA_VISIBLE_DEVICES | tr , "\\n"\n' >/bin/nvidia-smi
RUN chmod +x /bin/nvidia-smi
CMD ["sleep", "infinity"]
"""


def build_headrace(source: Path, name: str, archive: Path) -> None:
    """Run a checkout's own Dockerfile, unchanged. pip and uv fetch what it tells them to."""
    downloads = cache_root() / "image-downloads"
    downloads.mkdir(parents=True, exist_ok=True)
    authorities = ssl.get_default_verify_paths().cafile or "/etc/ssl/certs/ca-certificates.crt"
    _build(
        archive,
        (_BUILD_BASE, programs.python_root(), "python:3.11-bookworm"),
        (_SLIM_BASE, programs.python_root(), "python:3.11-slim-bookworm"),
        ((source / "deploy/Dockerfile").read_text(), source, name),
        volumes=(f"{downloads}:/root/.cache", f"{authorities}:{_AUTHORITIES}:ro"),
    )


def released_source() -> Path:
    def fill(folder: Path) -> None:
        files = subprocess.check_output(["git", "archive", RELEASED_COMMIT], cwd=REPOSITORY)
        subprocess.run(["tar", "--extract", f"--directory={folder}"], input=files, check=True)

    return cached_folder("released-source", RELEASED_COMMIT, fill)


def released_archive() -> Path:
    def fill(folder: Path) -> None:
        build_headrace(released_source(), RELEASED, folder / "image.tar")

    recipe = RELEASED_COMMIT + _SLIM_BASE + programs.python_root().name
    return cached_folder("released-image", recipe, fill) / "image.tar"


def busybox_archive() -> Path:
    def fill(folder: Path) -> None:
        _build(folder / "image.tar", (_BUSYBOX, programs.busybox().parent, BUSYBOX))

    return cached_folder("busybox-image", _BUSYBOX, fill) / "image.tar"


def _build(archive: Path, *images: tuple[str, Path, str], volumes: tuple[str, ...] = ()) -> None:
    """Each image is a Dockerfile's text, its context and its name. The last is archived."""
    name = images[-1][2]
    print(f"Building {name}", file=sys.stderr)
    settings = programs.buildah().parents[1] / "etc/containers"
    buildah = [
        str(programs.buildah()),
        f"--root={SCRATCH}/images",
        f"--runroot={SCRATCH}/containers",
        "--storage-driver=overlay",
        "--registries-conf=/dev/null",
    ]
    options = ["--quiet", f"--signature-policy={settings / 'policy.json'}"]
    build = [*buildah, "build", *options, "--pull=never", "--isolation=chroot", "--network=host"]
    build += [f"--volume={volume}" for volume in volumes]
    with tempfile.TemporaryDirectory(prefix="dockerfiles-") as folder:
        commands = []
        for index, (text, context, tag) in enumerate(images):
            (dockerfile := Path(folder, str(index))).write_text(text)
            commands.append([*build, f"--file={dockerfile}", f"--tag={tag}", str(context)])
        commands.append([*buildah, "push", *options, name, f"docker-archive:{archive}:{name}"])
        script = " && ".join(map(shlex.join, commands))
        helpers = {"CONTAINERS_HELPER_BINARY_DIR": str(programs.netavark().parent)}
        if run_confined(["sh", "-c", script], helpers, online=True):
            raise RuntimeError(f"{name} was not built")
