"""OpenVINO GenAI's continuous batching, on the GGUF that the others read."""

from __future__ import annotations

import json
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from queue import Empty, SimpleQueue
from typing import Any

from benchmarks.contestants.base import Contestant, Messages, Reply, Setup
from benchmarks.flags import OPENVINO_LOOKUP, OPENVINO_PROPERTIES

# OpenVINO sends telemetry as it is imported, unless it cannot import this package.
sys.modules["openvino_telemetry"] = None

import openvino_genai as genai  # noqa: E402

# A step holds the GIL, so callers need a pause between steps to send their requests.
_GATHER_SECONDS = 0.002


@dataclass(eq=False)
class _Request:
    messages: Messages
    config: genai.GenerationConfig
    reply: Future[Reply] = field(default_factory=Future)
    handle: Any = None
    prompt_tokens: int = 0

    @property
    def ended(self) -> bool:
        return self.handle.get_status() != genai.GenerationStatus.RUNNING


class OpenVino(Contestant):
    """A `ContinuousBatchingPipeline`, which one thread steps for all callers."""

    def __init__(self, setup: Setup) -> None:
        scheduler = genai.SchedulerConfig()
        scheduler.enable_prefix_caching = True
        properties = {"INFERENCE_NUM_THREADS": setup.threads}
        properties |= OPENVINO_PROPERTIES.get(setup.job, {})
        self._lookup = OPENVINO_LOOKUP.get(setup.job, {})
        if self._lookup:
            properties["prompt_lookup"] = True
        self._pipeline = genai.ContinuousBatchingPipeline(setup.model, scheduler, "CPU", properties)
        self._tokenizer = self._pipeline.get_tokenizer()
        self._arrivals: SimpleQueue[_Request] = SimpleQueue()
        self._running: list[_Request] = []
        self._ids = count()
        threading.Thread(target=self._serve, daemon=True).start()

    def chat(self, messages: Messages, max_tokens: int, schema: dict[str, Any] | None) -> Reply:
        config = genai.GenerationConfig(max_new_tokens=max_tokens, **self._lookup)
        if schema is None:
            # The first bans the end tokens. One can still come with a draft, and must not stop it.
            config.min_new_tokens, config.ignore_eos = max_tokens, True
        else:
            config.structured_output_config = genai.StructuredOutputConfig(
                json_schema=json.dumps(schema)
            )
        self._arrivals.put(request := _Request(messages, config))
        return request.reply.result()

    def _serve(self) -> None:
        while True:
            try:
                self._gather()
                self._pipeline.step()
                while self._arrivals.empty() and not any(one.ended for one in self._running):
                    self._pipeline.step()
                for request in [one for one in self._running if one.ended]:
                    self._answer(request)
            except Exception as error:
                while self._running:
                    self._running.pop().reply.set_exception(error)

    def _gather(self) -> None:
        with suppress(Empty):
            while True:
                self._start(self._arrivals.get(timeout=_GATHER_SECONDS if self._running else None))

    def _start(self, request: _Request) -> None:
        self._running.append(request)
        text = self._tokenizer.apply_chat_template(request.messages, add_generation_prompt=True)
        prompt = self._tokenizer.encode(text, add_special_tokens=False).input_ids
        request.prompt_tokens = prompt.size
        request.handle = self._pipeline.add_request(next(self._ids), prompt, request.config)
        # The cache is searched only when a request is added. So the first computes its prompt
        # alone, or all that come with it would compute their common prefix too.
        if len(self._running) == 1:
            while not (request.handle.can_read() or request.ended):
                self._pipeline.step()

    def _answer(self, request: _Request) -> None:
        tokens = request.handle.read_all()[0].generated_ids
        text = self._tokenizer.decode(tokens)
        self._running.remove(request)
        request.reply.set_result(Reply(text, request.prompt_tokens, None, len(tokens)))
