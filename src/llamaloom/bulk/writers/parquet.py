"""Writes Parquet, a group of rows at a time."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from llamaloom.bulk.chunks import chunks, size_of
from llamaloom.bulk.readers.parquet import batches, schema_of
from llamaloom.bulk.readers.reader import Source
from llamaloom.bulk.writers.layout import Column, Kind, as_text

_CHUNK_ROWS = 256
_GROUP_BYTES = 16 * 2**20
_TYPES = {
    "boolean": pa.bool_(),
    "integer": pa.int64(),
    "long": pa.int64(),
    "number": pa.float64(),
    "vector": pa.list_(pa.float32()),
}


def write_parquet(
    path: Path,
    columns: Sequence[Column],
    records: Iterable[Mapping[str, Any]],
    original: Source | None,
) -> None:
    """Write a row for each record. If the input is the Parquet file `original`, its columns are
    copied from there, and so keep their types.

    `records` are in the input's order, or are a list.
    """
    fields = [pa.field(column.name, _type(column.kind)) for column in columns]
    if original:
        (copied,) = original.read(lambda stream: [schema_of(stream, original.name)])
        columns = [column for column in columns if column.key != "input"]
        fields = [*copied, *fields[len(fields) - len(columns) :]]
    schema = pa.schema(fields)
    picker = _Picker(original) if original else None
    if picker and isinstance(records, list):
        picker.hold(sorted(record["index"] for record in records))
    group, size = [], 0
    with path.open("wb") as file, pq.ParquetWriter(file, schema) as writer:
        for chunk in chunks(records, _CHUNK_ROWS, lambda record: size_of(record["input"])):
            arrays = picker.rows([record["index"] for record in chunk]).columns if picker else []
            for column in columns:
                cells = [_fitted(column.cell(record), column.kind) for record in chunk]
                arrays.append(pa.array(cells, _type(column.kind)))
            group.append(pa.Table.from_arrays(arrays, schema=schema))
            size += group[-1].nbytes
            if size >= _GROUP_BYTES:
                writer.write_table(pa.concat_tables(group))
                group, size = [], 0
        if group:
            writer.write_table(pa.concat_tables(group))


class _Picker:
    """Takes rows from a Parquet file by their positions, in one pass."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._rest = self._each()
        self._held: dict[int, Any] = {}

    def hold(self, indexes: Iterable[int]) -> None:
        """Keep these rows, so that they can be asked for in any order."""
        self._held = {index: _copy(self._next(index)) for index in indexes}

    def rows(self, indexes: Iterable[int]) -> Any:
        """A table of these rows."""
        rows = [self._held.pop(index) if self._held else self._next(index) for index in indexes]
        return pa.Table.from_batches(rows).combine_chunks()

    def _next(self, wanted: int) -> Any:
        return next(batch.slice(place, 1) for index, batch, place in self._rest if index == wanted)

    def _each(self) -> Iterator[tuple[int, Any, int]]:
        indexes = itertools.count()
        for batch in self._source.read(lambda stream: batches(stream, self._source.name)):
            yield from ((next(indexes), batch, place) for place in range(batch.num_rows))


def _copy(batch: Any) -> Any:
    """`batch` in memory of its own. A slice would keep all of the rows around it."""
    return pa.RecordBatch.from_arrays(
        [pa.concat_arrays([each]) for each in batch.columns], schema=batch.schema
    )


def _type(kind: Kind) -> Any:
    if isinstance(kind, list):
        return pa.list_(_type(kind[0]))
    if isinstance(kind, dict):
        # Parquet has no type for an object without fields.
        return (
            pa.struct({name: _type(each) for name, each in kind.items()}) if kind else pa.string()
        )
    return _TYPES.get(kind or "", pa.string())


def _fitted(value: Any, kind: Kind) -> Any:
    """`value` as `_type(kind)` holds it."""
    if value is None or (value == "" and kind not in ("string", "json", None)):
        return None
    if isinstance(kind, list):
        return [_fitted(each, kind[0]) for each in value]
    if isinstance(kind, dict) and kind:
        return {name: _fitted(each, kind[name]) for name, each in value.items()}
    if isinstance(kind, str) and kind in _TYPES:
        return value
    return as_text(value).encode("utf-8", "backslashreplace")
