"""`LLM.map`: many prompts, batched, with each failure kept to its own row."""

from __future__ import annotations

import itertools
from collections.abc import AsyncIterable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from typing_extensions import Unpack

from llamaloom.api.drivers.flow import STARTED, Await, Blocking, Flow, StreamFlow
from llamaloom.api.llm.pipeline import Task, in_order
from llamaloom.api.options import (
    ChatOptions,
    CompleteOptions,
    MapOptions,
    check_keywords,
    read_plan,
    read_speculate,
)
from llamaloom.api.requests import Prepared, Requests
from llamaloom.api.results import GRAMMAR_KEYWORDS, Result, read_grammar
from llamaloom.errors import ClosedError, InputError

_END = object()


class Request:
    """One item for `map`, with keywords of its own that override those of the call."""

    def __init__(self, prompt: Any, **options: Unpack[MapOptions]) -> None:
        self.prompt = prompt
        self.options = check_keywords(options, MapOptions)

    def __repr__(self) -> str:
        keywords = "".join(f", {name}={value!r}" for name, value in self.options.items())
        return f"Request({self.prompt!r}{keywords})"


def map_prompts(
    requests: Requests, prompts: Any, template: bool, options: Mapping[str, Any]
) -> StreamFlow[Result, None]:
    """Emit a result for each prompt, in order."""
    table = ChatOptions if template else CompleteOptions
    make = requests.chat if template else requests.complete
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(
        prompts, Iterable | AsyncIterable
    ):
        raise InputError(f"map takes an iterable of prompts, not one {type(prompts).__name__}.")
    given = check_keywords(options, table)
    shared: dict[str, Any] = yield Blocking(lambda: _shared(requests, given))
    source = aiter(prompts) if isinstance(prompts, AsyncIterable) else iter(prompts)
    indexes = itertools.count()

    def task_for(item: Any) -> Task[Result] | None:
        if item is _END:
            return None
        index = next(indexes)
        try:
            own = check_keywords(item.options, table) if isinstance(item, Request) else {}
            overridden = GRAMMAR_KEYWORDS if own.keys() & GRAMMAR_KEYWORDS else ()
            kept = {name: value for name, value in shared.items() if name not in overridden}
            prepared = make(item.prompt if isinstance(item, Request) else item, {**kept, **own})
        except Exception as error:
            failed = _failure(index, error)
            return Task(lambda: failed)
        return Task(
            lambda: _row(requests, prepared, index), prepared.job, lambda: requests.submit(prepared)
        )

    def take() -> Flow[Task[Result] | None]:
        if isinstance(source, AsyncIterable):
            item = yield Await(anext(source, _END))
            step = Blocking(lambda: task_for(item))
        else:
            step = Blocking(lambda: task_for(next(source, _END)))
        task: Task[Result] | None = yield step
        return task

    yield STARTED
    yield from in_order(requests.runtime, take)


def _shared(requests: Requests, options: dict[str, Any]) -> dict[str, Any]:
    """Check once, and load once, what would otherwise fail or be done for every row."""
    runtime = requests.runtime
    for name in ("tools", "penalty_tokens"):
        if isinstance(options.get(name), Iterator):
            options[name] = list(options[name])
    read_plan(options, runtime.vocabulary)
    read_speculate(options.get("speculate", False))
    options["lora"] = runtime.terms(options).key.adapters
    if grammar := read_grammar(options):
        grammar.start(runtime.vocabulary)
        options = {k: v for k, v in options.items() if k not in GRAMMAR_KEYWORDS}
        options["grammar"] = grammar
    return options


def _row(requests: Requests, prepared: Prepared, index: int) -> Result:
    try:
        return replace(requests.result(prepared), index=index)
    except Exception as error:
        return _failure(index, error)


def _failure(index: int, error: Exception) -> Result:
    if isinstance(error, ClosedError):
        raise error
    partial = getattr(error, "result", None)
    result = partial if isinstance(partial, Result) else Result(finish_reason="error")
    return replace(result, index=index, error=error)
