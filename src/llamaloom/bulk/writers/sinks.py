"""Where a job's records go: a journal, a stream, or a NumPy file."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO, Protocol

import numpy as np

from llamaloom.bulk.journal import encode_record
from llamaloom.bulk.rows import Row


class Sink(Protocol):
    """`start` returns the rows still to do, and `write` takes the record for each."""

    finished: int
    failed: int

    def start(
        self, settings: Mapping[str, Any], rows: Iterable[Row], *, digest: str | None
    ) -> Iterator[Row]: ...

    def write(self, record: Mapping[str, Any]) -> bool: ...


class Stream:
    """JSON Lines that cannot be resumed, each flushed as it is written."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self.finished = self.failed = 0

    def start(
        self, settings: Mapping[str, Any], rows: Iterable[Row], *, digest: str | None
    ) -> Iterator[Row]:
        return iter(rows)

    def write(self, record: Mapping[str, Any]) -> bool:
        self._stream.write(self._encode(record))
        self._stream.flush()
        self.finished += 1
        self.failed += "error" in record
        return True

    def _encode(self, record: Mapping[str, Any]) -> bytes:
        return encode_record(record)


class Matrix(Stream):
    """A .npy file, written a row at a time. A failed row is NaN, so that row numbers hold."""

    def __init__(self, stream: BinaryIO, width: int) -> None:
        super().__init__(stream)
        self._width = width
        # Without its header, a file that was cut off cannot be mistaken for a whole one.
        self.finish()
        size = stream.tell()
        stream.seek(0)
        stream.write(bytes(size))

    def finish(self) -> None:
        """Write the header, whose size NumPy keeps the same for any number of rows."""
        fields = {"descr": "<f4", "fortran_order": False, "shape": (self.finished, self._width)}
        self._stream.seek(0)
        np.lib.format.write_array_header_1_0(self._stream, fields)

    def _encode(self, record: Mapping[str, Any]) -> bytes:
        return np.asarray(record.get("embedding", [np.nan] * self._width), "<f4").tobytes()
