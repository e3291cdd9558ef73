"""An input file that is read several times, and must be the same each time."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable, Iterator
from typing import IO, Any, TypeVar

from llamaloom.errors import StateError

_T = TypeVar("_T")

Version = tuple[int, int]


class ChangedInputError(StateError):
    """The input was saved again while a job read it."""


def version_of(status: os.stat_result) -> Version | None:
    """What changes when a file is written. None for a pipe or a device."""
    return (status.st_size, status.st_mtime_ns) if stat.S_ISREG(status.st_mode) else None


def unchanged(
    items: Iterable[_T], file: IO[Any], version: Version | None, name: str
) -> Iterator[_T]:
    """The `items` that are read from `file`, for as long as it is at `version`."""

    def check() -> None:
        if version and version_of(os.fstat(file.fileno())) != version:
            raise ChangedInputError(f"{name} changed while the job read it.")

    try:
        for item in items:
            check()
            yield item
    except Exception:
        # A file that is half written looks damaged, but that is not the cause.
        check()
        raise
    check()
