"""llamaloom through its public interface."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import llamaloom as ll
from benchmarks.contestants.base import Contestant, Messages, Reply, Setup

_VARIANTS = {"llamaloom-plain": {"speculate": False}, "llamaloom-stock": {"kernels": False}}


def start(setup: Setup) -> Contestant:
    """Load the kind of model that the job needs."""
    return Encoder(setup) if setup.embeds else Generator(setup)


def _options(setup: Setup) -> dict[str, Any]:
    return {"threads": setup.threads, **setup.options, **_VARIANTS.get(setup.contestant, {})}


class Generator(Contestant):
    """An `LLM`, shared between the job's threads."""

    def __init__(self, setup: Setup) -> None:
        self._llm = ll.LLM(setup.model, **_options(setup))

    def chat(self, messages: Messages, max_tokens: int, schema: dict[str, Any] | None) -> Reply:
        ending = {"ignore_eos": True} if schema is None else {"schema": schema}
        try:
            result = self._llm.chat(messages, max_tokens=max_tokens, cache_salt=self.salt, **ending)
        except ll.IncompleteError as error:
            result = error.result
        usage = result.usage
        return Reply(result.text, usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens)

    def score(self, items: Sequence[tuple[str, list[str]]]) -> list[list[float]]:
        return [[score.total for score in scores] for scores in self._llm.score_many(items)]

    def counters(self) -> dict[str, float]:
        stats = self._llm.stats()
        return {
            "steps": stats.steps,
            "rows": stats.computed_tokens,
            "decode_seconds": stats.decode_seconds,
            "drafted": stats.drafts.proposed,
            "accepted": stats.drafts.accepted,
            **({"encoded_images": stats.encoded_images} if stats.encoded_images else {}),
        }

    def close(self) -> None:
        self._llm.close()


class Encoder(Contestant):
    """An `Embedder`."""

    def __init__(self, setup: Setup) -> None:
        self._embedder = ll.Embedder(setup.model, **_options(setup))

    def embed(self, texts: list[str]) -> Any:
        return self._embedder.embed(texts)

    def close(self) -> None:
        self._embedder.close()
