"""Bytes to lines of text, for files as editors, Windows and spreadsheets save them."""

from __future__ import annotations

import codecs
import io
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from llamaloom.errors import InputError

MAX_LINE = 16 * 2**20
"""The most characters in a line or a cell."""
PIECE = 2**18
"""The most bytes that are decoded at once. A line with more characters comes in pieces."""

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
# Every encoding reads other bytes as ASCII. The zeros are those of UTF-16 and UTF-32.
_TELLING = re.compile(rb"[\0\x80-\xff]")
_SAMPLE_BYTES = 2**14
_UTF8_CHARACTERS_A_FAULT = 5
_REMEDY = "Pass --encoding"

# "surrogateescape" gives up on bytes under 128, which UTF-16 errors contain.
MARK = "llamaloom-mark"
codecs.register_error(MARK, lambda error: ("\udcff", error.end))


@dataclass(frozen=True, slots=True)
class Line:
    """One line without its ending. `number` counts from 1; `fault` says why it is unusable.

    A long line comes in pieces, and only one that a line ending follows has `ends`.
    """

    number: int
    text: str
    fault: str | None = None
    ends: bool = True


def read_text(
    stream: io.BufferedIOBase,
    *,
    name: str,
    encoding: str | None = None,
    note: Callable[[str], None],
    remedy: str = _REMEDY,
) -> str:
    """All of `stream`, with a line feed for each line ending."""
    parts = []
    for piece in split_lines(_decoded(stream, name, encoding, note, remedy)):
        if piece.fault:
            raise InputError(f"Line {piece.number} of {name} is not text.", remedy=f"{remedy}.")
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
    return split_lines(_decoded(stream, name, encoding, note, _REMEDY))


def split_lines(texts: Iterable[tuple[str, str]]) -> Iterator[Line]:
    """The lines in consecutive `texts`, each of which comes with the name of its encoding."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    number, rest, encoding = 1, "", ""

    for text, encoding in texts:
        *lines, rest = (rest + newlines.decode(text)).split("\n")
        for line in lines:
            yield _piece(number, line, encoding, ends=True)
            number += 1
        if len(rest) >= PIECE:
            yield _piece(number, rest, encoding, ends=False)
            rest = ""
    if (ends := bool(newlines.decode("", True))) or rest:
        yield _piece(number, rest, encoding, ends=ends)


def _piece(number: int, text: str, encoding: str, *, ends: bool) -> Line:
    # Files joined with cat keep their marks, and DOS ends a file with Ctrl-Z.
    text = text.lstrip("\ufeff").rstrip("\x1a")
    if text.isascii() or not _UNDECODED.search(text):
        return Line(number, text, None, ends)
    fault = f"Line {number} is not valid {encoding}. Pass --encoding, or fix it."
    return Line(number, _UNDECODED.sub("\ufffd", text), fault, ends)


def _decoded(
    stream: io.BufferedIOBase,
    name: str,
    encoding: str | None,
    note: Callable[[str], None],
    remedy: str,
) -> Iterator[tuple[str, str]]:
    """Blocks of text with their encoding, which is picked at the first that is not ASCII."""
    block = stream.read1(PIECE)
    block += _rest_of_line(block, stream)
    for magic, kind in _NOT_TEXT.items():
        if block.startswith(magic):
            raise InputError(f"{name} is {kind}.")
    if (marked := json.detect_encoding(block)) != "utf-8":
        encoding = marked
    if not encoding:
        while block and not _TELLING.search(block):
            yield block.decode(), "ASCII"
            block = stream.read1(PIECE)
        block += _rest_of_line(block, stream)
        encoding = _picked(_sample(block, stream), name, note, remedy)
    try:
        "".encode(encoding)
        decoder = codecs.getincrementaldecoder(encoding)(MARK)
    except (LookupError, ValueError):
        raise InputError(f"{encoding!r} is not a text encoding. Try utf-8 or cp1252.") from None
    try:
        while block:
            yield decoder.decode(block), encoding
            block = stream.read1(PIECE)
        yield decoder.decode(b"", True), encoding
    except UnicodeError as error:
        raise InputError(f"{name} is not {encoding}: {error}. Check --encoding.") from None


def _rest_of_line(block: bytes, stream: io.BufferedIOBase) -> bytes:
    return stream.readline(PIECE) if block and not block.endswith(b"\n") else b""


def _sample(block: bytes, stream: io.BufferedIOBase) -> bytes:
    """The first lines that are not ASCII, from `block` on. A pipe is not waited for."""
    place = stream.tell() if stream.seekable() else None
    later = iter(lambda: stream.readline(PIECE), b"") if place is not None else ()
    sample = b""
    for line in filter(_TELLING.search, itertools.chain(io.BytesIO(block), later)):
        if len(sample := sample + line) >= _SAMPLE_BYTES:
            break
    if place is not None:
        stream.seek(place)
    return sample


def _picked(sample: bytes, name: str, note: Callable[[str], None], remedy: str) -> str:
    # chardet takes UTF-8 for an older encoding if a byte is damaged, and version 6 if it is short.
    text = sample.decode(errors="replace")
    if text.count("\ufffd") * _UTF8_CHARACTERS_A_FAULT <= sum(c > "\x7f" for c in text):
        return "UTF-8"
    import chardet

    era = chardet.EncodingEra.MODERN_WEB
    found = chardet.detect(
        sample, should_rename_legacy=True, encoding_era=era, max_bytes=len(sample)
    )
    encoding = found["encoding"] or "UTF-8"
    start = max(0, len(_TELLING.split(sample, maxsplit=1)[0]) - 10)
    example = sample[start : start + 40].decode(encoding, "ignore").partition("\n")[0].strip()
    note(f"{name} is read as {encoding}: {example!r}. {remedy} if that is wrong.")
    return encoding
