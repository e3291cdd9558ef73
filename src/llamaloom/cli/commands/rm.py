"""`llamaloom rm`: delete models from the cache."""

from __future__ import annotations

import click

from llamaloom.cli.progress import progress_bars
from llamaloom.host.sizes import format_bytes
from llamaloom.models.cache import remove


@click.command()
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
def command(sources: tuple[str, ...]) -> None:
    """Remove each SOURCE from the cache. Files outside the cache are never touched.

    org/repo:TYPE and org/repo/file.gguf remove one model. org/repo removes all that came from the
    repository, with any unfinished download.
    """
    for source in sources:
        with progress_bars() as on_progress:
            removed = remove(source, on_progress)
        for name, size in removed:
            click.echo(f"Removed {name} ({format_bytes(size)})")
