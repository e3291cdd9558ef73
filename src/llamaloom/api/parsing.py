"""Reads a call's keywords, once, into the frozen records that the layers below take.

`options` have been through `check_keywords`. A reader may load an adapter or compile a grammar.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from llamaloom.chat.format import ChatConfig
from llamaloom.engine.jobs.generation import GenerationConfig
from llamaloom.engine.jobs.job import JobConfig
from llamaloom.engine.kv.tape import CacheKey
from llamaloom.engine.sampling.sampler import Sampling
from llamaloom.engine.speculation.predictor import Speculate, checked_speculate
from llamaloom.errors import InputError
from llamaloom.grammar import Grammar
from llamaloom.grammar.request import from_keywords
from llamaloom.host import checks
from llamaloom.host.checks import option, parse
from llamaloom.models.recommendations import recommended_sampling
from llamaloom.native.vocabulary import NativeVocabulary
from llamaloom.runtime.runtime import Runtime

_T = TypeVar("_T")

GRAMMAR_KEYWORDS = ("schema", "regex", "grammar", "choices")
MAX_STOPS = 1024


@dataclass(frozen=True, kw_only=True)
class RequestConfig:
    """All that a call asks for. An `LLM` and a sequence each keep one as their defaults."""

    job: JobConfig
    generation: GenerationConfig = field(default_factory=GenerationConfig)
    chat: ChatConfig = field(default_factory=ChatConfig)
    grammar: Grammar | None = None
    speculate: Speculate = option(False, checked_speculate)
    parse_special: bool = option(False, checks.flag)


def read_request(
    options: Mapping[str, Any], base: RequestConfig, runtime: Runtime
) -> RequestConfig:
    """The keywords of a generation, over the defaults in `base`."""
    vocabulary = runtime.vocabulary
    if checks.flag("recommended_sampling", options.get("recommended_sampling", False)):
        options = {**recommended_sampling(runtime.weights.gguf.metadata), **options}
    generation = parse(
        base.generation,
        options,
        sampling=read_sampling(options, vocabulary),
        stops=read_stops(options.get("stop", ())),
        logprobs=read_logprobs(options.get("logprobs"), vocabulary.size),
    )
    return parse(
        base,
        options,
        job=read_job(options, base.job, runtime),
        generation=generation,
        chat=parse(base.chat, options),
        grammar=from_keywords(**{name: options.get(name) for name in GRAMMAR_KEYWORDS}),
    )


def read_job(options: Mapping[str, Any], base: JobConfig, runtime: Runtime) -> JobConfig:
    """The keywords that every job has, over the defaults in `base`."""
    salt = checks.text("cache_salt", options.get("cache_salt", ""))
    lora = (
        runtime.weights.adapters.resolve(options["lora"])
        if "lora" in options
        else base.key.adapters
    )
    return parse(base, options, key=CacheKey(lora, salt))


def read_sampling(options: Mapping[str, Any], vocabulary: NativeVocabulary) -> Sampling:
    """The keywords that say how a token is picked."""
    bans_end = checks.flag("ignore_eos", options.get("ignore_eos", False))
    return parse(
        Sampling(),
        options,
        penalty_tokens=_each_token(options.get("penalty_tokens"), vocabulary.checked),
        bias=_each_token(options.get("logit_bias"), lambda bias: _bias(bias, vocabulary)),
        banned=(*vocabulary.suppressed, *(vocabulary.end_tokens if bans_end else ())),
        processor=checks.function("logits_processor", options.get("logits_processor")),
    )


def read_logprobs(value: object, size: int) -> int | None:
    """How many of the likeliest tokens to list; None for no log-probabilities at all."""
    if value is None or isinstance(value, bool):
        return 0 if value else None
    return checks.integer("logprobs", value, 0, size)


def _each_token(value: Any, check: Callable[[Any], _T]) -> Callable[[], _T] | None:
    if value is None:
        return None
    if callable(value):
        return lambda: check(value())
    fixed = check(value)
    return (lambda: fixed) if fixed or isinstance(fixed, list) else None


def _bias(given: Any, vocabulary: NativeVocabulary) -> dict[int, float]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise InputError(f"logit_bias must map tokens or texts to numbers, not {given!r:.80}.")
    bias = {}
    for key, value in given.items():
        banned = isinstance(value, float) and value == -math.inf
        amount = value if banned else checks.number(f"The logit_bias of {key!r:.40}", value)
        tokens = vocabulary.tokenize(key, parse_special=True) if isinstance(key, str) else [key]
        bias.update(dict.fromkeys(vocabulary.checked(tokens), amount))
    return bias


def read_stops(given: Any) -> tuple[str, ...]:
    """One stop string or several."""
    stops = tuple(given) if isinstance(given, list | tuple | set | frozenset) else (given,)
    if not all(isinstance(stop, str) and stop for stop in stops):
        raise InputError(f"stop must be one or more non-empty strings, not {given!r:.80}.")
    if len(stops) > MAX_STOPS:
        raise InputError(f"stop has {len(stops):,} strings; the limit is {MAX_STOPS:,}.")
    return stops
