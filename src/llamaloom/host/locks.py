"""Locks on open files, which end with the process that holds them."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from llamaloom.errors import StateError


def hold(descriptor: int, path: Path) -> bool:
    """Lock the open file at `path`. False if another writer has it, or has just removed it."""
    try:
        _lock(descriptor)
    except (BlockingIOError, PermissionError):
        return False
    return is_at(descriptor, path)


def is_at(descriptor: int, path: Path) -> bool:
    """Whether `path` still names the open file."""
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def busy(path: Path) -> StateError:
    """The error for a file that another writer has."""
    return StateError(f"Another run is writing {path}.", remedy="Wait for it to end, or stop it.")


if sys.platform == "win32":
    import msvcrt

    def _lock(descriptor: int) -> None:
        # Windows locks also block readers, so lock a byte that no file reaches.
        os.lseek(descriptor, 2**60, os.SEEK_SET)
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)

else:
    import fcntl

    def _lock(descriptor: int) -> None:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise
        except OSError:
            # Some network file systems have no locks, and files can still be written there.
            return
