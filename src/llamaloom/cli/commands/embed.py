"""`llamaloom embed`: a vector for every row of a file."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import Any

import click

import llamaloom as ll
from llamaloom.bulk.jobs.embed_rerank import encode_rows
from llamaloom.bulk.writers.layout import Answers
from llamaloom.bulk.writers.sinks import Matrix
from llamaloom.cli import migrations, row_jobs
from llamaloom.cli.options import check_text
from llamaloom.cli.progress import progress_bars
from llamaloom.models.inspection import read_gguf
from llamaloom.models.renewal import model_of_job
from llamaloom.runtime.sources import resolve

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_ANSWERS = Answers(keys={"embedding": "vector"})
_PER_CALL = ("role", "normalize", "dimensions", "truncate")
_SETTINGS = (*_PER_CALL, "column", "pooling", "prefix", "max_length")


@click.command()
@row_jobs.file_options
@row_jobs.resume_options
@row_jobs.encoder_options(DEFAULT_MODEL)
@click.option(
    "--role",
    type=click.Choice(["document", "query"]),
    help="Which of the model's prefixes the texts get. Without it, they get its default one.",
)
@click.option("--prefix", help="Put this before each text, in place of the model's prefix.")
@click.option(
    "--pooling", type=click.Choice(["mean", "cls", "last"]), help="Overrides the model's."
)
@click.option("--dimensions", type=click.IntRange(min=1), help="Keep this many leading numbers.")
@click.option("--normalize/--no-normalize", default=True, help="Unit length, which is the default.")
def command(**options: Any) -> None:
    """Embed one column of every row of INPUT: CSV, xlsx, Parquet, JSON, JSON Lines or plain lines.

    An output named *.npy is a float32 matrix, with NaN for a row that failed. A table gets the
    input's columns, "embedding" and "error". JSON Lines have "index", "input", and one of those.
    """
    check_text(prefix=options["prefix"])
    source = row_jobs.open_source(options, (options["column"],))
    output = row_jobs.output_path(options)
    npy = output if output and output.suffix.lower() == ".npy" else None
    with ExitStack() as stack:
        if npy:
            temporary = stack.enter_context(row_jobs.whole_output(npy, options, source))
        else:
            sink = stack.enter_context(row_jobs.open_sink(options, source, _ANSWERS))
        source, survey = row_jobs.surveyed(source, None if npy else sink, options["limit"])
        begun = row_jobs.begun_with(None if npy else sink)
        is_old = migrations.is_old_embed_job(begun)
        if is_old:
            options["role"] = options["role"] or "document"
        settings = {name: options[name] for name in _SETTINGS}
        with progress_bars() as on_progress:
            path = resolve(options["source"], on_progress=on_progress)
            path, settings["model"] = model_of_job(path, begun.get("model"))
            if is_old:
                options |= migrations.old_embed_defaults(options, read_gguf(path))
            embedder = ll.Embedder(
                path,
                pooling=options["pooling"],
                query_prefix=options["prefix"],
                document_prefix=options["prefix"],
                on_progress=on_progress,
                **row_jobs.encoder_keywords(options),
            )
        stack.enter_context(embedder)
        keywords = {name: options[name] for name in _PER_CALL}
        width = embedder.embed([], **keywords).shape[1]
        if not is_old:
            settings["width"] = width
        if npy:
            sink = matrix = Matrix(stack.enter_context(temporary.open("wb")), width)

        def encode(texts: list[str]) -> list[dict[str, Any]]:
            vectors = embedder.embed(texts, **keywords)
            return [{"embedding": row if npy else _shortest(row)} for row in vectors]

        work = partial(encode_rows, column=options["column"], encode=encode)
        meter = row_jobs.run_job(source, survey, work, sink, settings, options)
        if npy:
            matrix.finish()
    row_jobs.conclude(meter)


def _shortest(vector: Any) -> list[float]:
    """Nine digits are all that a float32 has, and half of what Python would print."""
    return [float(f"{value:.9g}") for value in vector.tolist()]
