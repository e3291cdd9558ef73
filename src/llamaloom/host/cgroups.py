"""The CPU and memory limits that Linux control groups (v1 and v2) put on this process."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def cpu_quota(root: Path) -> float:
    """The CPUs' worth of time that the strictest group allows, or infinity."""
    quota = math.inf
    for group in _groups("cpu", root):
        words = _words(group / "cpu.max") or [
            *_words(group / "cpu.cfs_quota_us"),
            *_words(group / "cpu.cfs_period_us"),
        ]
        if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
            quota = min(quota, int(words[0]) / int(words[1]))
    return quota


def memory_headroom(root: Path) -> float:
    """The bytes left under the strictest group's limit, or infinity."""
    headroom = math.inf
    for group in _groups("memory", root):
        limit = _number(group / "memory.max", group / "memory.limit_in_bytes")
        if limit is None:
            continue
        used = _number(group / "memory.current", group / "memory.usage_in_bytes") or 0
        words = _words(group / "memory.stat")
        stats = dict(zip(words[::2], words[1::2], strict=False))
        # Usage counts cached files, which the kernel gives back before it kills anything.
        cached = sum(
            int(stats.get(f"total_{key}", stats.get(key, 0)))
            for key in ("active_file", "inactive_file")
        )
        headroom = min(headroom, max(limit - max(used - cached, 0), 0))
    return headroom


def _groups(controller: str, root: Path) -> Iterator[Path]:
    """The folders of this process's group and its ancestors, whose limits all apply."""
    mounts = root / "sys/fs/cgroup"
    for line in _text(root / "proc/self/cgroup").splitlines():
        controllers, _, name = line.partition(":")[2].partition(":")
        if not controllers:
            bases = [mounts]
        elif controller in controllers.split(","):
            bases = [mounts / controllers, mounts / controller]
        else:
            continue
        # A container may be told the host's name for its group and have it mounted at the base.
        group = PurePosixPath(name.lstrip("/"))
        yield from (base / each for base in bases for each in (group, *group.parents))


def _number(*paths: Path) -> int | None:
    return next((int(word) for path in paths for word in _words(path) if word.isdecimal()), None)


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
