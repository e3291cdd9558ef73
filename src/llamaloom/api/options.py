"""The keywords of a call, and their checked form."""

from __future__ import annotations

import difflib
import math
import re
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypeVar

from typing_extensions import TypedDict

from llamaloom import checks
from llamaloom.engine.jobs.generation import Plan
from llamaloom.engine.kv.shift import Shift
from llamaloom.engine.sampling.penalties import Dry
from llamaloom.engine.sampling.sampler import LogitsProcessor, Sampling, Xtc
from llamaloom.engine.speculation.drafters import Predictor
from llamaloom.errors import InputError
from llamaloom.grammar import Grammar, GrammarState
from llamaloom.native.vocabulary import NativeVocabulary
from llamaloom.runtime.adapters import Lora

_T = TypeVar("_T")
Overflow: TypeAlias = Literal["raise", "shift"] | Shift
Speculate: TypeAlias = Literal["auto"] | bool | Predictor
Bias: TypeAlias = Mapping[int, float] | Mapping[str, float] | Mapping[int | str, float]

MAX_STOPS = 1024
_NUMBERS = {
    "temperature": (0, math.inf),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repeat_penalty": (0.001, 1000),
    "presence_penalty": (-1e6, 1e6),
    "frequency_penalty": (-1e6, 1e6),
}


class SamplingOptions(TypedDict, total=False):
    """How one token is picked. docs/requests.md describes each option."""

    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    repeat_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    penalty_window: int | Literal["output"] | None
    penalty_tokens: Iterable[int] | Callable[[], Iterable[int]] | None
    dry: Dry | bool | None
    xtc: Xtc | bool | None
    logit_bias: Bias | Callable[[], Bias] | None
    logits_processor: LogitsProcessor | None


class QueueOptions(TypedDict, total=False):
    """What every call that computes takes."""

    priority: int | None
    timeout: float | None
    lora: Lora | None


class FeedOptions(QueueOptions, total=False):
    """What every call that may fill the context takes."""

    overflow: Overflow | None


class EvaluateOptions(SamplingOptions, FeedOptions, total=False):
    """The options of `Sequence.evaluate`."""


class GenerateOptions(EvaluateOptions, total=False):
    """What every generation takes."""

    max_tokens: int | None
    stop: str | Sequence[str] | None
    logprobs: int | bool | None
    ignore_eos: bool | None
    speculate: Speculate | None
    schema: Any
    regex: str | re.Pattern[str] | None
    grammar: str | Grammar | GrammarState | Callable[[], GrammarState | None] | None
    choices: Iterable[str] | None
    force_tokens: bool | None


class RequestOptions(GenerateOptions, total=False):
    """What every generation on an `LLM` takes."""

    cache_salt: str | None


class CompleteOptions(RequestOptions, total=False):
    """The options of `LLM.complete`."""

    parse_special: bool | None


class ChatOptions(RequestOptions, total=False):
    """The options of `LLM.chat`. docs/chat.md describes those for tools and reasoning."""

    system: str | None
    tools: Iterable[Any] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    reasoning_budget: int | None
    template_options: Mapping[str, Any] | None
    continue_final: bool | None


class MapOptions(ChatOptions, CompleteOptions, total=False):
    """The options of `LLM.map`: those of `chat`, or with `template=False` those of `complete`."""


class ScoreOptions(QueueOptions, total=False):
    """The options of `LLM.score`."""

    logprobs: int | None
    parse_special: bool | None
    cache_salt: str | None


def check_keywords(options: Mapping[str, Any], *tables: Any) -> dict[str, Any]:
    """Refuse a keyword that is in none of `tables`. None stands for a keyword's default."""
    for name in options:
        if not any(name in table.__optional_keys__ for table in tables):
            known = [key for table in tables for key in table.__optional_keys__]
            close = difflib.get_close_matches(name, known, 1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise TypeError(f"Got an unexpected keyword argument {name!r}.{hint}")
    return {name: value for name, value in options.items() if value is not None}


def read_sampling(options: Mapping[str, Any], vocabulary: NativeVocabulary) -> Sampling:
    """The sampling keywords among `options`. With no seed, it draws one."""
    fields: dict[str, Any] = {
        name: checks.number(name, options[name], *limits)
        for name, limits in _NUMBERS.items()
        if name in options
    }
    if "top_k" in options:
        fields["top_k"] = checks.integer("top_k", options["top_k"], 0)
    if "penalty_window" in options:
        window = options["penalty_window"]
        fields["penalty_window"] = (
            window if window == "output" else checks.integer("penalty_window", window, 0)
        )
    # 53 bits survive JSON.
    seed = options["seed"] if "seed" in options else secrets.randbits(53)
    ends = vocabulary.end_tokens if flag(options, "ignore_eos") else ()
    return Sampling(
        **fields,
        seed=checks.integer("seed", seed, -(1 << 63), (1 << 64) - 1),
        penalty_tokens=_each_token(options.get("penalty_tokens"), vocabulary.checked),
        dry=_settings("dry", options.get("dry"), Dry),
        xtc=_settings("xtc", options.get("xtc"), Xtc),
        bias=_each_token(options.get("logit_bias"), lambda bias: _bias(bias, vocabulary)),
        banned=(*vocabulary.suppressed, *ends),
        processor=checks.function("logits_processor", options.get("logits_processor")),
    )


def read_plan(options: Mapping[str, Any], vocabulary: NativeVocabulary) -> Plan:
    """The keywords that say what to generate, but for the grammar."""
    limit = options.get("max_tokens")
    return Plan(
        sampling=read_sampling(options, vocabulary),
        max_tokens=None if limit is None else checks.integer("max_tokens", limit, 0),
        stops=_stops(options.get("stop", ())),
        force_tokens=flag(options, "force_tokens", True),
        logprobs=read_logprobs(options.get("logprobs"), vocabulary.size),
    )


def read_logprobs(value: object, size: int) -> int | None:
    """How many of the likeliest tokens to list; None for no log-probabilities at all."""
    if value is None or isinstance(value, bool):
        return 0 if value else None
    return checks.integer("logprobs", value, 0, size)


def read_speculate(value: Any) -> Speculate:
    """Check a `speculate=` argument."""
    if callable(getattr(value, "predict", None)):
        predictor: Predictor = value
        return predictor
    if value is False:
        return False
    if value is True or (isinstance(value, str) and value == "auto"):
        return "auto"
    raise InputError(
        'speculate must be "auto", False or an object with predict(tokens, limit), '
        f"not {value!r:.80}."
    )


def flag(options: Mapping[str, Any], name: str, default: bool = False) -> bool:
    """A keyword that is True or False."""
    return checks.one_of(name, options.get(name, default), (True, False))


def _each_token(value: Any, check: Callable[[Any], _T]) -> Callable[[], _T] | None:
    if value is None:
        return None
    if callable(value):
        return lambda: check(value())
    fixed = check(value)
    return (lambda: fixed) if fixed or isinstance(fixed, list) else None


def _settings(name: str, value: Any, kind: type[_T]) -> _T | None:
    if value is None or isinstance(value, bool):
        return kind() if value else None
    if not isinstance(value, kind):
        raise InputError(f"{name} must be True or a {kind.__name__}(...), not {value!r:.80}.")
    return value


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


def _stops(given: Any) -> tuple[str, ...]:
    stops = tuple(given) if isinstance(given, list | tuple | set | frozenset) else (given,)
    if not all(isinstance(stop, str) and stop for stop in stops):
        raise InputError(f"stop must be one or more non-empty strings, not {given!r:.80}.")
    if len(stops) > MAX_STOPS:
        raise InputError(f"stop has {len(stops):,} strings; the limit is {MAX_STOPS:,}.")
    return stops
