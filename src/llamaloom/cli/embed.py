"""`llamaloom embed`: a vector for every row of a file."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import Any

import click

import llamaloom as ll
from llamaloom.bulk.encoding import encode_rows
from llamaloom.bulk.layout import Answers
from llamaloom.bulk.sinks import Matrix
from llamaloom.cli import rowjobs
from llamaloom.cli.options import check_text
from llamaloom.cli.progress import progress_bars
from llamaloom.models.inspection import fingerprint, read_gguf
from llamaloom.runtime.sources import resolve

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_ANSWERS = Answers(keys={"embedding": "vector"})
_PER_CALL = ("role", "normalize", "dimensions", "truncate")
_SETTINGS = (*_PER_CALL, "column", "pooling", "prefix", "max_length")


@click.command()
@rowjobs.file_options
@rowjobs.resume_options
@rowjobs.encoder_options(DEFAULT_MODEL)
@click.option(
    "--role",
    type=click.Choice(["document", "query"]),
    default="document",
    show_default=True,
    help="Which of the model's prefixes the texts get.",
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
    source = rowjobs.open_source(options, (options["column"],))
    output = rowjobs.output_path(options)
    npy = output if output and output.suffix.lower() == ".npy" else None
    with ExitStack() as stack:
        if npy:
            temporary = stack.enter_context(rowjobs.whole_output(npy, options, source))
        else:
            sink = stack.enter_context(rowjobs.open_sink(options, source, _ANSWERS))
        source, survey = rowjobs.surveyed(source, None if npy else sink, options["limit"])
        with progress_bars() as on_progress:
            path = resolve(options["source"], on_progress=on_progress)
            embedder = ll.Embedder(
                path,
                pooling=options["pooling"],
                query_prefix=options["prefix"],
                document_prefix=options["prefix"],
                on_progress=on_progress,
                **rowjobs.encoder_keywords(options),
            )
        stack.enter_context(embedder)
        keywords = {name: options[name] for name in _PER_CALL}
        width = embedder.embed([], **keywords).shape[1]
        if npy:
            sink = matrix = Matrix(stack.enter_context(temporary.open("wb")), width)

        def encode(texts: list[str]) -> list[dict[str, Any]]:
            vectors = embedder.embed(texts, **keywords)
            return [{"embedding": row if npy else _shortest(row)} for row in vectors]

        settings = {name: options[name] for name in _SETTINGS}
        settings["model"] = fingerprint(read_gguf(path))
        work = partial(encode_rows, column=options["column"], encode=encode)
        meter = rowjobs.run_job(source, survey, work, sink, settings, options)
        if npy:
            matrix.finish()
    rowjobs.conclude(meter)


def _shortest(vector: Any) -> list[float]:
    """Nine digits are all that a float32 has, and half of what Python would print."""
    return [float(f"{value:.9g}") for value in vector.tolist()]
