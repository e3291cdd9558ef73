"""Orders documents by how well each answers a query."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from typing_extensions import Unpack

from llamaloom.api.drivers.flow import Blocking, Flow, run, run_async
from llamaloom.api.drivers.resource import AsyncResource
from llamaloom.api.encoders.encoder import Encoder, EncoderFront, EncoderOptions, listed
from llamaloom.api.model import AsyncModel, Model, Source
from llamaloom.api.options import check_keywords
from llamaloom.errors import ModelError
from llamaloom.host import checks
from llamaloom.host.callers import Caller
from llamaloom.models.inspection import GGUFInfo
from llamaloom.native.base_context import Floats
from llamaloom.native.encoder import Piece

_RELEVANT = ("yes", "true", "relevant", "positive")
# llama.cpp ends these heads with a softmax, and all others with raw logits.
_GIVE_PROBABILITIES = ("qwen3", "qwen3vl")


@dataclass(frozen=True, slots=True)
class Ranked:
    """How well document number `index` answers the query.

    `score` is from 0 to 1, the sigmoid of `logit`. `token_count` is what the model read for it.
    """

    index: int
    score: float
    logit: float
    token_count: int


class RerankerOptions(EncoderOptions, total=False):
    """The options of `Reranker`."""

    label: str | None


class _Shared(EncoderFront["Reranker"]):
    """What `Reranker` and `AsyncReranker` have in common."""

    def _rerank(self, query: str, documents: Any, top_n: Any, truncate: bool) -> Flow[list[Ranked]]:
        reranker = self._open
        if top_n is not None:
            top_n = checks.integer("top_n", top_n, 0)
        checks.text("The query", query)
        truncate = checks.truth("truncate", truncate)
        frame = partial(reranker._pairs, query, documents, truncate, self._caller)
        pairs: list[Piece] = yield Blocking(frame, caller=self._caller)
        outputs = yield from reranker._compute(pairs, "last")
        ranked = [
            Ranked(index, _sigmoid(logit), logit, len(pairs[index].tokens))
            for index, logit in enumerate(map(reranker._logit, outputs))
        ]
        return sorted(ranked, key=lambda each: -each.logit)[:top_n]


class Reranker(_Shared, Encoder):
    """Scores query and document pairs with a cross-encoder, or a decoder that has a head.

    Threads may share it, and then share batches. `label` names the class that means "relevant",
    for a head with several. `max_length` is as for `Embedder`.
    """

    def __init__(
        self, source: Source | Model | AsyncModel, **options: Unpack[RerankerOptions]
    ) -> None:
        given = check_keywords(options, RerankerOptions)
        self._label = given.get("label")
        super().__init__("reranker", source, given)

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        top_n: int | None = None,
        truncate: bool = False,
    ) -> list[Ranked]:
        """The documents, or the `top_n` of them, best first. Equal ones keep their order.

        A pair past `max_length` raises `ContextOverflowError`, unless `truncate` cuts it.
        """
        return run(self._rerank(query, documents, top_n, truncate))

    def _prepare(self, info: GGUFInfo) -> None:
        if not info.has_classifier:
            raise ModelError(
                "The model has no classifier head, so it cannot rerank.",
                remedy="Use a cross-encoder, or compare the vectors of an Embedder.",
            )
        labels = [str(label) for label in info.get("classifier.output_labels", ())]
        self._class = _relevant_class(labels, self._label)
        self._gives_probabilities = info.architecture in _GIVE_PROBABILITIES
        if info.architecture == "bert" and not info.tensor("cls.weight"):
            raise ModelError(
                f"{info.paths[0].name} lacks the pooler (cls.weight) that its classifier was "
                "trained on, so its scores would be wrong.",
                remedy="Name its safetensors repository or folder, which is imported whole.",
            )
        self._prefix = str(info.metadata.get("llamaloom.default_prefix", ""))

    def _pairs(
        self, query: str, documents: Iterable[str], truncate: bool, caller: Caller
    ) -> list[Piece]:
        items, pairs = listed("documents", documents), []
        asked = self._framer.query(query, self._prefix)
        for index, document in enumerate(caller.each(items)):
            name = f"Document {index:,}" if len(items) > 1 else "The document"
            checks.text(name, document)
            name += ", with the query,"
            pairs.append(self._framer.pair(asked, document, truncate=truncate, name=name))
        return pairs

    def _logit(self, output: Floats) -> float:
        """The log-odds of the relevant class."""
        if len(output) == 1:
            return float(output[0])
        logits = np.log(np.maximum(output, 1e-37)) if self._gives_probabilities else output
        return float(logits[self._class] - np.logaddexp.reduce(np.delete(logits, self._class)))


class AsyncReranker(_Shared, AsyncResource[Reranker]):
    """`Reranker` for asyncio, with the same options. It loads in `async with` or `open`."""

    def __init__(
        self, source: Source | Model | AsyncModel, **options: Unpack[RerankerOptions]
    ) -> None:
        super().__init__(partial(Reranker, source), check_keywords(options, RerankerOptions))

    async def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        top_n: int | None = None,
        truncate: bool = False,
    ) -> list[Ranked]:
        """The documents, or the `top_n` of them, best first. Equal ones keep their order."""
        return await run_async(self._rerank(query, documents, top_n, truncate))


def _relevant_class(labels: list[str], chosen: str | None) -> int:
    if chosen is not None:
        return labels.index(checks.one_of("label", chosen, labels))
    named = [place for place, label in enumerate(labels) if label.lower() in _RELEVANT]
    if len(labels) > 2 and len(named) != 1:
        raise ModelError(
            f"The model's head has {len(labels)} classes: {', '.join(labels[:10])}.",
            remedy="Pass label= to say which one means relevant.",
        )
    return named[0] if named else max(len(labels) - 1, 0)


def _sigmoid(logit: float) -> float:
    return math.exp(-np.logaddexp(0.0, -logit))
