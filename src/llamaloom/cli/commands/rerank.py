"""`llamaloom rerank`: the rows of a file, best first."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import click

import llamaloom as ll
from llamaloom.bulk.jobs.embed_rerank import best_first, encode_rows
from llamaloom.bulk.jobs.generate import Record
from llamaloom.bulk.journal import encode_record
from llamaloom.bulk.readers.reader import Source
from llamaloom.bulk.writers.layout import Answers
from llamaloom.bulk.writers.table import Table, names_table
from llamaloom.cli import row_jobs
from llamaloom.cli.meter import Meter
from llamaloom.cli.notes import Notes
from llamaloom.cli.options import check_text
from llamaloom.cli.progress import progress_bars

DEFAULT_MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
_ANSWERS = Answers(keys={"index": "integer", "score": "number", "logit": "number"})


@click.command()
@click.option("--query", required=True, help="What the rows should answer.")
@click.option("--top", type=click.IntRange(min=1), help="Keep only this many of the best rows.")
@row_jobs.file_options
@row_jobs.encoder_options(DEFAULT_MODEL)
def command(**options: Any) -> None:
    """Order the rows of INPUT by how well one column answers a query.

    The rows come best first, with their "index", "score" and "logit". Those that failed come
    last, with "error".
    """
    check_text(query=options["query"])
    source = row_jobs.open_source(options, (options["column"],))
    output = row_jobs.output_path(options)
    table = Table(output, source, _ANSWERS) if output and names_table(output) else None
    with row_jobs.whole_output(output, options, source) if output else nullcontext() as file:
        ordered, meter = _ranked(source, options)
        if file and table:
            table.write(file, lambda: ordered)
        else:
            with file.open("wb") if file else nullcontext(sys.stdout.buffer) as stream:
                stream.writelines(map(encode_record, ordered))
                stream.flush()
    row_jobs.conclude(meter)


def _ranked(source: Source, options: dict[str, Any]) -> tuple[list[Record], Meter]:
    survey = source.survey(note=Notes())
    with progress_bars() as on_progress:
        keywords = row_jobs.encoder_keywords(options)
        reranker = ll.Reranker(options["source"], on_progress=on_progress, **keywords)
    meter = Meter(survey.rows if survey else None, quiet=options["quiet"])

    def encode(texts: list[str]) -> list[dict[str, Any]]:
        ranked = reranker.rerank(options["query"], texts, truncate=options["truncate"])
        return [{"score": r.score, "logit": r.logit} for r in sorted(ranked, key=lambda r: r.index)]

    def records() -> Iterator[Record]:
        rows = source.rows() if survey else source.rows(note=Notes())
        for record in encode_rows(rows, options["column"], encode):
            meter.count(record)
            yield record

    with reranker, meter:
        return best_first(records(), options["top"]), meter
