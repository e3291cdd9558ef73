"""An output file that one process holds, and that is not touched until there is work for it."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from pathlib import Path
from typing import BinaryIO

from llamaloom.errors import StateError

_SYNC_SECONDS = 5.0


class OutputFile:
    """A locked file to which whole records are appended. The lock dies with the process."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._unused = not os.path.lexists(path)
        self._file = path.open("a+b", buffering=0)
        self._synced = time.monotonic()
        try:
            _lock(self._file.fileno())
            # A run that gave up may have removed the file between our open and our lock.
            if not os.path.samestat(os.fstat(self._file.fileno()), path.stat()):
                raise BlockingIOError
        except (BlockingIOError, PermissionError, FileNotFoundError):
            self._file.close()
            raise StateError(
                f"Another run is writing {path}. Wait for it to end, or stop it."
            ) from None
        self.size = os.fstat(self._file.fileno()).st_size

    def reader(self) -> BinaryIO:
        """A new handle for reading what is already there."""
        return self.path.open("rb")

    def keep(self, size: int) -> None:
        """Start writing, after the first `size` bytes."""
        self._unused = False
        self._file.truncate(size)
        os.fsync(self._file.fileno())
        self.size = size

    def append(self, record: bytes) -> None:
        """Add all of `record` or, if the disk fills, none of it."""
        try:
            rest = memoryview(record)
            while rest:
                rest = rest[self._file.write(rest) :]
        except BaseException:
            with contextlib.suppress(OSError):
                self._file.truncate(self.size)
            raise
        self.size += len(record)
        if time.monotonic() - self._synced > _SYNC_SECONDS:
            os.fsync(self._file.fileno())
            self._synced = time.monotonic()

    def close(self) -> None:
        """Flush and unlock. A file that this run made and never used is removed."""
        if self._file.closed:
            return
        with self._file:
            if self._unused and not self.size:
                with contextlib.suppress(OSError):
                    self.path.unlink()
            else:
                os.fsync(self._file.fileno())


if sys.platform == "win32":
    import msvcrt

    def _lock(descriptor: int) -> None:
        # Windows locks also block readers, so lock a byte that no output reaches.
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
            # Some network file systems have no locks, and the job can still run there.
            return
