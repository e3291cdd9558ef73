"""`llamaloom list`: what the cache holds."""

from __future__ import annotations

import json

import click

from llamaloom.cli.columns import echo_columns
from llamaloom.host.files import cache_root
from llamaloom.host.sizes import format_bytes
from llamaloom.models.cache import cached_models


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with each model's files.")
def command(as_json: bool) -> None:
    """List the cached models, each under a source that opens it with no network."""
    models = cached_models()
    if as_json:
        records = [
            {"source": m.source, "type": m.type, "bytes": m.size, "files": list(map(str, m.paths))}
            for m in models
        ]
        click.echo(json.dumps(records, indent=2))
    elif models:
        rows = [(m.source, m.type or "unfinished", format_bytes(m.size)) for m in models]
        echo_columns([("SOURCE", "TYPE", "SIZE"), *rows])
    else:
        click.echo(f"{cache_root()} holds no models. Get one with `llamaloom pull`.", err=True)
