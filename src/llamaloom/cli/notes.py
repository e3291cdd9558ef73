"""Tells the user, on stderr, what a reader guessed or skipped."""

from __future__ import annotations

import click

from llamaloom.cli.escapes import printable

_MOST_NOTES = 10


class Notes:
    """Prints each note, but only the first few on single lines."""

    def __init__(self) -> None:
        self._count = 0

    def __call__(self, text: str) -> None:
        self._count += 1
        # A count of bad rows matters more than the skipped lines that came before it.
        if self._count <= _MOST_NOTES or not text.startswith("Line "):
            click.echo(f"Note: {printable(text)}", err=True)
        elif self._count == _MOST_NOTES + 1:
            click.echo("Note: Further notes on single lines are left out.", err=True)
