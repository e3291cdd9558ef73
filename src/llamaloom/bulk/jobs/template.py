"""Prompts with `{column}` in them. A cell is pasted in once and never interpreted."""

from __future__ import annotations

import re
from dataclasses import dataclass

from llamaloom.bulk.rows import Row
from llamaloom.errors import InputError

# A name holds no double quote, so a JSON example in the prompt needs no escaping.
_PART = re.compile(r"""\{\{|\{ *([^\s{}"'][^{}"\n]*)\}|[{}]|[^{}]+""")


@dataclass(frozen=True)
class Template:
    """Literal text with a column between each piece and the next."""

    literals: tuple[str, ...]
    columns: tuple[str, ...]

    @classmethod
    def parse(cls, text: str, *, may_be_fixed: bool = False) -> Template:
        """Read `text`, in which `{{...}}` stands for literal braces."""
        literals, columns = [""], []
        doubled: list[bool] = []
        position = 0
        while part := _PART.match(text, position):
            position = part.end()
            if part[1]:
                columns.append(part[1].strip())
                literals.append("")
                continue
            if part[0] in ("{", "{{"):
                doubled.append(part[0] == "{{")
            # Two closing braces are one only if two opened them: nested JSON also ends in two.
            elif part[0] == "}" and (not doubled or doubled.pop()):
                position += text.startswith("}", position)
            literals[-1] += "{" if part[0] == "{{" else part[0]
        if not columns and not may_be_fixed:
            raise InputError(
                "The prompt names no column, so every row would get the same answer. "
                "Put one in single braces, as in 'Summarise: {text}'."
            )
        return cls(tuple(literals), tuple(columns))

    def render(self, row: Row) -> str:
        """The prompt for `row`. Raises `InputError` if the row is bad or lacks a column."""
        pieces = zip(self.columns, self.literals[1:], strict=True)
        return self.literals[0] + "".join(row.cell(column) + text for column, text in pieces)
