"""Classes for `Dataset.map_batches`. Ray makes one, and so one engine, in each actor."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import numpy as np
import pyarrow as pa
from typing_extensions import Unpack

from llamaloom.api.encoders.embedder import Embedder, EmbedderOptions, Role
from llamaloom.api.llm.llm import LLM, LLMOptions
from llamaloom.api.model import Source
from llamaloom.api.options import MapOptions, check_keywords
from llamaloom.bulk.jobs.embed_rerank import encode_rows
from llamaloom.bulk.jobs.generate import Record
from llamaloom.bulk.jobs.template import Template
from llamaloom.errors import ClosedError, InputError, InsufficientMemoryError
from llamaloom.integrations.ray.columns import read_rows, text_column, with_columns
from llamaloom.integrations.ray.resources import with_threads

_NO_COLUMN_FOR = ("tools", "logprobs")


class Generate:
    """Answers `prompt`, with `{column}` filled in, for each row of a batch.

    It adds three columns: `output`, and that name with `_finish_reason` and with `_error`. A row
    that fails has only the last. `options` are those of `LLM` and of `LLM.map`.
    """

    def __init__(
        self,
        source: Source,
        *,
        prompt: str = "{text}",
        output: str = "output",
        template: bool = True,
        **options: Any,
    ) -> None:
        given = check_keywords(options, LLMOptions, MapOptions)
        _check_texts(prompt=prompt, output=output)
        if unfit := [name for name in _NO_COLUMN_FOR if name in given]:
            raise InputError(f"Generate has no column for {unfit[0]}. Call LLM.map in your class.")
        self._prompt = Template.parse(prompt)
        self._names = (output, f"{output}_finish_reason", f"{output}_error")
        engine = {name: given.pop(name) for name in given.keys() & LLMOptions.__optional_keys__}
        self._keywords = {"template": template, **given}
        with ExitStack() as undo:
            self.llm = undo.enter_context(LLM(source, **with_threads(engine)))
            # A keyword that would fail every row fails here.
            list(self.llm.map((), **self._keywords))
            undo.pop_all()

    def __call__(self, batch: Any) -> Any:
        """The batch with the new columns. Threads may call it at once, and then share batches."""
        rows = read_rows(batch, self._prompt.columns, self._names)
        outcomes: list[tuple[str | None, str | None, str | None]] = [(None, None, None)] * len(rows)
        prompts = {}
        for row in rows:
            try:
                prompts[row.index] = self._prompt.render(row)
            except InputError as error:
                outcomes[row.index] = (None, None, str(error))
        with self.llm.map(prompts.values(), **self._keywords) as results:
            for index, result in zip(prompts, results, strict=True):
                if isinstance(result.error, ClosedError | InsufficientMemoryError):
                    raise result.error
                done = (result.text, result.finish_reason, None)
                outcomes[index] = (None, None, str(result.error)) if result.error else done
        columns = [text_column([outcome[part] for outcome in outcomes]) for part in range(3)]
        return with_columns(batch, dict(zip(self._names, columns, strict=True)))

    def close(self) -> None:
        """Free the model. An actor that ends does so anyway."""
        self.llm.close()


class Embed:
    """Embeds `column` for each row of a batch.

    It adds the float32 column `output`, and that name with `_error`. The vector of a row that
    fails is all NaN. The other keywords are those of `Embedder.embed` and of `Embedder`.
    """

    def __init__(
        self,
        source: Source,
        *,
        column: str = "text",
        output: str = "embedding",
        role: Role = "document",
        normalize: bool = True,
        dimensions: int | None = None,
        truncate: bool = False,
        **options: Unpack[EmbedderOptions],
    ) -> None:
        _check_texts(column=column, output=output)
        self._column = column
        self._names = (output, f"{output}_error")
        self._keywords: dict[str, Any] = {
            "role": role,
            "normalize": normalize,
            "dimensions": dimensions,
            "truncate": truncate,
        }
        with ExitStack() as undo:
            self.embedder = undo.enter_context(Embedder(source, **with_threads(options)))
            self._width = self.embedder.embed([], **self._keywords).shape[1]
            undo.pop_all()

    def __call__(self, batch: Any) -> Any:
        """The batch with the new columns. Threads may call it at once, and then share batches."""
        rows = read_rows(batch, [self._column], self._names)
        records = list(encode_rows(rows, self._column, self._encode))
        matrix = np.full((len(rows), self._width), np.nan, np.float32)
        for record in records:
            matrix[record["index"]] = record.get("embedding", np.nan)
        vectors = pa.FixedSizeListArray.from_arrays(matrix.reshape(-1), self._width)
        # These rows' errors name the flag of `llamaloom embed`.
        said = [record.get("error") for record in records]
        errors = text_column(
            [text and text.replace("--truncate", "truncate=True") for text in said]
        )
        return with_columns(batch, dict(zip(self._names, (vectors, errors), strict=True)))

    def close(self) -> None:
        """Free the model. An actor that ends does so anyway."""
        self.embedder.close()

    def _encode(self, texts: list[str]) -> list[Record]:
        return [{"embedding": vector} for vector in self.embedder.embed(texts, **self._keywords)]


def _check_texts(**texts: object) -> None:
    for name, text in texts.items():
        if not isinstance(text, str) or not text:
            raise InputError(f"{name} must be a non-empty string, not {text!r:.80}.")
