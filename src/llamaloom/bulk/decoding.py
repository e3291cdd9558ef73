"""Bytes to lines of text, for files as editors, Windows and spreadsheets save them."""

from __future__ import annotations

import codecs
import io
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import chardetng_py

from llamaloom.errors import InputError

MAX_LINE = 16 * 2**20
"""The most characters in a line or a cell."""
PIECE = 2**18
"""The most characters that are decoded at once."""

_NOT_TEXT = {
    b"PK\x03\x04": "an Excel workbook or a ZIP archive. Name a workbook as the input of "
    "batch, embed or rerank, or unpack an archive",
    b"\xd0\xcf\x11\xe0": "an old Excel or Word file. Save it as CSV or plain text",
    b"PAR1\x15": "a Parquet file. Name it as the input of batch, embed or rerank",
    b"%PDF-": "a PDF file. Extract its text first",
    b"{\\rtf": "rich text. Save it as plain text",
    b"\x1f\x8b": "compressed with gzip. Pipe it in through zcat",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Pipe it in through zstdcat",
    b"\xfd7zXZ": "compressed with xz. Pipe it in through xzcat",
}
_UNDECODED = re.compile("[\ud800-\udfff]")
_SAMPLE_LINES = 200
# The detector takes a country as its prior. With none it reads "£5 each" as Polish, and with a
# Western one it reads "Łódź" as "£ódŸ" and "Wrocław" as "Wroc³aw", which no Western text holds.
_SIGN_IN_A_WORD = re.compile(rb"[A-Za-z\xc0-\xff][\xb1\xb3\xb6\xb9\xbf][a-z]|\xa3[\xe0-\xff]")

# "surrogateescape" gives up on bytes under 128, which UTF-16 errors contain.
codecs.register_error("llamaloom-mark", lambda error: ("\udcff", error.end))


@dataclass(frozen=True, slots=True)
class Line:
    """One line without its ending. `number` counts from 1; `fault` says why it is unusable.

    A long line comes in pieces, and only one that a line ending follows has `ends`.
    """

    number: int
    text: str
    fault: str | None = None
    ends: bool = True


def read_text(stream: io.BufferedIOBase, *, name: str, note: Callable[[str], None]) -> str:
    """All of `stream`, with a line feed for each line ending."""
    parts = []
    for piece in read_pieces(stream, name=name, encoding=None, note=note):
        if piece.fault:
            raise InputError(f"Line {piece.number} of {name} is not text. Convert it to UTF-8.")
        parts.append(piece.text + "\n" * piece.ends)
    return "".join(parts)


def whole_lines(pieces: Iterable[Line]) -> Iterator[Line]:
    """Join the pieces of each line. A line that is too long to hold has only a fault."""
    pieces = iter(pieces)
    for piece in pieces:
        parts, size, fault = [piece.text], len(piece.text), piece.fault
        while not piece.ends and (more := next(pieces, None)):
            piece, size, fault = more, size + len(more.text), fault or more.fault
            if size <= MAX_LINE:
                parts.append(more.text)
        if size > MAX_LINE:
            parts, fault = [], f"Line {piece.number} has more than {MAX_LINE:,} characters."
        yield piece if len(parts) == 1 else Line(piece.number, "".join(parts), fault)


def read_pieces(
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

    picked = ""
    # It lasts to the end of its line, since a piece may end within a character.
    decoder: codecs.IncrementalDecoder | None = None
    pieces = _raw_pieces(text, name)
    while piece := next(pieces, None):
        number, line, ends, last = piece
        if not (known or picked or line.isascii()):
            picked = "UTF-8"
            if _UNDECODED.search(line):
                ahead = list(itertools.islice(pieces, _SAMPLE_LINES))
                pieces = itertools.chain(ahead, pieces)
                picked = _encoding_of([piece, *ahead])
                note(
                    f"Line {number} of {name} is not UTF-8, so it is read as "
                    f"{picked[0].upper()}{picked[1:]}: {_example(line, picked)!r}. "
                    "Pass --encoding if that is wrong."
                )
        if decoder or (picked and _UNDECODED.search(line)):
            decoder = decoder or codecs.getincrementaldecoder(picked)("llamaloom-mark")
            line = decoder.decode(_raw(line), last)
            decoder = None if last else decoder
        if line.isascii() or not _UNDECODED.search(line):
            yield Line(number, line, None, ends)
        else:
            fault = f"Line {number} is not valid {known or picked}. Pass --encoding, or fix it."
            yield Line(number, _UNDECODED.sub("\ufffd", line), fault, ends)


def _encoding_of(pieces: list[tuple[int, str, bool, bool]]) -> str:
    lines = (line + "\n" * last for _, line, _, last in pieces if _UNDECODED.search(line))
    sample = _raw("".join(lines))
    detector = chardetng_py.EncodingDetector()
    detector.feed(sample, last=False)
    country = None if _SIGN_IN_A_WORD.search(sample) else b"fr"
    return str(detector.guess(allow_utf8=False, tld=country))


def _raw(line: str) -> bytes:
    return line.encode("utf-8", "surrogateescape")


def _example(line: str, encoding: str) -> str:
    """The part of `line` from which a person can tell whether `encoding` is right."""
    text = _raw(line).decode(encoding, "replace")
    start = max(0, next((n for n, c in enumerate(text) if not c.isascii()), 0) - 10)
    return text[start : start + 30]


def _raw_pieces(text: io.TextIOWrapper, name: str) -> Iterator[tuple[int, str, bool, bool]]:
    """Each with its line's number, whether a line ending follows, and whether it is the last."""
    number, ends = 0, True
    try:
        while piece := text.readline(PIECE):
            # Files joined with cat keep their marks, and DOS ends a file with Ctrl-Z.
            line = (piece.lstrip("\ufeff") if ends else piece).removesuffix("\n")
            number, ends = number + ends, piece.endswith("\n")
            last = ends or len(piece) < PIECE
            yield number, line.rstrip("\x1a") if last else line, ends, last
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
