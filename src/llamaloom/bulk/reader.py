"""Rows from a file or standard input, read lazily in whichever format they come."""

from __future__ import annotations

import hashlib
import io
import itertools
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, cast

from llamaloom.bulk import tables
from llamaloom.bulk.decoding import Line, read_lines
from llamaloom.bulk.jsontext import parse_json
from llamaloom.bulk.rows import TEXT_COLUMN, Row, describe_columns, find_column
from llamaloom.errors import InputError

Format = Literal["jsonl", "csv", "tsv", "lines"]

SAMPLE_LINES = 30
"""How many lines are looked at to find the format and the header."""

_FENCE = re.compile(r"```\w*\s*")
_SUFFIXES: dict[str, Format] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
}


@dataclass(frozen=True)
class Survey:
    """What one pass over a file found. The digest is of its rows, not of how they were saved."""

    rows: int
    digest: str


@dataclass(frozen=True, kw_only=True)
class Source:
    """Where rows come from. `path` is None for standard input; `columns` are those needed."""

    path: Path | None
    columns: tuple[str, ...]
    format: Format | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        if not all(column.strip() for column in self.columns):
            raise InputError("A column's name is empty. Name one, such as 'text'.")

    @property
    def name(self) -> str:
        """What to call the source in a message."""
        return str(self.path) if self.path else "standard input"

    def rows(self, *, note: Callable[[str], None] = lambda _: None) -> Iterator[Row]:
        """Read the rows. `note` hears of every guess made and every line skipped."""
        if self.path is None:
            yield from self.parse(cast(io.BufferedIOBase, sys.stdin.buffer), note=note)
        else:
            with self.path.open("rb") as stream:
                yield from self.parse(stream, note=note)

    def survey(self, *, note: Callable[[str], None] = lambda _: None) -> Survey | None:
        """Count and check the rows before any work. None for a pipe, which is read only once."""
        if self.path is None or (self.path.exists() and not self.path.is_file()):
            return None
        digest = hashlib.sha256()
        count = bad = empty = 0
        first_error = None
        for row in self.rows(note=note):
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
        return Survey(count, digest.hexdigest())

    def parse(self, stream: io.BufferedIOBase, *, note: Callable[[str], None]) -> Iterator[Row]:
        """The rows in `stream`, which holds this source's bytes."""
        lines = read_lines(stream, name=self.name, encoding=self.encoding, note=note)
        lines = itertools.dropwhile(_blank, lines)
        sample = list(itertools.islice(lines, 1))
        if not sample:
            return iter(())
        suffix = self.path.suffix.lower() if self.path else ""
        kind = self.format or _SUFFIXES.get(suffix)
        if kind in ("csv", "tsv") or (kind is None and not _starts_json(sample[0].text)):
            sample += itertools.islice(lines, SAMPLE_LINES - 1)
        lines = itertools.chain(sample, lines)

        opening = next((line.text for line in sample if not _remark(line)), "")
        if kind == "jsonl" or (kind is None and _starts_json(opening)):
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
        return tables.read_table(lines, header, self.columns, note)

    def _header(
        self, sample: Sequence[Line], kind: Format | None, suffix: str
    ) -> tables.Header | None:
        delimiters = "\t" + tables.DELIMITERS if kind == "tsv" else tables.DELIMITERS
        header = tables.find_header(sample, self.columns, delimiters)
        if kind is None and self._only_needs_text():
            if header is None or not tables.fits(header, sample):
                return None
            # A line that reads "text" is a header only at the very top of a pipe.
            if header.width == 1 and (suffix == ".txt" or header.first > sample[0].number):
                return None
        if header is None:
            error = tables.missing_header(sample, self.columns, delimiters, self.name)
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
        index = 0
        for line in itertools.filterfalse(_blank, lines):
            if _remark(line):
                note(f"Line {line.number} of {self.name} is a comment and is skipped.")
                continue
            if index == 0 and _starts_json_document(line.text):
                step = ".[]" if line.text.lstrip().startswith("[") else "."
                raise InputError(
                    f"{self.name} is a JSON document, but JSON Lines has one object on each "
                    f"line. Convert it with jq -c '{step}', or pass --format lines."
                )
            yield _json_row(index, line)
            index += 1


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
    return bool(re.match(r'\s*\{\s*["}]', text)) or _starts_json_document(text)


def _starts_json_document(text: str) -> bool:
    start = "".join(text[:200].split())
    return start in ("[", "{", "[{") or start.startswith('[{"')
