"""Plain text in aligned columns, which reads as well through a pipe as in a terminal."""

from __future__ import annotations

from collections.abc import Sequence

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from llamaloom.cli.escapes import escaped


def echo_columns(rows: Sequence[Sequence[str]]) -> None:
    """Print rows of equal length, two spaces apart."""
    table = Table.grid(padding=(0, 2))
    for row in rows:
        table.add_row(*(Text(escaped(cell)) for cell in row))
    # Wider than any row, because a line that wraps cannot be searched.
    for line in Console(width=1 << 20).render_lines(table, pad=False):
        click.echo("".join(segment.text for segment in line).rstrip())
