"""A model that requests can name: the user's own engine, or an adapter on one."""

from __future__ import annotations

import asyncio
import logging
from collections import Counter
from dataclasses import asdict
from enum import Enum
from pathlib import Path
from typing import Any, Generic, TypeAlias, TypeVar

import llamaloom as ll
from llamaloom.server.http.errors import Refusal
from llamaloom.server.http.limits import Limits
from llamaloom.server.http.queue import Queue

Engine: TypeAlias = ll.AsyncLLM | ll.AsyncEmbedder | ll.AsyncReranker
_E = TypeVar("_E", bound=Engine)

_logger = logging.getLogger("llamaloom")


class Kind(Enum):
    """What a model does. The value is what errors call it."""

    GENERATOR = "generating model"
    EMBEDDER = "embedding model"
    RERANKER = "rerank model"


ENGINES: dict[Kind, type[Engine]] = {
    Kind.GENERATOR: ll.AsyncLLM,
    Kind.EMBEDDER: ll.AsyncEmbedder,
    Kind.RERANKER: ll.AsyncReranker,
}


class Served(Generic[_E]):
    """An engine, which may not be open yet, with its name and its queue."""

    def __init__(self, kind: Kind, engine: _E | None, name: str | None, limits: Limits) -> None:
        self.kind = kind
        self.held = engine
        self.queue = Queue(limits.max_queue)
        # Set by a failure of the model's own, until it has been seen to compute again.
        self.suspect = False
        self._name = name

    @property
    def base(self) -> Served[Any]:
        """Whose engine it runs on."""
        return self

    @property
    def opened(self) -> _E | None:
        """The engine, if it has been opened, whatever has become of it since."""
        try:
            return self.held if self.held is not None and self.held.model else None
        except ll.StateError:
            return None

    @property
    def loaded(self) -> bool:
        """Whether it can take a request at once."""
        return self.opened is not None and not self.opened.closed

    @property
    def dead(self) -> bool:
        """Whether its engine has stopped, though the server did not close it."""
        return self.opened is not None and self.opened.closed

    @property
    def engine(self) -> _E:
        """The engine, if it can take a request."""
        if (engine := self.opened) is None:
            raise still_loading(self.kind)
        if engine.closed:
            raise ll.ClosedError
        return engine

    @property
    def path(self) -> Path | None:
        """Its GGUF, once that is known."""
        return self.opened.model.info.path if self.opened else None

    @property
    def name(self) -> str:
        """The id that clients see. By default it is the file's, so it is empty until then."""
        return self._name or (printable(self.path.stem) if self.path else "")

    @property
    def max_length(self) -> int:
        """The most tokens in one request or input."""
        engine: Engine = self.engine
        return engine.context_size if isinstance(engine, ll.AsyncLLM) else engine.max_length

    def check_ready(self) -> None:
        """Refuse a request that could neither use it nor load it."""
        self.engine  # noqa: B018

    async def complete_load(self) -> None:
        """Load what it needs besides the engine of its `base`."""

    def counts(self) -> Counter[str]:
        """The engine's stats, by their names."""
        stats = asdict(self.opened.stats()) if self.opened else {}
        stats |= {f"draft_{name}": count for name, count in stats.get("drafts", {}).items()}
        return Counter({k: v for k, v in stats.items() if isinstance(v, int | float)})

    def load_failed(self, error: Exception) -> Refusal:
        """Log why it did not load, which may name a path and so is not for clients."""
        self.suspect = True
        traced = None if isinstance(error, ll.Error) else error
        _logger.error("%s could not be loaded: %s", self.name, error, exc_info=traced)
        if isinstance(error, ll.InsufficientMemoryError):
            message = f"There is not enough memory to load {self.name}."
            return Refusal(message, "model", status=503, code="insufficient_memory")
        message = f"{self.name} could not be loaded. The server's log has the cause."
        return Refusal(message, "model", status=500, code="model_failed")


class Adapted(Served[ll.AsyncLLM]):
    """A LoRA adapter on a generator, whose weights, sequences and queue it shares."""

    def __init__(self, base: Served[ll.AsyncLLM], name: str, path: Path, limits: Limits) -> None:
        super().__init__(Kind.GENERATOR, None, name, limits)
        self.queue = base.queue
        self._base = base
        self._path = path

    @property
    def base(self) -> Served[Any]:
        return self._base

    @property
    def path(self) -> Path:
        return self._path

    @property
    def max_length(self) -> int:
        return self._base.max_length

    def check_ready(self) -> None:
        self._base.check_ready()

    async def complete_load(self) -> None:
        if not self.loaded:
            llm = self._base.engine
            try:
                adapter = await asyncio.to_thread(llm.model.adapter, self._path)
            except ll.ModelError as error:
                raise self.load_failed(error) from None
            self.held = view = _AdaptedLLM._over(llm._inner)
            view.adapter = adapter
            llm.on_close(self._forget)

    def _forget(self) -> None:
        if not self.loaded:
            self.held, self.suspect = None, False


class _AdaptedLLM(ll.AsyncLLM):
    """A view of an LLM in which every request has the adapter."""

    adapter: ll.Adapter

    def _chat(self, messages: Any, options: Any, streaming: bool) -> Any:
        return super()._chat(messages, {**options, "lora": self.adapter}, streaming)

    def _complete(self, prompt: Any, options: Any, streaming: bool) -> Any:
        return super()._complete(prompt, {**options, "lora": self.adapter}, streaming)

    def _infill(self, around: Any, options: Any, streaming: bool) -> Any:
        return super()._infill(around, {**options, "lora": self.adapter}, streaming)

    async def score_many(self, items: Any, **options: Any) -> list[list[ll.Score]]:
        return await super().score_many(items, **options, lora=self.adapter)


def still_loading(kind: Kind) -> Refusal:
    """For a request that comes before the server is ready."""
    return Refusal(f"The {kind.value} is still loading.", status=503, code="model_loading")


def printable(name: str) -> str:
    """A file's name, whose bytes may not be UTF-8."""
    return name.encode(errors="replace").decode()
