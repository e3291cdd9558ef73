"""Writes an Excel workbook, a row at a time. Text is never taken for a formula, link or number."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import xlsxwriter

from llamaloom.bulk.writers.layout import MAX_COLUMNS, Column, as_text
from llamaloom.errors import InputError

SHEET_ROWS = 1_048_575
"""The rows that fit under a header."""
_CELL_UNITS = 32_767
_LARGEST_EXACT = 10**15 - 1
_COLUMN_WIDTH = 24


def write_workbook(
    path: Path, columns: Sequence[Column], records: Callable[[], Iterable[Mapping[str, Any]]]
) -> None:
    """Rows past a sheet's end go on in the next sheet, and a long text in the next columns."""
    widths = [len(_cells(column.name)) or 1 for column in columns]
    for record in records():
        cells = (_cells(column.cell(record)) for column in columns)
        widths = list(map(max, widths, map(len, cells)))
    if sum(widths) > MAX_COLUMNS:
        raise InputError(
            f"The rows need {sum(widths):,} columns, but a sheet has {MAX_COLUMNS:,}.",
            remedy="Write Parquet or JSON Lines instead.",
        )
    header = list(_header(columns, widths))
    # The sheets are built in files, and the system's folder for those may lie in memory.
    scratch = tempfile.TemporaryDirectory(dir=path.parent, ignore_cleanup_errors=True)
    with scratch as folder, path.open("wb") as file:
        options = {"constant_memory": True, "use_zip64": True, "tmpdir": folder}
        book = xlsxwriter.Workbook(file, options)
        sheet, row = _new_sheet(book, header), 0
        for record in records():
            if row == SHEET_ROWS:
                sheet, row = _new_sheet(book, header), 0
            row, start = row + 1, 0
            for column, width in zip(columns, widths, strict=True):
                for place, cell in enumerate(_cells(column.cell(record)), start):
                    (sheet.write_string if isinstance(cell, str) else sheet.write)(row, place, cell)
                start += width
        try:
            book.close()
        except xlsxwriter.exceptions.FileCreateError as error:
            # It wraps the OSError.
            raise error.args[0] from None


def _new_sheet(book: Any, header: Sequence[str]) -> Any:
    sheet, bold = book.add_worksheet(), book.add_format({"bold": True})
    sheet.freeze_panes(1, 0)
    sheet.set_column(0, len(header) - 1, _COLUMN_WIDTH)
    for place, name in enumerate(header):
        sheet.write_string(0, place, name, bold)
    return sheet


def _header(columns: Sequence[Column], widths: Sequence[int]) -> Iterator[str]:
    for column, width in zip(columns, widths, strict=True):
        names = _cells(column.name) or [""]
        yield from names
        yield from (f"{column.name[:100]} ({n + 1})" for n in range(len(names), width))


def _cells(value: Any) -> list[Any]:
    """The cells that hold `value`. An integer that Excel would round is text."""
    if value is None:
        return []
    if isinstance(value, float) or (isinstance(value, int) and abs(value) <= _LARGEST_EXACT):
        return [value]
    text, start, cells = as_text(value).encode(errors="backslashreplace").decode(), 0, []
    while start < len(text):
        # Excel counts UTF-16 units. Half of a pair is left for the next cell.
        units = text[start : start + _CELL_UNITS].encode("utf-16-le")[: 2 * _CELL_UNITS]
        cells.append(units.decode("utf-16-le", "ignore"))
        start += len(cells[-1])
    return cells
