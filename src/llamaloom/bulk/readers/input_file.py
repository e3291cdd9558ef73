"""An input file that is read several times, and must be the same each time."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable, Iterator
from typing import IO, Any, TypeVar

from llamaloom.errors import StateError

_T = TypeVar("_T")


class ChangedInputError(StateError):
    """The input was saved again while a job read it."""


def unchanged(
    items: Iterable[_T], file: IO[Any], before: os.stat_result | None, name: str
) -> Iterator[_T]:
    """The `items` that are read from `file`, for as long as it is as it was `before`."""
    if not before or not stat.S_ISREG(before.st_mode):
        yield from items
        return

    def check() -> None:
        now = os.fstat(file.fileno())
        if (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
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
