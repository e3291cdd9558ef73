"""What `batch`, `embed` and `rerank` share: their input, their output and the loop between."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args

import click

from llamaloom.bulk.jobs.generate import Record
from llamaloom.bulk.journal import Journal, Mode
from llamaloom.bulk.readers.input_file import ChangedInputError
from llamaloom.bulk.readers.reader import Format, Source, Survey
from llamaloom.bulk.rows import Row
from llamaloom.bulk.writers.layout import Answers
from llamaloom.bulk.writers.sinks import Sink, Stream
from llamaloom.bulk.writers.table import Table, TableJournal, journal_path, names_table
from llamaloom.cli.meter import Meter
from llamaloom.cli.migrations import holds_json_lines
from llamaloom.cli.notes import Notes
from llamaloom.cli.options import (
    add_options,
    encoding_option,
    kernels_option,
    load_keywords,
    model_option_with,
)
from llamaloom.errors import InputError
from llamaloom.host.files import mode_within, written_atomically

_Command = TypeVar("_Command", bound=Callable[..., Any])
_Decorator = Callable[[Any], Any]
_OTHER_WORKBOOKS = (".xlsm", ".xls", ".ods")


def resume_options(command: _Command) -> _Command:
    """Add the options of a job that can be done in parts."""
    return add_options(
        command,
        click.option("--resume", is_flag=True, help="Go on with a job that was stopped."),
        click.option(
            "--limit",
            type=click.IntRange(min=1),
            help="Do only this many of the first rows. A later --resume does the rest.",
        ),
    )


def file_options(command: _Command) -> _Command:
    """Add the input and the output. `open_source` and `open_sink` collect them."""
    file = click.Path(dir_okay=False, allow_dash=True, path_type=Path)
    return add_options(
        command,
        click.argument("input", type=file, default="-"),
        click.option(
            "-o",
            "--output",
            type=file,
            default="-",
            help="A table (*.xlsx, *.csv, *.tsv, *.parquet) or JSON Lines. By default, stdout.",
        ),
        click.option("--overwrite", is_flag=True, help="Replace the output if it exists."),
        click.option(
            "--format",
            type=click.Choice(get_args(Format)),
            help="The format of a text input. By default, found from its name and content.",
        ),
        encoding_option,
        click.option("--sheet", help="A workbook's sheet. By default, the first with the columns."),
        click.option("-q", "--quiet", is_flag=True, help="Show no progress and no summary."),
    )


def encoder_options(default_model: str) -> _Decorator:
    """Add the options of a command that runs an encoder."""
    return lambda command: add_options(
        command,
        model_option_with(default_model),
        click.option("--column", default="text", show_default=True, help="The column to read."),
        click.option("--truncate", is_flag=True, help="Cut a text that is past the limit."),
        click.option("--max-length", type=click.IntRange(min=4), help="The limit, in tokens."),
        click.option("--threads", type=click.IntRange(min=1), help="By default, all usable CPUs."),
        click.option("--gpu-layers", type=click.IntRange(min=0), help="Layers on the GPU."),
        kernels_option,
    )


def encoder_keywords(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options of `Embedder` and `Reranker` that the user gave."""
    return load_keywords(options, ("max_length", "threads", "gpu_layers"))


def open_source(options: Mapping[str, Any], columns: tuple[str, ...]) -> Source:
    """The input that the options name."""
    path = None if str(options["input"]) == "-" else options["input"]
    if path is None and (sys.stdin is None or sys.stdin.isatty()):
        raise InputError("There is no input. Name a file, or pipe rows in.")
    if path is not None and not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    reading = {name: options[name] for name in ("format", "encoding", "sheet")}
    source = Source(path=path, columns=columns, **reading)
    output = output_path(options)
    for written in (output, journal_path(output)) if output else ():
        if source.status and written.is_file() and os.path.samestat(source.status, written.stat()):
            raise InputError(f"{written} is both the input and the output. Choose another output.")
    return source


def output_path(options: Mapping[str, Any]) -> Path | None:
    """The output file, or None for standard output."""
    path: Path = options["output"]
    if str(path) in ("-", "/dev/stdout"):
        return None
    if not path.parent.is_dir():
        raise InputError(f"The output's folder {path.parent} does not exist. Create it first.")
    return path


@contextlib.contextmanager
def whole_output(path: Path, options: Mapping[str, Any], source: Source) -> Iterator[Path]:
    """A file that takes the place of `path` once it is complete, and so cannot be resumed."""
    if options.get("resume"):
        raise InputError(f"{path} cannot be resumed. Write Parquet or JSON Lines for --resume.")
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file. Choose another output.")
    _refuse_workbook(path)
    with written_atomically(path, mode=mode_within(path, source.status), alone=True) as temporary:
        if path.exists() and path.stat().st_size and not options["overwrite"]:
            raise InputError(f"{path} already exists. Pass --overwrite to replace it.")
        yield temporary


@contextlib.contextmanager
def open_sink(options: Mapping[str, Any], source: Source, answers: Answers) -> Iterator[Sink]:
    """The output that the options name. It is untouched until its `start`."""
    path, resume, overwrite = output_path(options), options["resume"], options["overwrite"]
    if resume and overwrite:
        raise InputError("--resume and --overwrite contradict each other. Pass one of them.")
    if path is not None and (path.is_file() or not path.exists()):
        mode: Mode = "resume" if resume else "overwrite" if overwrite else "new"
        with contextlib.closing(_journal(path, mode, source, answers)) as journal:
            yield journal
    elif resume:
        raise InputError("Only a file can be resumed. Name it with -o.")
    else:
        with path.open("wb") if path else contextlib.nullcontext(sys.stdout.buffer) as stream:
            yield Stream(stream)


def begun_with(sink: Sink | None) -> dict[str, Any]:
    """The settings of the job that is being resumed, or none."""
    return sink.settings_at_start() if isinstance(sink, Journal) else {}


def _journal(path: Path, mode: Mode, source: Source, answers: Answers) -> Journal:
    if not names_table(path) and path.suffix.lower() not in _OTHER_WORKBOOKS:
        return Journal(path, mode, sources=[source.status])
    if mode == "resume" and holds_json_lines(path):
        Notes()(f"{path} was begun as JSON Lines, so it goes on as that.")
        return Journal(path, mode, sources=[source.status])
    _refuse_workbook(path)
    return TableJournal(Table(path, source, answers), mode)


def _refuse_workbook(path: Path) -> None:
    if path.suffix.lower() in _OTHER_WORKBOOKS:
        raise InputError(f"Workbooks are written only as xlsx. Name {path.with_suffix('.xlsx')}.")


def surveyed(source: Source, sink: Sink | None, limit: int | None) -> tuple[Source, Survey | None]:
    """Check the rows before any work. A job that is resumed reads them as it did when it began."""
    digest = sink.digest if isinstance(sink, Journal) else None
    if digest:
        for reading in source.readings():
            with contextlib.suppress(InputError):
                survey = reading.survey(note=Notes()) if reading is source else reading.survey()
                if survey and survey.digest == digest:
                    if reading is not source:
                        Notes()(f"{source.name} is read as it was when the job began.")
                    return reading, survey
    # A job that has a digest is compared with the whole file.
    return source, source.survey(limit=None if digest else limit, note=Notes())


def run_job(
    source: Source,
    survey: Survey | None,
    work: Callable[[Iterator[Row]], Iterator[Record]],
    sink: Sink,
    settings: Mapping[str, Any],
    options: Mapping[str, Any],
) -> Meter:
    """Give `work` the rows that `sink` lacks, and write its records, in whatever order."""
    rows = source.rows() if survey else source.rows(note=Notes())
    pending = sink.start(settings, rows, digest=survey.digest if survey else None)
    total = survey.rows if survey else None
    if limit := options["limit"]:
        pending, total = _first(pending, limit), total and max(min(total, limit), sink.finished)
    meter = Meter(total, done=sink.finished, failed=sink.failed, quiet=options["quiet"])
    try:
        with meter:
            for record in work(pending):
                if sink.write(record):
                    meter.count(record)
        if isinstance(sink, TableJournal):
            sink.finish()
    except KeyboardInterrupt:
        advice = " Run again with --resume to go on." if isinstance(sink, Journal) else ""
        click.echo(f"Stopped after {sink.finished:,} rows.{advice}", err=True)
        raise click.exceptions.Exit(130) from None
    except ChangedInputError as error:
        if not isinstance(sink, Journal):
            raise
        raise ChangedInputError(
            f"{error} The {sink.finished:,} rows that are done are kept.",
            remedy="If its rows are as they were, pass --resume. If not, pass --overwrite.",
        ) from None
    return meter


def _first(rows: Iterator[Row], limit: int) -> Iterator[Row]:
    """Those of `rows` that are among the input's first `limit`. A pipe is not asked for more."""
    for row in rows:
        if row.index < limit:
            yield row
        if row.index >= limit - 1:
            return


def conclude(meter: Meter) -> None:
    """Say how the job ended, and exit with 1 if it had rows and none succeeded."""
    meter.summarise()
    if meter.all_failed:
        raise click.exceptions.Exit(1)
