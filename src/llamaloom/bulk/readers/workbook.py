"""Rows from a sheet of a workbook, as calamine reads it."""

from __future__ import annotations

import datetime
import itertools
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, BinaryIO

from llamaloom.bulk.readers import delimited
from llamaloom.bulk.readers.text_lines import Line
from llamaloom.bulk.rows import Row, describe_columns, find_column
from llamaloom.errors import InputError
from llamaloom.host import extras

_Cells = tuple[int, list[Any]]
# For the row in which merged cells begin: each one's place in the row, and its last row.
_Merged = dict[int, dict[int, int]]


def read_workbook(
    stream: BinaryIO,
    columns: Sequence[str],
    *,
    name: str,
    sheet: str | None,
    note: Callable[[str], None],
    fill_merged: bool = True,
) -> Iterator[Row]:
    """The rows of `sheet`, or else of the first visible sheet that has `columns`.

    Without `fill_merged`, a cell that is merged over several rows is empty in all but the first.
    """
    if sys.version_info < (3, 11):
        raise extras.MissingExtraError(
            f"{name} is a workbook, which needs Python 3.11 or later.", remedy="Save it as CSV."
        )
    extras.require("tables", "python_calamine")
    import python_calamine as calamine

    try:
        book = calamine.CalamineWorkbook.from_filelike(stream)
        titles = _titles(book, sheet, name)
        refusals = []
        for title in titles:
            found, merged = _loaded(book, title, with_merged=fill_merged)
            rows = _numbered(found)
            sample = list(itertools.islice(rows, delimited.SAMPLE_LINES))
            lines = [_as_csv(number, cells) for number, cells in sample]
            if header := delimited.find_header(lines, columns, ","):
                if len(titles) > 1:
                    note(f"The sheet {title!r} of {name} is read. Pass --sheet for another.")
                if header.first > sample[0][0]:
                    note(
                        f"The header of {name} is on row {header.first}; what is above is skipped."
                    )
                body = _body(header, itertools.chain(sample, rows), note)
                yield from _named(header, _filled(body, merged), columns)
                return
            if sample:
                refusals.append(delimited.missing_header(lines, columns, ",", f"{name} ({title})"))
        if refusals:
            raise refusals[0]
    except BaseException as error:
        # A panic in Rust arrives as a BaseException of a class that cannot be imported.
        if (
            not isinstance(error, calamine.CalamineError)
            and type(error).__name__ != "PanicException"
        ):
            raise
        raise InputError(
            f"{name} cannot be read as a workbook: {error!s:.200}.",
            remedy="Save it again, with no password and no stray cell far from the table.",
        ) from None


def _titles(book: Any, wanted: str | None, name: str) -> list[str]:
    from python_calamine import SheetTypeEnum, SheetVisibleEnum

    sheets = [sheet for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    if wanted is None:
        return [sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible]
    titles = [sheet.name for sheet in sheets]
    if title := find_column(wanted, titles):
        return [title]
    raise InputError(f"{name} has no sheet {wanted!r}. It has {describe_columns(titles)}.")


def _loaded(book: Any, title: str, *, with_merged: bool) -> tuple[Any, _Merged]:
    from python_calamine import MergedCellsNotSupported

    try:
        sheet = book.get_sheet_by_name(title, load_merged_cells=with_merged)
    except MergedCellsNotSupported:
        return _loaded(book, title, with_merged=False)
    merged: _Merged = {}
    if with_merged and sheet.start:
        for (top, left), (bottom, _) in sheet.merged_cell_ranges:
            # A row's cells begin at the first column that is in use.
            merged.setdefault(top + 1, {})[left - sheet.start[1]] = bottom + 1
    return sheet, merged


def _numbered(sheet: Any) -> Iterator[_Cells]:
    """The rows that have something in them."""
    for number, cells in enumerate(sheet.iter_rows(), start=1):
        if any(not isinstance(cell, str) or (cell and cell.strip()) for cell in cells):
            yield number, list(map(_plain, cells))


def _plain(cell: Any) -> Any:
    if isinstance(cell, float):
        # A spreadsheet shows 15 digits, and has no type for whole numbers.
        shown = float(f"{cell:.15g}")
        if not math.isfinite(shown):
            return None
        return int(cell) if cell.is_integer() and abs(cell) <= 2**53 else shown
    return (
        str(cell) if isinstance(cell, datetime.date | datetime.time | datetime.timedelta) else cell
    )


def _as_csv(number: int, cells: list[Any]) -> Line:
    return Line(number, ",".join('"' + str(cell).replace('"', '""') + '"' for cell in cells))


def _body(
    header: delimited.Header, rows: Iterable[_Cells], note: Callable[[str], None]
) -> Iterator[_Cells]:
    for number, cells in rows:
        if number <= header.last:
            continue
        if header.width > 1 and tuple(cells) == header.cells:
            note(f"Line {number} repeats the header and is skipped.")
            continue
        yield number, cells


def _filled(rows: Iterable[_Cells], merged: _Merged) -> Iterator[list[Any]]:
    """The rows, with a merged cell's value in each one that the cell spans."""
    spanning: dict[int, tuple[int, Any]] = {}
    for number, cells in rows:
        for place, last in merged.get(number, {}).items():
            if 0 <= place < len(cells):
                spanning[place] = last, cells[place]
        for place, (last, value) in spanning.items():
            if number <= last:
                cells[place] = value
        yield cells


def _named(
    header: delimited.Header, rows: Iterable[list[Any]], columns: Sequence[str]
) -> Iterator[Row]:
    names = delimited.distinct_names(header, columns)
    for index, cells in enumerate(rows):
        named = zip(names, cells, header.names, strict=False)
        yield Row(index, {name: cell for name, cell, has in named if has or cell != ""})
