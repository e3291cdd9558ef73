"""How many threads this process can really run at once."""

from __future__ import annotations

import os
from pathlib import Path

from llamaloom.host import cgroups


def usable_cpus(*, root: Path = Path("/")) -> int:
    """The physical cores that affinity allows, within any cgroup quota rounded down; at least 1.

    `root` is where /proc and /sys are found.
    """
    return max(1, int(min(_allowed_cores(root), cgroups.cpu_quota(root))))


def _allowed_cores(root: Path) -> int:
    if not hasattr(os, "sched_getaffinity"):
        import psutil

        return psutil.cpu_count(logical=False) or os.cpu_count() or 1
    # Hyperthreads share a core's arithmetic units, which one llama.cpp thread already fills.
    return len({_core_of(cpu, root) for cpu in os.sched_getaffinity(0)})


def _core_of(cpu: int, root: Path) -> str:
    try:
        return (root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
    except OSError:
        return f"cpu{cpu}"
