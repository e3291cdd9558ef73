"""llama-cpp-python's `Llama`, which runs one request at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from llama_cpp import Llama  # noqa: TID251

from benchmarks.contestants.base import Contestant, Messages, Reply, Setup
from benchmarks.flags import LLAMA_OPTIONS


class _CountingLlama(Llama):
    rows = 0
    ignore_eos = False

    def eval(self, tokens: Sequence[int]) -> None:
        self.rows += len(tokens)
        super().eval(tokens)

    def sample(self, *args: Any, **kwargs: Any) -> int:
        # `logit_bias` would do this too, but it copies the whole vocabulary for every token.
        if self.ignore_eos:
            self._ctx.get_logits_ith(-1)[self.token_eos()] = -math.inf
        return super().sample(*args, **kwargs)


class LlamaClass(Contestant):
    """`Llama`, which keeps the prefix that a request shares with the one before."""

    concurrent = False

    def __init__(self, setup: Setup) -> None:
        self._llama = _CountingLlama(
            setup.model,
            n_threads=setup.threads,
            n_threads_batch=setup.threads,
            logits_all=setup.job == "score",
            embedding=setup.embeds,
            verbose=False,
            **LLAMA_OPTIONS,
        )

    def chat(self, messages: Messages, max_tokens: int, schema: dict[str, Any] | None) -> Reply:
        self._llama.ignore_eos = schema is None
        shape = None if schema is None else {"type": "json_object", "schema": schema}
        before = self._llama.rows
        answer = self._llama.create_chat_completion(
            messages, max_tokens=max_tokens, temperature=0, repeat_penalty=1, response_format=shape
        )
        prompt, output = answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]
        cached = prompt + output - 1 - (self._llama.rows - before)
        return Reply(answer["choices"][0]["message"]["content"], prompt, max(cached, 0), output)

    def score(self, items: Sequence[tuple[str, list[str]]]) -> list[list[float]]:
        # The documented route, `echo` with `logprobs`, sorts the vocabulary in Python for every
        # token of the context. Rewinding by hand computes nothing twice and is far faster.
        return [
            [self._total(self._tokens(context), self._tokens(choice)) for choice in choices]
            for context, choices in items
        ]

    def _tokens(self, text: str) -> list[int]:
        return self._llama.tokenize(text.encode(), add_bos=False)

    def _total(self, context: list[int], choice: list[int]) -> float:
        llama, needed = self._llama, context + choice[:-1]
        llama.n_tokens = Llama.longest_token_prefix(llama.input_ids[: llama.n_tokens], needed)
        if llama.n_tokens < len(needed):
            llama.eval(needed[llama.n_tokens :])
        logprobs = Llama.logits_to_logprobs(llama.scores[len(context) - 1 : len(needed)])
        return float(logprobs[np.arange(len(choice)), choice].sum())

    def embed(self, texts: list[str]) -> Any:
        return np.array(self._llama.embed(texts, normalize=True))

    def counters(self) -> dict[str, float]:
        return {"rows": self._llama.rows}

    def close(self) -> None:
        self._llama.close()
