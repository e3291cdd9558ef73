"""The work that `embed` and `rerank` do for each row."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from llamaloom.bulk.chunks import chunks, size_of
from llamaloom.bulk.jobs.generate import Record, row_record
from llamaloom.bulk.rows import Row
from llamaloom.errors import ContextOverflowError, InputError

CHUNK_ROWS = 256
"""Rows encoded together: enough to pack batches well, and few to lose when a job is killed."""

Encode = Callable[[list[str]], Sequence[dict[str, Any]]]


def encode_rows(rows: Iterable[Row], column: str, encode: Encode) -> Iterator[Record]:
    """One record for each row, in order. `encode` gives the fields for each of its texts."""
    for chunk in chunks(rows, CHUNK_ROWS, lambda row: size_of(row.data)):
        yield from _encode_chunk(chunk, column, encode)


def best_first(records: Iterable[Record], top: int | None) -> list[Record]:
    """The `top` scored records, or all of them and then those that failed."""
    if top is not None:
        return heapq.nsmallest(top, (r for r in records if "error" not in r), key=_rank)
    return sorted(records, key=_rank)


def _rank(record: Record) -> tuple[bool, float]:
    return "error" in record, -record.get("logit", 0.0)


def _encode_chunk(rows: list[Row], column: str, encode: Encode) -> list[Record]:
    """Inputs are checked before any is computed, so halving finds the bad ones cheaply."""
    try:
        outcomes = encode([row.cell(column) for row in rows])
    except (InputError, ContextOverflowError) as error:
        if len(rows) == 1:
            return [row_record(rows[0], error=str(error).replace("truncate=True", "--truncate"))]
        halves = rows[: len(rows) // 2], rows[len(rows) // 2 :]
        return [record for half in halves for record in _encode_chunk(half, column, encode)]
    return [row_record(row, **outcome) for row, outcome in zip(rows, outcomes, strict=True)]
