"""Groups of rows that are bounded in bytes as well as in number, since a row may hold an image."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

_T = TypeVar("_T")

CHUNK_BYTES = 8 * 2**20


def chunks(items: Iterable[_T], count: int, size: Callable[[_T], int]) -> Iterator[list[_T]]:
    """Lists of up to `count` items. One ends early when their sizes reach `CHUNK_BYTES`."""
    chunk: list[_T] = []
    total = 0
    for item in items:
        chunk.append(item)
        total += size(item)
        if len(chunk) == count or total >= CHUNK_BYTES:
            yield chunk
            chunk, total = [], 0
    if chunk:
        yield chunk


def size_of(value: Any) -> int:
    """Roughly the bytes that a JSON value takes."""
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict | list):
        return sum(map(size_of, value.values() if isinstance(value, dict) else value))
    return 8
