"""The notations in which models write a call's arguments."""

from __future__ import annotations

from typing import Any, Protocol

from llamaloom.chat.lark import Rules
from llamaloom.chat.reader import Reader, Reading, Sink


class Notation(Protocol):
    """Reads arguments, and writes the grammar that guarantees they can be read."""

    @property
    def markers(self) -> tuple[str, ...]:
        """The fixed texts of the notation that may be control tokens."""

    def rule(self, schema: dict[str, Any], rules: Rules) -> str:
        """A Lark expression for arguments that fit `schema`."""

    def read(self, reader: Reader, schema: dict[str, Any], sink: Sink) -> Reading[None]:
        """Read arguments and pass them to `sink` as a JSON object, piece by piece."""
