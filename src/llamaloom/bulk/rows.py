"""A row of input, and how its columns are found by name."""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from llamaloom.errors import InputError

TEXT_COLUMN = "text"
"""The one column of a plain line."""


@dataclass(frozen=True, slots=True)
class Row:
    """One row. `index` counts from 0 and leaves out blank rows and the header.

    A row that could not be read has an `error`, and its `data` is the text that was there.
    """

    index: int
    data: Mapping[str, Any] | str
    error: str | None = None

    def cell(self, column: str) -> str:
        """The text in `column`. A JSON value that is not a string is written as JSON."""
        if isinstance(self.data, str):
            raise InputError(self.error or "The row cannot be read.")
        name = find_column(column, self.data)
        if name is None:
            raise InputError(
                f"The row has no column {column!r}. It has {describe_columns(self.data)}."
            )
        value = self.data[name]
        if value is None:
            raise InputError(f"The row's column {name!r} is null.")
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def find_column(wanted: str, names: Iterable[str]) -> str | None:
    """The name that is `wanted`, or else the only one that differs just in case or spacing."""
    names = list(names)
    if wanted in names:
        return wanted
    close = [name for name in names if loose_name(name) == loose_name(wanted)]
    return close[0] if len(close) == 1 else None


def loose_name(name: str) -> str:
    """`name` without the differences that people do not notice."""
    return re.sub(r"[\s_\-\u200b]+", "", unicodedata.normalize("NFKC", name).casefold()) or name


def describe_columns(names: Iterable[str]) -> str:
    """Column names for a message, kept short."""
    shown = [repr(name[:40]) for name in names]
    more = f" and {len(shown) - 20:,} more" if len(shown) > 20 else ""
    return ", ".join(shown[:20]) + more or "none"
