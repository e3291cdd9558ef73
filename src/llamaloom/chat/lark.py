"""Collects the rules of a Lark grammar."""

from __future__ import annotations

import re
from typing import Any

from llamaloom.chat.pieces import Pieces
from llamaloom.grammar import embed_json
from llamaloom.grammar.lark import literal


class Rules:
    """A grammar being written. Methods return expressions for use in later rules."""

    def __init__(self, pieces: Pieces) -> None:
        self._pieces = pieces
        self._bodies: dict[str, str] = {}

    def reserve(self) -> str:
        """The name of a rule that `define` will fill in."""
        name = f"r{len(self._bodies)}"
        self._bodies[name] = ""
        return name

    def define(self, name: str, body: str) -> None:
        """Fill in a reserved rule."""
        self._bodies[name] = body

    def add(self, body: str) -> str:
        """Add a rule and return its name."""
        name = self.reserve()
        self.define(name, body)
        return name

    def json(self, schema: dict[str, Any]) -> str:
        """JSON that fits `schema`, laid out as templates lay it out."""
        return self.add(embed_json(schema, layout="spaced"))

    def text(self, text: str) -> str:
        """Exactly `text`, with control tokens where it spells them."""
        controls = self._pieces.vocabulary.control_tokens
        parts = [
            f"<[{controls[part]}]>" if index % 2 else literal(part)
            for index, part in enumerate(self._split(text))
            if part
        ]
        return " ".join(parts) or '""'

    def closed(self, body: str, end: str) -> str:
        """The terminal expression `body`, then `end`."""
        # The lexer never backs up, so a body on its own would swallow the start of `end`.
        plain, *rest = self._split(end)
        name = f"T{len(self._bodies)}"
        self._bodies[name] = f"{body} {literal(plain)}" if plain else body
        return f"{name} {self.text(''.join(rest))}" if rest else name

    def grammar(self, start: str) -> str:
        """The text of the whole grammar."""
        return "\n".join(
            f"{name}: {body}" for name, body in {"start": start, **self._bodies}.items()
        )

    def _split(self, text: str) -> list[str]:
        controls = self._pieces.controls_in(text)
        return re.split(f"({'|'.join(map(re.escape, controls))})", text) if controls else [text]
