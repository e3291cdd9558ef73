"""The items of a JSON array, one at a time, so that the array is never held whole."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from llamaloom.bulk.readers.text_lines import MAX_LINE, Line
from llamaloom.errors import InputError

_MARKS = re.compile(r'\\.?|["\[\]{},]')


def array_items(pieces: Iterable[Line], name: str) -> Iterator[Line]:
    """Each item's text, with the number of its first line. Arrays may follow one another.

    An item is only delimited here, so what is wrong within one spoils no other.
    """
    item = _Item()
    depth, number, quoted, escaped = 0, 0, False, False
    for piece in pieces:
        text, number, start = piece.text, piece.number, 0
        position, escaped = int(escaped), False
        for found in _MARKS.finditer(text, position):
            mark = found[0]
            if not depth:
                if mark != "[" or text[start : found.start()].strip():
                    raise _broken(name, number, "has text outside the array")
                depth, start = 1, found.end()
            elif mark == '"':
                quoted = not quoted
            elif quoted or mark[0] == "\\":
                escaped = mark == "\\"
            elif mark in "[{":
                depth += 1
            elif depth == 1 and mark == "}":
                raise _broken(name, number, "closes a brace that was not opened")
            else:
                closes_item = depth == 2 and mark != ","
                if depth == 1 or closes_item:
                    item.add(text[start : found.start() + closes_item], piece)
                    if whole := item.finish():
                        yield whole
                    item, start = _Item(), found.end()
                depth -= mark != ","
        if quoted and piece.ends:
            raise _broken(name, number, "has a string that does not end on that line")
        if not depth and text[start:].strip():
            raise _broken(name, number, "has text outside the array")
        item.add(text[start:] + "\n" * piece.ends, piece)
    if depth:
        raise _broken(name, number, "is the last, but a bracket is still open")


class _Item:
    def __init__(self) -> None:
        self._parts: list[str] = []
        self._number = self._size = 0
        self._fault: str | None = None

    def add(self, text: str, piece: Line) -> None:
        if not self._size:
            text, self._number = text.lstrip(), piece.number
        self._size += len(text)
        if self._size > MAX_LINE:
            self._parts = []
            self._fault = f"An item on line {self._number} has more than {MAX_LINE:,} characters."
        elif text:
            self._parts.append(text)
            self._fault = self._fault or (piece.fault if "\ufffd" in text else None)

    def finish(self) -> Line | None:
        return (
            Line(self._number, "".join(self._parts).rstrip(), self._fault) if self._size else None
        )


def _broken(name: str, number: int, cause: str) -> InputError:
    return InputError(
        f"{name} is not a whole JSON array: line {number} {cause}.",
        remedy="Fix it, or pass --format lines if it is not JSON.",
    )
