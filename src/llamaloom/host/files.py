"""Where the cache lies, and how a file gets into it whole or not at all."""

from __future__ import annotations

import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from llamaloom.errors import ModelError
from llamaloom.host.sizes import format_bytes


def cache_root() -> Path:
    """The folder that holds this version of the cache's layout."""
    chosen = os.environ.get("LLAMALOOM_CACHE")
    return (Path(chosen).expanduser() if chosen else _user_cache() / "llamaloom").absolute() / "v1"


def _user_cache() -> Path:
    variable = "LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME"
    return Path(os.environ.get(variable) or Path.home() / ".cache")


def stamp(path: Path) -> str:
    """Text that changes when the file is written."""
    status = path.stat()
    return f"{status.st_size}:{status.st_mtime_ns}"


@contextmanager
def written_atomically(path: Path) -> Iterator[Path]:
    """Yield a `.tmp` path to write, which takes the place of `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{uuid.uuid4().hex}.tmp")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def require_space(folder: Path, needed: int, purpose: str) -> None:
    """Fail before long work that the disk has no room for."""
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise ModelError(
            f"{purpose} needs {format_bytes(needed)}, but {folder} has {format_bytes(free)} free.",
            remedy="Make room, or set LLAMALOOM_CACHE to a folder on another disk.",
        )
