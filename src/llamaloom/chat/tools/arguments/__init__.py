"""The notations in which models write a call's arguments."""

from __future__ import annotations

from typing import Protocol

from llamaloom.chat.stream_reader import Reader, Reading, Sink
from llamaloom.chat.tools.arguments.shapes import Shapes
from llamaloom.chat.tools.lark_rules import Rules


class Notation(Protocol):
    """Reads arguments, and writes the grammar that guarantees they can be read."""

    @property
    def markers(self) -> tuple[str, ...]:
        """The fixed texts of the notation that may be control tokens."""

    def rule(self, shapes: Shapes, rules: Rules) -> str | None:
        """A Lark expression for arguments that fit `shapes`, if any can be written."""

    def read(self, reader: Reader, shapes: Shapes, sink: Sink) -> Reading[None]:
        """Read arguments and pass them to `sink` as a JSON object, piece by piece."""
