"""Keeps a model's text from giving orders to the terminal."""

from __future__ import annotations

import re

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """`text` with nothing in it that a terminal would obey."""
    return _CONTROLS.sub("\ufffd", text.replace("\r", ""))
