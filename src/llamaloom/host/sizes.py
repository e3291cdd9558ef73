"""Byte counts as people read them."""

from __future__ import annotations

import re

import humanize


def format_bytes(count: int) -> str:
    """`count` in the largest binary unit that it fills, such as `1.5 GiB`."""
    return re.sub("Bytes?", "B", humanize.naturalsize(count, binary=True))
