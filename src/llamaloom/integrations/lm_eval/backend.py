"""The harness's three kinds of request, on `score_many` and `map`."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import lm_eval.models  # noqa: F401 (it lists its own backends only while none is registered)
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, hash_string, make_disjoint_window
from tqdm import tqdm
from typing_extensions import Self, Unpack

from llamaloom.api.llm.llm import LLM, LLMOptions
from llamaloom.api.llm.mapping import Request
from llamaloom.api.model import Source
from llamaloom.chat.format import ChatConfig
from llamaloom.errors import ContextOverflowError, InputError, ModelError
from llamaloom.integrations.lm_eval.generation import generation_keywords
from llamaloom.models.inspection import fingerprint

_log = logging.getLogger("lm_eval.llamaloom")
# The harness gives these to every backend. Batches form by themselves here.
_NOT_NEEDED = ("batch_size", "max_batch_size", "device")
# Contexts in one call, for each sequence. Progress and the harness's cache advance between calls.
_CONTEXTS = 4

_Pair = tuple[tuple[str, str] | None, list[int], list[int]]


@register_model("llamaloom")
class HarnessModel(TemplateLM):  # type: ignore[misc]
    """A model for `lm_eval.simple_evaluate`. docs/evaluation.md describes its options.

    `pretrained` is a model source, opened with `options`, or an `LLM`, which stays yours to close.
    """

    def __init__(
        self,
        pretrained: Source | LLM | None = None,
        *,
        add_bos_token: bool | None = None,
        think_end_token: str | None = None,
        think: bool | None = None,
        template_options: Mapping[str, Any] | None = None,
        **options: Unpack[LLMOptions],
    ) -> None:
        super().__init__()
        given: dict[str, Any] = {k: v for k, v in options.items() if k not in _NOT_NEEDED}
        if pretrained is None:
            raise InputError("No model is named. Pass --model_args pretrained=SOURCE.")
        if isinstance(pretrained, LLM) and given:
            raise InputError(f"{min(given)} cannot change an LLM that is open. Pass it to LLM().")
        self._owned = not isinstance(pretrained, LLM)
        self.llm = pretrained if isinstance(pretrained, LLM) else LLM(pretrained, **given)
        self._special = self.llm.model.special_tokens
        self._add_bos = self._special.adds_bos if add_bos_token is None else add_bos_token
        self._think_end = think_end_token
        self._think = think
        self._template_options = template_options
        self._template = given.get("chat_template") or self.llm.model.info.chat_template

    def close(self) -> None:
        """Close the `LLM`, if it was opened here."""
        if self._owned:
            self.llm.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def max_length(self) -> int:
        """The most tokens that one request holds."""
        return self.llm.context_size

    @property
    def eot_token_id(self) -> int:
        """The token that ends a text."""
        if self._special.eos is None:
            raise ModelError("The model has no end token to stand for an empty context.")
        return self._special.eos

    @property
    def prefix_token_id(self) -> int:
        """The token that stands for an empty context."""
        return self.eot_token_id if self._special.bos is None else self._special.bos

    @property
    def tokenizer_name(self) -> str:
        """The key under which the harness caches prompts that went through the chat template."""
        sample = self.apply_chat_template([{"role": "user", "content": "?"}])
        return f"llamaloom-{hash_string(f'{self._template}{sample}')[:16]}"

    def get_model_info(self) -> dict[str, Any]:
        """What the harness records about the model beside its results."""
        model = self.llm.model
        return {
            "model_num_parameters": model.info.parameters,
            "model_dtype": model.info.description,
            "model_sha": fingerprint(model._weights.gguf),
            "context_size": self.max_length,
        }

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: object
    ) -> list[int]:
        """The tokens of `string`, with control tokens: the harness passes chats as text."""
        tokens = self.llm.model.tokenize(string, parse_special=True)
        bos = self._special.bos
        wanted = self._add_bos if add_special_tokens is None else add_special_tokens
        return [bos, *tokens] if wanted and bos is not None and tokens[:1] != [bos] else tokens

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        """The template's source, for the harness's records."""
        return self._template if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """The prompt for a chat. Without `add_generation_prompt`, its last message goes on."""
        config = ChatConfig(
            think=self._think,
            template_options=self._template_options,
            continue_final=not add_generation_prompt,
        )
        return self.llm._requests.chat_format.prompt(chat_history, config).text

    def loglikelihood_rolling(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        """The log-probability of each whole text, in the harness's own windows."""
        totals = []
        for request in tqdm(requests, desc="Scoring texts", disable=disable_tqdm):
            windows = get_rolling_token_windows(
                self.tok_encode(request.args[0]), self.prefix_token_id, self.max_length, 1
            )
            pairs = map(make_disjoint_window, windows)
            scores = self.llm.score_many((context, [scored]) for context, scored in pairs)
            totals.append(math.fsum(score.total for (score,) in scores))
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, totals[-1])
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        """The text that follows each prompt, up to a stop string or the task's limit."""
        keywords = [generation_keywords(request.args[1], self.max_length) for request in requests]
        # Sorted, prompts that share their examples follow each other and find them cached.
        order = sorted(range(len(requests)), key=lambda index: requests[index].args[0])
        cut = []

        def prompts() -> Iterator[Request]:
            for index in order:
                tokens = self.tok_encode(requests[index].args[0]) or [self.prefix_token_id]
                room = self.max_length - max(1, keywords[index]["max_tokens"])
                cut.append(len(tokens) > room)
                own = {**keywords[index], "stop": ()} if self._think_end else keywords[index]
                yield Request(tokens[-room:], **own)

        texts = [""] * len(requests)
        with self.llm.map(prompts(), template=False) as results:
            shown = tqdm(results, "Generating", len(order), disable=disable_tqdm)
            for result, index in zip(shown, order, strict=True):
                if result.error:
                    raise result.error
                stops = keywords[index]["stop"]
                texts[index] = postprocess_generated_text(result.text, stops, self._think_end)
                self.cache_hook.add_partial("generate_until", requests[index].args, texts[index])
        self._warn_of_cuts(sum(cut))
        return texts

    def _loglikelihood_tokens(
        self, requests: Sequence[_Pair], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        choices: dict[tuple[int, ...], list[int]] = {}
        for index, (_, context, continuation) in enumerate(requests):
            choices.setdefault(self._fitted(context, continuation), []).append(index)
        self._warn_of_cuts(sum(len(a) + len(b) > self.max_length + 1 for _, a, b in requests))
        groups, size = sorted(choices.items()), _CONTEXTS * self.llm.sequences
        answers = [(0.0, True)] * len(requests)
        with tqdm(total=len(requests), desc="Scoring", disable=disable_tqdm) as bar:
            for start in range(0, len(groups), size):
                chunk = groups[start : start + size]
                scored = self.llm.score_many(
                    (context, [requests[index][2] for index in indexes])
                    for context, indexes in chunk
                )
                for (_, indexes), scores in zip(chunk, scored, strict=True):
                    for index, score in zip(indexes, scores, strict=True):
                        answers[index] = (score.total, score.greedy)
                        if key := requests[index][0]:
                            self.cache_hook.add_partial("loglikelihood", key, answers[index])
                    bar.update(len(indexes))
        return answers

    def _fitted(self, context: list[int], continuation: list[int]) -> tuple[int, ...]:
        # The last token is only looked up, so it takes no room.
        room = self.max_length + 1 - len(continuation)
        if room < 1:
            raise ContextOverflowError(
                f"An answer to score has {len(continuation):,} tokens but the context holds "
                f"{self.max_length:,}. Raise context_size."
            )
        return tuple(context[-room:])

    def _warn_of_cuts(self, count: int) -> None:
        if count:
            _log.warning(
                f"{count:,} of the prompts lost their start to fit a context of "
                f"{self.max_length:,} tokens. Raise context_size to keep them whole."
            )
