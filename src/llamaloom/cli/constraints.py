"""`--schema`, `--choices` and `--regex`: the form that an answer must have."""

from __future__ import annotations

import csv
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

from llamaloom.bulk.readers.json_text import read_schema
from llamaloom.cli.notes import Notes
from llamaloom.cli.options import add_options, check_text
from llamaloom.errors import InputError

_Command = TypeVar("_Command", bound=Callable[..., Any])


def constraint_options(command: _Command) -> _Command:
    """Add the options that `constraint_keywords` collects."""
    return add_options(
        command,
        click.option(
            "--schema",
            type=click.Path(exists=True, dir_okay=False, path_type=Path),
            help="A JSON Schema file that the answer must follow.",
        ),
        click.option("--show-schema", is_flag=True, help="Show the schema to the model too."),
        click.option(
            "--choices",
            multiple=True,
            metavar="A,B,...",
            help="The only answers allowed. Or repeat the option, with one answer each time.",
        ),
        click.option("--regex", help="A regular expression that the whole answer must match."),
    )


def constraint_keywords(options: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of a generation that the user gave. `options` also holds `raw`."""
    given = [name for name in ("schema", "choices", "regex") if options[name] not in (None, ())]
    if len(given) > 1:
        raise InputError(f"--{' and --'.join(given)} do not go together. Pass one of them.")
    if options["show_schema"] and (options["raw"] or not options["schema"]):
        raise InputError("--show-schema needs --schema, and does not go with --raw.")
    check_text(regex=options["regex"], choices="".join(options["choices"]))
    if options["schema"]:
        shown = {"show_schema": True} if options["show_schema"] else {}
        return {"schema": read_schema(options["schema"], note=Notes()), **shown}
    if options["choices"]:
        return {"choices": _choices(options["choices"])}
    if options["regex"] == "":
        raise InputError("--regex is empty, which would allow only an empty answer.")
    return {"regex": options["regex"]} if given else {}


def _choices(given: Sequence[str]) -> list[str]:
    if len(given) == 1:
        rows = csv.reader(given[0].splitlines(), skipinitialspace=True)
        given = [cell.strip() for row in rows for cell in row]
    choices = list(dict.fromkeys(filter(None, given)))
    if len(choices) < 2:
        raise InputError(
            "--choices needs two or more answers with commas between them, as in --choices yes,no."
        )
    return choices
