"""`Context`: one pool of cells and one engine, shared by its sequences."""

from __future__ import annotations

import os
from typing import Any, Generic, Literal

from typing_extensions import TypedDict, TypeVar, Unpack

from llamaloom.api.drivers.flow import Flow, run, run_async, wait_for
from llamaloom.api.drivers.resource import AsyncResource, Front, WeightsOwner
from llamaloom.api.options import check_keywords
from llamaloom.api.sequence.sequence import AsyncSequence, Sequence, SequenceOptions, SequenceParent
from llamaloom.engine.scheduling.dispatch import Dispatch
from llamaloom.engine.scheduling.policies import Policy
from llamaloom.errors import StateError
from llamaloom.host import checks
from llamaloom.runtime.adapters import Lora
from llamaloom.runtime.config import ContextConfig, OnClose
from llamaloom.runtime.runtime import Runtime
from llamaloom.stats import Stats, Timings

# `Model`, which makes contexts and so cannot be imported here.
_M = TypeVar("_M", bound=WeightsOwner, default=Any)
# Cancelled operations count until the engine has seen the cancellation.
_QUEUE = 1 << 20


class ContextOptions(TypedDict, total=False):
    """The options of a context. docs/sequences.md describes each."""

    context_size: int | tuple[int, int] | range | Literal["auto"]
    pool_size: int | Literal["auto"]
    sequences: int
    batch_size: int
    threads: int | tuple[int, int]
    flash_attention: bool | None
    key_type: str
    value_type: str
    full_window: bool
    track_performance: bool
    batching: Literal["fair", "fifo"] | Policy
    dispatch: Dispatch
    check_memory: bool
    retries: int
    shrink: float
    lora: Lora
    draft: str | os.PathLike[str] | WeightsOwner
    draft_confidence: float
    draft_context_size: int
    on_close: OnClose | None


class _Shared(Front["Context[_M]"], Generic[_M]):
    """What `Context` and `AsyncContext` have in common."""

    @property
    def model(self) -> _M:
        """The model that it runs."""
        return self._inner._model

    @property
    def context_size(self) -> int:
        """The most tokens that one sequence holds."""
        return self._inner._runtime.context_size

    @property
    def pool_size(self) -> int:
        """The most cells that all sequences hold together."""
        return self._inner._runtime.backend.pool_size

    @property
    def allocated_size(self) -> int:
        """The cells that take memory now. The pool grows to `pool_size` as it is needed."""
        return self._inner._runtime.backend.cells

    @property
    def sequences_left(self) -> int:
        """How many more sequences can be opened."""
        return len(self._inner._unopened)

    @property
    def threads(self) -> int:
        """The CPU threads in use, which is 0 while there is nothing to compute."""
        return self._inner._runtime.workspace.stats.threads

    def stats(self) -> Stats:
        """The work done so far, and the load now."""
        return self._inner._runtime.stats()

    def dispatch(self) -> None:
        """Run the work that `dispatch=` holds back, or else the next work to come."""
        self._open._runtime.engine.dispatch()

    def _timings(self) -> Flow[Timings]:
        runtime = self._open._runtime
        if not runtime.params.track_performance:
            raise StateError(
                "Timings are off.", remedy="Create the context with track_performance=True."
            )
        return Timings(*(yield runtime.engine.timings()))


class Context(_Shared[_M], SequenceParent):
    """A pool of cells whose sequences share batches, from `Model.context`. Thread-safe."""

    def __init__(self, model: _M, **options: Unpack[ContextOptions]) -> None:
        config = checks.parse(ContextConfig(), check_keywords(options, ContextOptions))
        model._check_open()
        self._model = model
        self._runtime = Runtime(model._weights, config, _QUEUE, cache_bytes=0)
        self._unopened = [None] * config.sequences
        engine = self._runtime.engine
        super().__init__("context", engine.close, config.on_close, wait=engine.join, parent=model)

    def sequence(self, **options: Unpack[SequenceOptions]) -> Sequence:
        """Open an empty sequence. Raises `OverloadedError` when none is left."""
        return Sequence(self, **options)

    def state_size(self) -> int:
        """The bytes of state that the sequences have in the pool."""
        return run(wait_for(self._open._runtime.engine.state_size()))

    def timings(self) -> Timings:
        """llama.cpp's own timings. They need `track_performance=True`."""
        return run(self._timings())


class AsyncContext(_Shared[_M], AsyncResource[Context[_M]]):
    """A `Context` for asyncio, from `AsyncModel.context`. It opens with `await` or `async with`."""

    def __init__(self, model: _M, **options: Unpack[ContextOptions]) -> None:
        given = check_keywords(options, ContextOptions)
        super().__init__(lambda on_progress: Context(model._inner, **given), {})

    def sequence(self, **options: Unpack[SequenceOptions]) -> AsyncSequence:
        """Open an empty sequence. Raises `OverloadedError` when none is left.

        For `lora`, pass what `await model.adapter(path)` gives, so that nothing loads on the loop.
        """
        return AsyncSequence(self._inner.sequence(**options))

    async def state_size(self) -> int:
        """The bytes of state that the sequences have in the pool."""
        return await run_async(wait_for(self._open._runtime.engine.state_size()))

    async def timings(self) -> Timings:
        """llama.cpp's own timings. They need `track_performance=True`."""
        return await run_async(self._timings())
