"""What a job asks of a contestant."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

Messages = list[dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class Setup:
    """One run. `flags` replaces llama-server's tuned flags; `options` go to llamaloom."""

    job: str
    contestant: str
    model: str
    threads: int
    seed: int
    flags: str | None = None
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def embeds(self) -> bool:
        """Whether the job needs an encoder."""
        return self.job.startswith("embed")


@dataclass(frozen=True)
class Reply:
    """A chat reply and its usage. `cached_tokens` is None where a contestant does not tell."""

    text: str
    prompt_tokens: int
    cached_tokens: int | None
    output_tokens: int


class Contestant:
    """A loaded model. Each kind overrides the work that it can do."""

    concurrent = True
    # llamaloom reuses neither prefixes nor drafts from requests with another salt.
    salt = ""

    @property
    def pid(self) -> int:
        """The process that holds the model."""
        return os.getpid()

    def chat(self, messages: Messages, max_tokens: int, schema: dict[str, Any] | None) -> Reply:
        """Reply greedily: under the schema, or else with exactly `max_tokens` tokens."""
        raise self._cannot("chat")

    def stream(self, messages: Messages, max_tokens: int) -> Iterator[str]:
        """Yield the text of a reply of exactly `max_tokens` tokens as it arrives."""
        raise self._cannot("stream")

    def score(self, items: Sequence[tuple[str, list[str]]]) -> list[list[float]]:
        """The total log-probability of each continuation of each context."""
        raise self._cannot("score")

    def embed(self, texts: list[str]) -> Any:
        """An array with one unit row for each text."""
        raise self._cannot("embed")

    def counters(self) -> dict[str, float]:
        """Running totals, of which a run reports the increase."""
        return {}

    def close(self) -> None:
        """Release the model."""

    def _cannot(self, work: str) -> Exception:
        return NotImplementedError(f"{type(self).__name__} cannot {work}.")
