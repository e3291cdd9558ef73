"""Writes CSV and TSV that a spreadsheet opens with its text intact, and runs nothing from."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from llamaloom.bulk.writers.layout import Column, as_text

# Some spreadsheets trim a cell first, and some take the full-width forms as the plain ones.
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r" *[+-]?(?:\d[\d,.]*|[.,]\d+)(?:[eE][+-]?\d+)?%? *", re.ASCII)


def write_delimited(
    path: Path, columns: Sequence[Column], records: Iterable[Mapping[str, Any]], delimiter: str
) -> None:
    """Write a header, and a row for each record."""
    # Without the mark, Excel reads UTF-8 as the system's older encoding.
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerow(_inert(column.name) for column in columns)
        for record in records:
            writer.writerow(_inert(column.cell(record)) for column in columns)


def _inert(value: Any) -> str:
    # Readers drop a NUL or stop at it, so it could hide a formula's start.
    text = "" if value is None else as_text(value).replace("\0", "\ufffd")
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
