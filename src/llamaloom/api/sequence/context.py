"""`Context`: one pool of cells and one engine, shared by its sequences."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from typing_extensions import Unpack

from llamaloom import checks
from llamaloom.api.drivers.flow import Flow, awaitable, blocking
from llamaloom.api.drivers.resource import AsyncResource, Resource
from llamaloom.api.options import check_keywords
from llamaloom.api.runtime import Runtime
from llamaloom.api.sequence.sequence import AsyncSequence, Sequence
from llamaloom.api.sequence.state import SequenceOptions
from llamaloom.api.sizing import ContextOptions
from llamaloom.errors import StateError
from llamaloom.native.context import MAX_SLOTS
from llamaloom.stats import Stats, Timings

if TYPE_CHECKING:
    from llamaloom.api.model import Model

# Cancelled operations count until the engine has seen the cancellation.
_QUEUE = 1 << 20


class _Reports:
    """What `Context` and `AsyncContext` have in common."""

    @property
    def _context(self) -> Context:
        raise NotImplementedError

    @property
    def model(self) -> Model:
        """The model that it runs."""
        return self._context._runtime.model

    @property
    def context_size(self) -> int:
        """The most tokens that one sequence holds."""
        return self._context._runtime.context_size

    @property
    def pool_size(self) -> int:
        """The most cells that all sequences hold together."""
        return self._context._runtime.backend.pool_size

    @property
    def allocated_size(self) -> int:
        """The cells that take memory now. The pool grows to `pool_size` as it is needed."""
        return self._context._runtime.backend.cells

    @property
    def sequences_left(self) -> int:
        """How many more sequences can be opened."""
        return len(self._context._vacancies)

    @property
    def threads(self) -> int:
        """The CPU threads in use, which is 0 while there is nothing to compute."""
        return self._context._runtime.setting.stats.threads

    def stats(self) -> Stats:
        """The work done so far, and the load now."""
        return self._context._runtime.stats()

    def dispatch(self) -> None:
        """Run the work that `dispatch=` holds back, or else the next work to come."""
        self._context._check_open()
        self._context._runtime.engine.dispatch()

    def _state_size(self) -> Flow[int]:
        """The bytes of state that the sequences have in the pool."""
        self._context._check_open()
        runtime = self._context._runtime
        size: int = yield runtime.engine.call(runtime.backend.state_size)
        return size

    def _timings(self) -> Flow[Timings]:
        """llama.cpp's own timings. They need `track_performance=True`."""
        self._context._check_open()
        runtime = self._context._runtime
        if not runtime.backend.track_performance:
            raise StateError("Timings are off. Create the context with track_performance=True.")
        return Timings(*(yield runtime.engine.call(runtime.backend.timings)))


class Context(_Reports, Resource):
    """A pool of cells whose sequences share batches, from `Model.context`. Thread-safe."""

    def __init__(self, model: Model, **options: Unpack[ContextOptions]) -> None:
        given = check_keywords(options, ContextOptions)
        sequences = checks.integer("sequences", given.get("sequences", 4), 1, MAX_SLOTS)
        self._runtime = Runtime(
            model, given, sequences=sequences, slots=sequences, max_queue=_QUEUE
        )
        # A list, since a finalizer may append to one at any time without a lock.
        self._vacancies = [None] * sequences
        release = self._runtime.engine.close
        Resource.__init__(self, "context", release, parent=model, on_close=given.get("on_close"))

    def sequence(self, **options: Unpack[SequenceOptions]) -> Sequence:
        """Open an empty sequence. Raises `OverloadedError` when none is left."""
        return Sequence(self, **options)

    state_size = blocking(_Reports._state_size)
    timings = blocking(_Reports._timings)

    @property
    def _context(self) -> Context:
        return self

    def _settle(self) -> None:
        self._runtime.engine.join()


class AsyncContext(_Reports, AsyncResource[Context]):
    """A `Context` for asyncio, from `AsyncModel.context`. It opens with `await` or `async with`."""

    def __init__(self, model: Model, **options: Unpack[ContextOptions]) -> None:
        given: Any = check_keywords(options, ContextOptions)
        super().__init__(lambda _: Context(model._model, **given))

    def sequence(self, **options: Unpack[SequenceOptions]) -> AsyncSequence:
        """Open an empty sequence. Raises `OverloadedError` when none is left.

        For `lora`, pass what `await model.adapter(path)` gives, so that nothing loads on the loop.
        """
        return AsyncSequence(self._inner.sequence(**options))

    state_size = awaitable(_Reports._state_size)
    timings = awaitable(_Reports._timings)

    @property
    def _context(self) -> Context:
        return self._inner
