"""Rows from a file or standard input, read lazily in whichever format they come."""

from __future__ import annotations

import contextlib
import hashlib
import io
import itertools
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, Literal, TypeVar, cast

from llamaloom.bulk.readers import delimited, migration
from llamaloom.bulk.readers.input_file import unchanged
from llamaloom.bulk.readers.json_array import array_items
from llamaloom.bulk.readers.json_text import parse_json
from llamaloom.bulk.readers.text_lines import PIECE, Line, read_pieces, whole_lines
from llamaloom.bulk.readers.workbook import read_workbook
from llamaloom.bulk.rows import TEXT_COLUMN, Row, describe_columns, find_column
from llamaloom.errors import InputError
from llamaloom.host import extras

_T = TypeVar("_T")
Format = Literal["jsonl", "json", "csv", "tsv", "lines"]

_FENCE = re.compile(r"```\w*\s*")
_SUFFIXES: dict[str, Format] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
}
_PARQUET = b"PAR1\x15"
# A ZIP archive, and the container of Excel's older format.
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


@dataclass(frozen=True)
class Survey:
    """What one pass over a file found. The digest is of its rows, not of how they were saved.

    A pass that a limit ended has no digest.
    """

    rows: int
    digest: str | None


@dataclass(frozen=True, kw_only=True)
class Source:
    """Where rows come from. `path` is None for standard input; `columns` are those needed."""

    path: Path | None
    columns: tuple[str, ...]
    format: Format | None = None
    encoding: str | None = None
    sheet: str | None = None
    for_old_job: bool = False
    """Whether to read it as an earlier release did, to resume a job that it began."""
    status: os.stat_result | None = None
    """The file as it was when the source was made. No other version of it is read."""

    def __post_init__(self) -> None:
        if not all(column.strip() for column in self.columns):
            raise InputError("A column's name is empty. Name one, such as 'text'.")
        if self.status is None:
            with contextlib.suppress(OSError):
                status = self.path.stat() if self.path else os.fstat(sys.stdin.fileno())
                object.__setattr__(self, "status", status)

    @property
    def name(self) -> str:
        """What to call the source in a message."""
        return str(self.path) if self.path else "standard input"

    @property
    def is_parquet(self) -> bool:
        """Whether the source is a Parquet file, whatever its name."""
        return self._magic().startswith(_PARQUET)

    def rows(self, *, note: Callable[[str], None] = lambda _: None) -> Iterator[Row]:
        """Read the rows. `note` hears of every guess made and every line skipped."""
        return self.read(lambda stream: self._rows(stream, note))

    def read(self, reader: Callable[[BinaryIO], Iterable[_T]]) -> Iterator[_T]:
        """What `reader` finds in the source. Raises `ChangedInputError` if it is saved again."""
        with (
            self.path.open("rb") if self.path else contextlib.nullcontext(sys.stdin.buffer) as file
        ):
            yield from unchanged(reader(file), file, self.status, self.name)

    def _rows(self, stream: BinaryIO, note: Callable[[str], None]) -> Iterator[Row]:
        if self._magic().startswith(_WORKBOOKS):
            yield from read_workbook(
                stream,
                self.columns,
                name=self.name,
                sheet=self.sheet,
                note=note,
                fill_merged=not self.for_old_job,
            )
        elif self.sheet is not None:
            raise InputError(f"--sheet is for a workbook, which {self.name} is not.")
        elif self.is_parquet:
            extras.require("tables", "pyarrow")
            from llamaloom.bulk.readers.parquet import read_parquet

            yield from read_parquet(
                stream, self.columns, name=self.name, wrap_int96=self.for_old_job
            )
        else:
            yield from self.parse(cast(io.BufferedIOBase, stream), note=note)

    def survey(
        self, *, limit: int | None = None, note: Callable[[str], None] = lambda _: None
    ) -> Survey | None:
        """Count and check the rows before any work. None for a pipe, which is read only once."""
        if self.path is None or (self.path.exists() and not self.path.is_file()):
            return None
        digest = hashlib.sha256()
        count = bad = empty = 0
        first_error = None
        for row in itertools.islice(self.rows(note=note), limit):
            count += 1
            digest.update(json.dumps(row.data, sort_keys=True).encode() + b"\n")
            try:
                empty += not "".join(map(row.cell, self.columns)).strip()
            except InputError as error:
                bad += 1
                first_error = first_error or f"Row {row.index}: {error}"
        if count and bad == count:
            raise InputError(f"No row of {self.name} can be used. {first_error}")
        if not count:
            note(f"{self.name} has no rows.")
        if bad:
            note(f"{bad:,} of {count:,} rows cannot be used. The first: {first_error}")
        if empty:
            note(f"{empty:,} of {count:,} rows have nothing in {describe_columns(self.columns)}.")
        return Survey(count, None if count == limit else digest.hexdigest())

    def readings(self) -> Iterator[Source]:
        """This source, then the other ways in which an earlier run may have read its file."""
        yield self
        if self._magic().startswith((_PARQUET, *_WORKBOOKS)):
            yield replace(self, for_old_job=True)
        elif self._magic() and not self.encoding:
            is_plain = all(map(migration.is_utf8, self.read(iter)))
            for encoding in () if is_plain else migration.ENCODINGS:
                yield replace(self, encoding=encoding, for_old_job=True)

    def parse(self, stream: io.BufferedIOBase, *, note: Callable[[str], None]) -> Iterator[Row]:
        """The rows in `stream`, which holds this source's bytes, if they are text."""
        suffix = self.path.suffix.lower() if self.path else ""
        kind = self.format or _SUFFIXES.get(suffix)
        if self.for_old_job and self.encoding:
            pieces = migration.read_line_by_line(stream, self.encoding)
        else:
            pieces = read_pieces(stream, name=self.name, encoding=self.encoding, note=note)
        if kind in ("json", "jsonl", None):
            is_array, pieces = _opens_array(pieces, kind)
            if is_array:
                items = array_items(self._without_remarks(pieces, note), self.name)
                return itertools.starmap(_json_row, enumerate(items))
        lines: Iterator[Line] = itertools.dropwhile(_blank, whole_lines(pieces))
        sample = list(itertools.islice(lines, 1))
        if not sample:
            return iter(())
        if kind in ("csv", "tsv") or (kind is None and not _starts_json(sample[0].text)):
            sample += itertools.islice(lines, delimited.SAMPLE_LINES - 1)
        lines = itertools.chain(sample, lines)

        opening = next((line.text for line in sample if not _remark(line)), "")
        if kind in ("json", "jsonl") or (kind is None and _starts_json(opening)):
            return self._json_rows(lines, note)
        header = None if kind == "lines" else self._header(sample, kind, suffix)
        if header is None:
            return self._plain_rows(lines)
        if kind is None:
            note(f"{self.name} is read as a table with its header on line {header.first}.")
        elif header.first > sample[0].number:
            note(f"The header of {self.name} is on line {header.first}; what is above is skipped.")
        if _FENCE.fullmatch(sample[0].text):
            lines = (line for line in lines if not _FENCE.fullmatch(line.text))
        return delimited.read_table(lines, header, self.columns, note)

    def _magic(self) -> bytes:
        """How a regular file starts. The formats that this tells cannot be read from a pipe."""
        if self.path is None or not self.path.is_file():
            return b""
        with self.path.open("rb") as stream:
            return stream.read(8)

    def _header(
        self, sample: Sequence[Line], kind: Format | None, suffix: str
    ) -> delimited.Header | None:
        delimiters = "\t" + delimited.DELIMITERS if kind == "tsv" else delimited.DELIMITERS
        header = delimited.find_header(sample, self.columns, delimiters)
        if kind is None and self._only_needs_text():
            if header is None or not delimited.fits(header, sample):
                return None
            # A line that reads "text" is a header only at the very top of a pipe.
            if header.width == 1 and (suffix == ".txt" or header.first > sample[0].number):
                return None
        if header is None:
            error = delimited.missing_header(sample, self.columns, delimiters, self.name)
            if kind is None:
                raise InputError(f"{error} For plain lines, the one column is {TEXT_COLUMN!r}.")
            raise error
        return header

    def _only_needs_text(self) -> bool:
        return all(find_column(column, [TEXT_COLUMN]) for column in self.columns)

    def _plain_rows(self, lines: Iterable[Line]) -> Iterator[Row]:
        if not self._only_needs_text():
            raise InputError(
                f"Plain lines have one column, {TEXT_COLUMN!r}, not "
                f"{describe_columns(self.columns)}. Use that name, or another --format."
            )
        for index, line in enumerate(itertools.filterfalse(_blank, lines)):
            text = line.text.rstrip()
            yield Row(index, text if line.fault else {TEXT_COLUMN: text}, line.fault)

    def _json_rows(self, lines: Iterable[Line], note: Callable[[str], None]) -> Iterator[Row]:
        kept = itertools.filterfalse(_blank, self._without_remarks(lines, note))
        for index, line in enumerate(kept):
            if index == 0 and line.text.strip() == "{":
                raise InputError(
                    f"{self.name} is one JSON object, not an array of rows or a row on each line. "
                    "Take the rows out with jq -c '.KEY[]', or pass --format lines."
                )
            yield _json_row(index, line)

    def _without_remarks(
        self, pieces: Iterable[Line], note: Callable[[str], None]
    ) -> Iterator[Line]:
        number, skipping = 0, False
        for piece in pieces:
            if piece.number != number:
                number, skipping = piece.number, _remark(piece) and not _blank(piece)
                if skipping:
                    note(f"Line {number} of {self.name} is a comment and is skipped.")
            if not skipping:
                yield piece


def _opens_array(pieces: Iterator[Line], kind: Format | None) -> tuple[bool, Iterator[Line]]:
    """Whether `pieces` are a JSON array, and the same pieces again."""
    seen: list[Line] = []

    def opening() -> str:
        for piece in itertools.islice(pieces, 100):
            seen.append(piece)
            if not _remark(piece):
                return "".join(piece.text.split())
        return ""

    start = opening()
    is_array = start.startswith("[") and (
        kind == "json"
        or start in ("[", "[{")
        or start.startswith('[{"')
        # Several lines that are each a list are more likely to be texts.
        or (_is_list(start, seen[-1]) and (not start.endswith("]") or not opening()))
    )
    return is_array, itertools.chain(seen, pieces)


def _is_list(start: str, piece: Line) -> bool:
    is_cut = len(piece.text) >= PIECE and not piece.ends
    return start == "[]" or (start.startswith('["') and (is_cut or start.endswith(('"]', '",'))))


def _json_row(index: int, line: Line) -> Row:
    if line.fault:
        return Row(index, line.text, line.fault)
    text = line.text.rstrip().removesuffix(",")
    try:
        value = parse_json(text, first_line=line.number, nan_is_null=True)
    except InputError as error:
        return Row(index, line.text, str(error))
    if isinstance(value, str):
        return Row(index, {TEXT_COLUMN: value})
    if isinstance(value, dict):
        return Row(index, value)
    return Row(index, line.text, f"Line {line.number} is not a JSON object or string.")


def _blank(line: Line) -> bool:
    return not line.fault and not line.text.strip()


def _remark(line: Line) -> bool:
    return _blank(line) or line.text.lstrip().startswith(("//", "#", "```"))


def _starts_json(text: str) -> bool:
    return bool(re.match(r'\s*\{\s*(?:["}]|$)', text))
