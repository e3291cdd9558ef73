"""An output file that one process holds, and that is not touched until there is work for it."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path
from typing import BinaryIO

from llamaloom.host.locks import busy, hold

_SYNC_SECONDS = 5.0


class OutputFile:
    """A locked file to which whole records are appended. The lock dies with the process."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._unused = not os.path.lexists(path)
        self._file = path.open("a+b", buffering=0)
        self._synced = time.monotonic()
        if not hold(self._file.fileno(), path):
            self._file.close()
            raise busy(path)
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
