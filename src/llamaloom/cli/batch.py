"""`llamaloom batch`: one prompt over every row of a file."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import click

import llamaloom as ll
from llamaloom.api.sources import resolve
from llamaloom.bulk.job import Task
from llamaloom.bulk.jsontext import read_schema
from llamaloom.cli import options as shared
from llamaloom.cli import rowjobs
from llamaloom.cli.progress import progress_bars
from llamaloom.errors import InputError
from llamaloom.models.inspection import fingerprint, read_gguf


@click.command()
@click.option("-p", "--prompt", required=True, help="The prompt, with {column} for each cell.")
@click.option("-s", "--system", help="A system message, the same for every row.")
@click.option(
    "--schema",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A JSON Schema file that every answer must follow.",
)
@click.option("--raw", is_flag=True, help="Complete the prompt as it is, with no chat template.")
@rowjobs.file_options
@rowjobs.resume_option
@shared.model_option
@shared.sampling_options
@shared.engine_options
def command(**options: Any) -> None:
    """Run a prompt over every row of INPUT: JSON Lines, CSV, TSV or plain lines.

    Each output line has the row's "index", its "input", and "text", "value" or "error". A plain
    line has one column, {text}. With no INPUT, rows are read from standard input.
    """
    task = _task(options)
    source = rowjobs.open_source(options, task.columns)
    with rowjobs.open_sink(options) as sink:
        survey = source.survey(note=rowjobs.Notes())
        with progress_bars() as on_progress:
            path = resolve(options["source"], on_progress=on_progress)
            llm = ll.LLM(path, on_progress=on_progress, **shared.engine_keywords(options))
        with llm:
            task.check(llm)
            settings = task.settings(fingerprint(read_gguf(path)))
            work = partial(task.answer, llm)
            rowjobs.run_job(source, survey, work, sink, settings, quiet=options["quiet"])


def _task(options: dict[str, Any]) -> Task:
    rowjobs.check_text(prompt=options["prompt"], system=options["system"])
    if options["raw"] and options["system"] is not None:
        raise InputError("--raw has no system message. Put its text in --prompt.")
    sampling = shared.sampling_keywords(options)
    return Task(
        prompt=options["prompt"],
        system=options["system"],
        schema=options["schema"] and read_schema(options["schema"], note=rowjobs.Notes()),
        raw=options["raw"],
        seed=sampling.pop("seed", 0),
        sampling=sampling,
    )
