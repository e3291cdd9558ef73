"""Plain text in aligned columns, which reads as well through a pipe as in a terminal."""

from __future__ import annotations

from collections.abc import Sequence

import click


def echo_columns(rows: Sequence[Sequence[str]]) -> None:
    """Print rows of equal length, two spaces apart."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())


def printable(text: str, *, keep: str = "") -> str:
    """`text` with control characters escaped, so that a file cannot steer the terminal."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)
