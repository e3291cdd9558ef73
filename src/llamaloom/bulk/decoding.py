"""Bytes to lines of text, for files as editors, Windows and spreadsheets save them."""

from __future__ import annotations

import codecs
import io
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import chardetng_py

from llamaloom.errors import InputError

MAX_LINE = 16 * 2**20
"""The most characters in a line or a cell."""

_NOT_TEXT = {
    b"PK\x03\x04": "an Excel workbook or a ZIP archive. Save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "an old Excel or Word file. Save it as CSV or plain text",
    b"PAR1\x15": "a Parquet file. Export it as JSON Lines or CSV",
    b"%PDF-": "a PDF file. Extract its text first",
    b"{\\rtf": "rich text. Save it as plain text",
    b"\x1f\x8b": "compressed with gzip. Pipe it in through zcat",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Pipe it in through zstdcat",
    b"\xfd7zXZ": "compressed with xz. Pipe it in through xzcat",
}
_UNDECODED = re.compile("[\ud800-\udfff]")
# The detector takes a country as its prior. With none, a short Windows-1252 line such as "£5 each"
# is often read as Central European; other scripts are still found with this one.
_WESTERN = b"fr"

# "surrogateescape" gives up on bytes under 128, which UTF-16 errors contain.
codecs.register_error("llamaloom-mark", lambda error: ("\udcff", error.end))


@dataclass(frozen=True, slots=True)
class Line:
    """One line without its ending. `number` counts from 1; `fault` says why it is unusable."""

    number: int
    text: str
    fault: str | None = None


def read_lines(
    stream: io.BufferedIOBase, *, name: str, encoding: str | None, note: Callable[[str], None]
) -> Iterator[Line]:
    """Decode `stream` lazily. A line that cannot be decoded is marked and spoils no other."""
    head = stream.read(8)
    for magic, kind in _NOT_TEXT.items():
        if head.startswith(magic):
            raise InputError(f"{name} is {kind}.")
    # A byte-order mark, or the zeros of a wide encoding, leave nothing to pick.
    marked = json.detect_encoding(head)
    known = encoding if marked == "utf-8" else marked
    try:
        text = io.TextIOWrapper(
            io.BufferedReader(_Replay(head, stream)),
            encoding=known or "utf-8",
            errors="llamaloom-mark" if known else "surrogateescape",
        )
    except (LookupError, ValueError):
        raise InputError(f"{known!r} is not a text encoding. Try utf-8 or cp1252.") from None

    picked = None
    for number, line in enumerate(_bounded_lines(text, name), start=1):
        if line is None:
            yield Line(number, "", f"Line {number} has more than {MAX_LINE:,} characters.")
            continue
        # Files joined with cat keep their marks, and DOS ends a file with Ctrl-Z.
        line = line.lstrip("\ufeff").rstrip("\x1a")
        if not (known or picked or line.isascii()):
            picked = chardetng_py.detect(_raw(line) + b"\n", allow_utf8=True, tld=_WESTERN)
            if picked != "UTF-8":
                note(
                    f"Line {number} of {name} is not UTF-8, so it is read as "
                    f"{picked[0].upper()}{picked[1:]}. Pass --encoding if that is wrong."
                )
        if picked and _UNDECODED.search(line):
            line = _raw(line).decode(picked, "llamaloom-mark")
        if line.isascii() or not _UNDECODED.search(line):
            yield Line(number, line)
        else:
            fault = f"Line {number} is not valid {known or picked}. Pass --encoding, or fix it."
            yield Line(number, _UNDECODED.sub("\ufffd", line), fault)


def _raw(line: str) -> bytes:
    return line.encode("utf-8", "surrogateescape")


def _bounded_lines(text: io.TextIOWrapper, name: str) -> Iterator[str | None]:
    """Each line, or None for one that is too long to hold."""
    try:
        while line := text.readline(MAX_LINE + 1):
            if line.endswith("\n") or len(line) <= MAX_LINE:
                yield line.removesuffix("\n")
                continue
            while line and not line.endswith("\n"):
                line = text.readline(MAX_LINE)
            yield None
    except UnicodeError as error:
        raise InputError(f"{name} is not {text.encoding}: {error}. Check --encoding.") from None


class _Replay(io.RawIOBase):
    """A stream with the bytes already taken from it put back, since a pipe cannot seek."""

    def __init__(self, head: bytes, rest: io.BufferedIOBase) -> None:
        self._head = head
        self._rest = rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._head[: len(buffer)] or self._rest.read1(len(buffer))
        self._head = self._head[len(buffer) :]
        buffer[: len(data)] = data
        return len(data)
