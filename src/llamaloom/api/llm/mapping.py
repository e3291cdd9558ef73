"""`LLM.map`: many prompts, batched, with each failure kept to its own row."""

from __future__ import annotations

import itertools
from collections.abc import AsyncIterable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from typing_extensions import Unpack

from llamaloom.api.drivers.flow import STARTED, Await, Blocking, Flow, StreamFlow
from llamaloom.api.llm.pipeline import Task, in_order
from llamaloom.api.options import ChatOptions, CompleteOptions, MapOptions, check_keywords
from llamaloom.api.parsing import GRAMMAR_KEYWORDS, RequestConfig
from llamaloom.api.requests import PreparedRequest, Requests
from llamaloom.api.results import Result
from llamaloom.engine.jobs.completion import Completion
from llamaloom.errors import ClosedError, InputError
from llamaloom.grammar.builds import prepare_here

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
    requests: Requests, prompts: Any, template: bool, options: dict[str, Any]
) -> StreamFlow[Result, None]:
    """Emit a result for each prompt, in order."""
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(
        prompts, Iterable | AsyncIterable
    ):
        raise InputError(f"map takes an iterable of prompts, not one {type(prompts).__name__}.")
    shared: RequestConfig = yield Blocking(lambda: _shared(requests, options))
    source = aiter(prompts) if isinstance(prompts, AsyncIterable) else iter(prompts)
    indexes = itertools.count()

    def config_for(row: Request) -> RequestConfig:
        own = check_keywords(row.options, ChatOptions if template else CompleteOptions)
        kept = {name: value for name, value in options.items() if name not in GRAMMAR_KEYWORDS}
        grammar = {"grammar": shared.grammar} if own.keys().isdisjoint(GRAMMAR_KEYWORDS) else {}
        return requests.read({**kept, "lora": shared.job.key.adapters, **grammar, **own})

    def prepare(prompt: Any, config: RequestConfig) -> PreparedRequest:
        if template:
            return prepare_here(requests.prepare_chat(prompt, config))
        return requests.prepare_completion(prompt, config)

    def task_for(item: Any) -> Task[Result] | None:
        if item is _END:
            return None
        index = next(indexes)
        try:
            own = isinstance(item, Request)
            prepared = prepare(item.prompt, config_for(item)) if own else prepare(item, shared)
        except Exception as error:
            return Task(partial(_failure, index, error))
        job = requests.job(prepared)
        return Task(lambda: _row(requests, prepared, job, index), job)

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


def _shared(requests: Requests, options: dict[str, Any]) -> RequestConfig:
    """Check once, and load once, what would otherwise fail or be done for every row."""
    for name in ("tools", "penalty_tokens"):
        if isinstance(options.get(name), Iterator):
            options[name] = list(options[name])
    config = requests.read(options)
    if config.grammar:
        config.grammar.start(requests.runtime.vocabulary)
    return config


def _row(requests: Requests, prepared: PreparedRequest, job: Completion, index: int) -> Result:
    try:
        return replace(requests.result(prepared, job), index=index)
    except Exception as error:
        return _failure(index, error)


def _failure(index: int, error: Exception) -> Result:
    if isinstance(error, ClosedError):
        raise error
    so_far = getattr(error, "result", None)
    result = so_far if isinstance(so_far, Result) else Result(finish_reason="error")
    return replace(result, index=index, error=error)
