"""Bytes to lines of text, for files as editors, Windows and spreadsheets save them."""

from __future__ import annotations

import codecs
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from llamaloom.errors import InputError

MAX_LINE = 16 * 2**20
"""The most characters in a line or a cell."""

# UTF-32 comes first because its little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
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
# Western text has an accent here and there; other scripts have whole words of high bytes.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}|[\x00\x81\x8d\x8f\x90\x9d]")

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
    known = _evident_encoding(head) or encoding
    try:
        text = io.TextIOWrapper(
            io.BufferedReader(_Replay(head, stream)),
            encoding=known or "utf-8",
            errors="llamaloom-mark" if known else "surrogateescape",
        )
    except (LookupError, ValueError):
        raise InputError(f"{known!r} is not a text encoding. Try utf-8 or cp1252.") from None

    seen_utf8 = seen_western = False
    for number, line in enumerate(_bounded_lines(text, name), start=1):
        if line is None:
            yield Line(number, "", f"Line {number} has more than {MAX_LINE:,} characters.")
            continue
        # Files joined with cat keep their marks, and DOS ends a file with Ctrl-Z.
        line = line.lstrip("\ufeff").rstrip("\x1a")
        if line.isascii():
            yield Line(number, line)
        elif not _UNDECODED.search(line):
            seen_utf8 = True
            yield Line(number, line)
        elif not known and (seen_western or not seen_utf8) and (western := _as_western(line)):
            if not seen_western:
                note(
                    f"Line {number} of {name} is not UTF-8, so it is read as Windows-1252. "
                    "Pass --encoding if that is wrong."
                )
            seen_western = True
            yield Line(number, western)
        else:
            fault = f"Line {number} is not valid {known or 'UTF-8'}. Pass --encoding, or fix it."
            yield Line(number, _UNDECODED.sub("\ufffd", line), fault)


def _evident_encoding(head: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[0::2], head[1::2]
    if len(head) >= 4 and all(even) and not any(odd):
        return "utf-16-le"
    if len(head) >= 4 and all(odd) and not any(even):
        return "utf-16-be"
    return None


def _as_western(line: str) -> str | None:
    raw = line.encode("utf-8", "surrogateescape")
    return None if _NOT_WESTERN.search(raw) else raw.decode("cp1252")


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
