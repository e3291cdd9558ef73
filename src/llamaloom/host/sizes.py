"""Byte counts as people read them."""

from __future__ import annotations


def format_bytes(count: int) -> str:
    """`count` in the largest binary unit that it fills, such as `1.5 GiB`."""
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >= 1 << power:
            return f"{count / (1 << power):,.1f} {unit}"
    return f"{count} B"
