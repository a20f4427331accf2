"""The machine that a benchmark runs on, and what processes use of it."""

import os
import platform
import subprocess
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

import psutil

from testbed import programs


def describe_host() -> dict[str, str]:
    memory_gib = psutil.virtual_memory().total / 2**30
    return {
        "hardware": f"{len(os.sched_getaffinity(0))} cores of {_cpu_model()}, {memory_gib:.0f} GiB",
        "system": f"{platform.system()} {platform.release()}, Python {platform.python_version()}",
    }


def describe() -> dict[str, str]:
    kubernetes = subprocess.check_output([programs.kube_scheduler(), "--version"], text=True)
    return describe_host() | {
        "software": (
            f"Headrace {version('headrace')}, {kubernetes.strip()}, Kafka {programs.KAFKA_VERSION}"
        ),
    }


def cpu_seconds(pids: Iterable[int]) -> float:
    times = (psutil.Process(pid).cpu_times() for pid in pids)
    return sum(t.user + t.system + t.children_user + t.children_system for t in times)


def resident_mib(pids: Iterable[int]) -> float:
    return sum(psutil.Process(pid).memory_info().rss for pid in pids) / 2**20


def busy_seconds() -> float:
    """CPU time of everything on the machine, and what a hypervisor took from it."""
    t = psutil.cpu_times()
    return t.user + t.nice + t.system + t.irq + t.softirq + t.steal


def _cpu_model() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()
