"""Namespaces in which a kubelet can change nothing of the machine, and leave nothing on it."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from testbed.waiting import eventually

SCRATCH = Path("/run/tmp")
"""Inside, where temporary files go. It is in memory, and ends with the namespaces."""

_ID_MAP = "0 0 65536"  # Containers run as users of their own.
# As the first process, the shell collects orphans, and takes every other with it when it ends.
_PREPARE = f"""
set -e
for folder in /run /var/lib /var/log; do mount -t tmpfs -o mode=755 none $folder; done
mount --bind /proc/sys /proc/sys
for folder in /proc/sys $(awk '$2 ~ "^/sys/fs/cgroup" {{print $2}}' /proc/mounts); do
    mount -o remount,bind,ro $folder
done
mkdir -m 1777 {SCRATCH}
TMPDIR={SCRATCH} "$@"
"""


def run_confined(
    command: Sequence[str | Path], env: Mapping[str, str] = {}, *, online: bool = False
) -> int:
    """Return its exit status. Only an image's build is `online`, on the machine's network."""
    namespaces = ["--mount", "--pid", "--uts", "--ipc", *([] if online else ["--net"])]
    words = [
        # Only a process outside can map a range of ids, so the one inside waits for that.
        *("unshare", "--user", "sh", "-c", 'read mapped && exec "$@"', "-"),
        *("setpriv", "--pdeathsig=KILL"),
        *("unshare", *namespaces, "--fork", "--kill-child", "--mount-proc"),
        *("sh", "-c", _PREPARE, "-", *command),
    ]
    with subprocess.Popen(words, stdin=subprocess.PIPE, env={**os.environ, **env}) as child:
        try:
            process, ours = Path(f"/proc/{child.pid}"), Path("/proc/self/ns/user").readlink()
            eventually(lambda: (process / "ns/user").readlink() != ours)
            for name in ("uid_map", "gid_map"):
                (process / name).write_text(_ID_MAP)
            child.communicate(b"\n")
        finally:
            child.kill()
    return child.returncode


def check_confined() -> None:
    """Call it before making a network device or starting a kubelet."""
    if not (
        Path("/proc/self/uid_map").read_text().split() == _ID_MAP.split()
        and os.statvfs("/proc/sys").f_flag & os.ST_RDONLY
        and SCRATCH.is_dir()
        # Nothing is routed before the cluster's bridge is made.
        and len(Path("/proc/self/net/route").read_text().splitlines()) <= 1
    ):
        raise RuntimeError("a kubelet runs only confined: use `python -m testbed.cluster`")
