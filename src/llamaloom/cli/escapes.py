"""Keeps a model's text, or a file's, from giving orders to the terminal."""

from __future__ import annotations

import re

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """`text` with nothing in it that a terminal would obey."""
    return _CONTROLS.sub("\ufffd", text.replace("\r", ""))


def escaped(text: str, *, keep: str = "") -> str:
    """For names and metadata: each character that does not print is spelled as in Python."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)
