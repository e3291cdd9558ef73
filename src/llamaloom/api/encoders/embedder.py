"""Texts to vectors."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Literal, get_args

import numpy as np
from typing_extensions import Unpack

from llamaloom import checks
from llamaloom.api.drivers.flow import Blocking, Flow, awaitable, blocking
from llamaloom.api.encoders.encoder import AsyncEncoder, Encoder, EncoderOptions, listed
from llamaloom.api.model import AsyncModel, Model, Source
from llamaloom.api.options import check_keywords
from llamaloom.errors import InputError, ModelError
from llamaloom.models.inspection import GGUFInfo
from llamaloom.native.base_context import Floats
from llamaloom.native.encoder import Piece

Pooling = Literal["mean", "cls", "last"]
Role = Literal["document", "query"]
Texts = Iterable[str | Sequence[int]]

_POOLINGS: dict[Any, Pooling | None] = {0: None, 1: "mean", 2: "cls", 3: "last"}
_CHOOSE = 'Pass pooling="mean", "cls" or "last", as its model card says.'


class EmbedderOptions(EncoderOptions, total=False):
    """The options of `Embedder`."""

    pooling: Pooling | None
    query_prefix: str | None
    document_prefix: str | None


class _Methods:
    """The flows behind both fronts."""

    @property
    def _embedder(self) -> Embedder:
        raise NotImplementedError

    def _tokenize(
        self, texts: Texts, *, role: Role = "document", truncate: bool = False
    ) -> Flow[list[list[int]]]:
        """The tokens that the model reads for each text, with its prefix and its end tokens.

        Embedding these gives the same vectors as embedding the texts.
        """
        embedder = self._embedder
        embedder._check_open()
        prefix = embedder._prefixes[checks.one_of("role", role, get_args(Role))]

        def frame() -> list[list[int]]:
            items = listed("texts", texts)
            return [
                embedder._framer.single(
                    item,
                    prefix,
                    truncate=truncate,
                    name=f"Text {index:,}" if len(items) > 1 else "The text",
                )
                for index, item in enumerate(items)
            ]

        tokens: list[list[int]] = yield Blocking(frame, pure=True)
        return tokens

    def _embed(
        self,
        texts: str | Texts,
        *,
        role: Role = "document",
        normalize: bool = True,
        dimensions: int | None = None,
        truncate: bool = False,
    ) -> Flow[Floats]:
        """A float32 array with a row for each text, in order. A lone string gives one vector.

        An item may also be a list of token ids, which is read as it is. `role` picks the prefix.
        `dimensions` keeps that many leading numbers, before `normalize` scales to unit length.
        A text past `max_length` raises `ContextOverflowError`, unless `truncate` cuts it.
        """
        embedder = self._embedder
        if embedder.pooling is None:
            raise ModelError(f"The model does not pool its tokens. {_CHOOSE} Or use embed_tokens.")
        width = embedder._width(dimensions)
        items = [texts] if isinstance(texts, str) else texts
        tokens = yield from self._tokenize(items, role=role, truncate=truncate)
        vectors = yield from embedder._compute(list(map(Piece, tokens)), embedder.pooling)
        matrix = np.array(vectors, np.float32).reshape(len(vectors), embedder.dimensions)
        matrix = _finished(matrix, width, normalize)
        return matrix[0] if isinstance(texts, str) else matrix

    def _embed_tokens(
        self,
        texts: Texts,
        *,
        role: Role = "document",
        normalize: bool = False,
        dimensions: int | None = None,
        truncate: bool = False,
    ) -> Flow[list[Floats]]:
        """For each text, an array with a row for each of the tokens that `tokenize` gives."""
        embedder = self._embedder
        width = embedder._width(dimensions)
        tokens = yield from self._tokenize(texts, role=role, truncate=truncate)
        outputs = yield from embedder._compute(list(map(Piece, tokens)), None)
        return [_finished(rows, width, normalize) for rows in outputs]


class Embedder(_Methods, Encoder):
    """Embeds texts with an encoder or a decoder. Threads may share it, and then share batches.

    `pooling` and the prefixes default to the model's own. `max_length` defaults to all that the
    model can read; "tuned" is the length that an imported model was tuned for.
    """

    def __init__(
        self, source: Source | Model | AsyncModel, **options: Unpack[EmbedderOptions]
    ) -> None:
        given = check_keywords(options, EmbedderOptions)
        self._pooling: Pooling | None = None
        if "pooling" in given:
            self._pooling = checks.one_of("pooling", given["pooling"], get_args(Pooling))
        self._prefixes = {r: given[f"{r}_prefix"] for r in get_args(Role) if f"{r}_prefix" in given}
        for role, prefix in self._prefixes.items():
            if not isinstance(prefix, str):
                raise InputError(f"{role}_prefix must be text, not {prefix!r:.80}.")
        super().__init__(source, given)

    embed = blocking(_Methods._embed)
    embed_tokens = blocking(_Methods._embed_tokens)
    tokenize = blocking(_Methods._tokenize)

    @property
    def dimensions(self) -> int:
        """The numbers in a vector that is not cut."""
        return self._engine.width

    @property
    def pooling(self) -> Pooling | None:
        """How tokens become one vector. None for a model that only embeds tokens."""
        return self._pooling

    @property
    def _embedder(self) -> Embedder:
        return self

    def _prepare(self, info: GGUFInfo) -> None:
        for role in get_args(Role):
            self._prefixes.setdefault(role, str(info.metadata.get(f"llamaloom.{role}_prefix", "")))
        if self._pooling is not None:
            return
        if info.tensor("cls.output.weight") or info.get("pooling_type") == 4:
            raise ModelError("The model is a reranker, not an embedder. Open it with Reranker.")
        if info.get("pooling_type") not in _POOLINGS:
            raise ModelError(
                f"The model names no pooling, so it may not be an embedding model. {_CHOOSE}"
            )
        self._pooling = _POOLINGS[info.get("pooling_type")]

    def _width(self, dimensions: int | None) -> int:
        if dimensions is None:
            return self.dimensions
        return checks.integer("dimensions", dimensions, 1, self.dimensions)


class AsyncEmbedder(_Methods, AsyncEncoder[Embedder]):
    """`Embedder` for asyncio, with the same options. It loads in `async with` or `open`."""

    def __init__(
        self, source: Source | Model | AsyncModel, **options: Unpack[EmbedderOptions]
    ) -> None:
        given = check_keywords(options, EmbedderOptions)
        on_progress = given.pop("on_progress", None)
        super().__init__(lambda report: Embedder(source, on_progress=report, **given), on_progress)

    embed = awaitable(_Methods._embed)
    embed_tokens = awaitable(_Methods._embed_tokens)
    tokenize = awaitable(_Methods._tokenize)

    @property
    def dimensions(self) -> int:
        """The numbers in a vector that is not cut."""
        return self._inner.dimensions

    @property
    def pooling(self) -> Pooling | None:
        """How tokens become one vector. None for a model that only embeds tokens."""
        return self._inner.pooling

    @property
    def _embedder(self) -> Embedder:
        return self._inner


def _finished(rows: Floats, width: int, normalize: bool) -> Floats:
    rows = np.ascontiguousarray(rows[:, :width])
    if normalize:
        rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30)
    return rows
