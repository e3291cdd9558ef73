"""Reads rows from a Ray Data batch and adds columns to it, whatever its `batch_format`."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from llamaloom.bulk.rows import Row, describe_columns, find_column
from llamaloom.errors import InputError


def read_rows(batch: Any, wanted: Iterable[str], added: Iterable[str]) -> list[Row]:
    """The `wanted` cells of each row. The batch must have none of the columns to be `added`."""
    one_row = isinstance(batch, Mapping) and any(map(np.isscalar, batch.values()))
    if one_row or not isinstance(batch, Mapping | pa.Table | pd.DataFrame):
        raise InputError(f"Expected columns, not {batch!r:.80}. Use map_batches.")
    names = list(batch.column_names if isinstance(batch, pa.Table) else batch)
    if taken := [name for name in added if name in names]:
        raise InputError(f"The data already has a column {taken[0]!r}. Pass another output=.")
    columns = {}
    for column in wanted:
        name = find_column(column, names)
        if name is None:
            raise InputError(
                f"The data has no column {column!r}. It has {describe_columns(names)}."
            )
        cells = batch[name]
        if isinstance(cells, np.ndarray) and cells.dtype.kind == "M":
            cells = pd.Series(cells)
        columns[name] = cells.to_pylist() if isinstance(batch, pa.Table) else list(cells)
    rows = zip(*columns.values(), strict=True)
    return [_row(index, dict(zip(columns, cells, strict=True))) for index, cells in enumerate(rows)]


def text_column(texts: Sequence[str | None]) -> Any:
    """A typed column. Left to guess, Ray would give a batch of only nulls another schema."""
    return pa.array(texts, pa.string())


def with_columns(batch: Any, columns: Mapping[str, Any]) -> Any:
    """A new batch with `columns` after its own. Each is an Arrow array."""
    columns = {**_untyped_texts(batch), **columns}
    if isinstance(batch, Mapping):
        return {**batch, **columns}
    if isinstance(batch, pd.DataFrame):
        return batch.assign(**{n: pd.arrays.ArrowExtensionArray(c) for n, c in columns.items()})
    for name, column in columns.items():
        if name in batch.column_names:
            batch = batch.set_column(batch.column_names.index(name), name, column)
        else:
            batch = batch.append_column(name, column)
    return batch


def _untyped_texts(batch: Any) -> dict[str, Any]:
    """Typed copies of the text columns that an earlier stage added, where they hold only nulls.

    NumPy has no type for such a column, so Ray would make it a column of type null in this block
    and of strings in the next.
    """
    names = set(batch.column_names if isinstance(batch, pa.Table) else batch)
    texts = []
    for name in names:
        if f"{name}_error" in names:
            texts.append(f"{name}_error")
            if f"{name}_finish_reason" in names:
                texts += [name, f"{name}_finish_reason"]
    return {
        name: text_column([None] * len(batch[name])) for name in texts if _is_untyped(batch[name])
    }


def _is_untyped(cells: Any) -> bool:
    if isinstance(cells, pa.Array | pa.ChunkedArray):
        return bool(cells.type == pa.null())
    kind = str(getattr(cells, "dtype", "object"))
    return kind in ("object", "null[pyarrow]") and bool(np.all(pd.isna(cells)))


def _row(index: int, cells: Mapping[str, Any]) -> Row:
    try:
        return Row(index, {name: _text(cell) for name, cell in cells.items()})
    except UnicodeDecodeError as error:
        return Row(index, "", f"A cell holds bytes that are not UTF-8, at byte {error.start:,}.")


def _text(cell: Any) -> str | None:
    if pd.api.types.is_scalar(cell) and pd.isna(cell):
        return None
    plain = _plain(cell)
    if isinstance(plain, str):
        return plain
    return json.dumps(plain, ensure_ascii=False, default=_plain)


def _plain(cell: Any) -> Any:
    if isinstance(cell, np.ndarray | np.generic):
        return _plain(cell.tolist())
    if isinstance(cell, bytes):
        return cell.decode()
    return cell if isinstance(cell, int | float | list | tuple | dict | None) else str(cell)
