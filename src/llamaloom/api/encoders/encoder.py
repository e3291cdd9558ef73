"""What an embedder and a reranker have in common: a model, an engine and a limit."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence, Set
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Literal, TypeVar

from llamaloom import checks
from llamaloom.api.drivers.flow import Flow
from llamaloom.api.drivers.resource import AsyncResource, OnClose, Resource
from llamaloom.api.model import AsyncModel, LoadOptions, Model, Source, model_for
from llamaloom.encoder.engine import EncoderEngine, EncoderStats
from llamaloom.encoder.framing import Framer
from llamaloom.encoder.packer import Call
from llamaloom.engine.cpu.threads import Claim
from llamaloom.errors import InputError, ModelError
from llamaloom.host.reservations import reserve
from llamaloom.models.inspection import GGUFInfo
from llamaloom.models.memory import estimate
from llamaloom.native.base_context import Floats
from llamaloom.native.devices import uses_vulkan
from llamaloom.native.encoder import FIRST_CAPACITY, EncoderParams, Piece, Segments

# Attention spans the whole batch, so on a CPU a larger one costs more than its matrices save.
_CPU_BATCH, _GPU_BATCH = 256, 2048
_MOST_LANES = 8
# A larger model's batch would keep one core, and every other caller, for many seconds.
_LARGEST_FOR_LANES = 150_000_000


class EncoderOptions(LoadOptions, total=False):
    """What an embedder and a reranker take. docs/embeddings.md describes each option."""

    max_length: int | Literal["tuned"] | None
    batch_size: int | None
    threads: int | tuple[int, int] | None
    check_memory: bool
    on_close: OnClose | None


class Encoder(Resource):
    """Opens the model, unless it is given one, and runs its inputs in shared batches."""

    _ranks = False

    def __init__(self, source: Source | Model | AsyncModel, options: Mapping[str, Any]) -> None:
        claim = Claim(options.get("threads"))
        checks.integer("batch_size", options.get("batch_size", 1), 1, 8192)
        on_close = checks.function("on_close", options.get("on_close"))
        self._model, self._owns_model = model_for(source, options)
        try:
            self._model._check_open()
            self._engine = self._start(claim, options)
        except BaseException:
            if self._owns_model:
                self._model.close()
            raise
        what = "reranker" if self._ranks else "embedder"
        super().__init__(what, self._engine.close, parent=self._model, on_close=on_close)

    @property
    def model(self) -> Model:
        """The model that it runs."""
        return self._model

    @property
    def max_length(self) -> int:
        """The most tokens in one input, with those that the model adds."""
        return self._max_length

    def stats(self) -> EncoderStats:
        """The work done so far."""
        return self._engine.stats

    def _settle(self) -> None:
        self._engine.join()
        if self._owns_model and not self._model.closed:
            self._model.close()

    def _prepare(self, info: GGUFInfo) -> None:
        """Refuse a model of the wrong kind, and read what this kind needs from it."""

    def _segments(self, info: GGUFInfo) -> Segments | None:
        return None

    def _start(self, claim: Claim, options: Mapping[str, Any]) -> EncoderEngine:
        native, info = self._model._native, self._model._gguf
        if native.vocab_only:
            raise ModelError("The model was opened with vocab_only=True, so it has no weights.")
        self._prepare(info)
        self._max_length = _limit(options.get("max_length"), native.trained_context_size, info)
        template = info.metadata.get("tokenizer.chat_template.rerank") if self._ranks else None
        self._framer = Framer(native.vocabulary, self._max_length, template and str(template))
        on_gpu = self._model.info.gpu_layers != 0
        checked = options.get("check_memory", True) and not on_gpu
        params = EncoderParams(
            rank=self._ranks,
            max_length=self._max_length,
            batch_size=int(options.get("batch_size", _GPU_BATCH if on_gpu else _CPU_BATCH)),
            segments=self._segments(info),
            vulkan=uses_vulkan(),
            admit=partial(_admit, info if checked else None),
        )
        side_by_side = not on_gpu and native.parameters <= _LARGEST_FOR_LANES
        return EncoderEngine(native, params, claim, lanes=_MOST_LANES if side_by_side else 1)

    def _compute(self, inputs: Sequence[Piece], pooling: str | None) -> Flow[list[Floats]]:
        self._check_open()
        call = Call(inputs, pooling)
        try:
            self._engine.submit(call)
            outputs: list[Floats] = yield call.outcome
        finally:
            call.outcome.settle([])
        return outputs


def listed(name: str, items: Any) -> list[Any]:
    """The items of a list, an array or an iterator."""
    if not isinstance(items, Iterable) or isinstance(items, str | bytes | Mapping | Set):
        raise InputError(f"{name} must be a list, not {type(items).__name__}.")
    return list(items)


def _limit(asked: object, trained: int, info: GGUFInfo) -> int:
    if asked is None or asked == "tuned":
        tuned = info.metadata.get("llamaloom.max_length") if asked else None
        return min(tuned, trained) if isinstance(tuned, int) and tuned >= 4 else trained
    return checks.integer("max_length", asked, 4, trained)


def _admit(info: GGUFInfo | None, capacity: int, rows: int) -> AbstractContextManager[Any]:
    """A GPU refuses what it cannot hold, but too much RAM gets the process killed."""
    if info is None or capacity <= FIRST_CAPACITY:
        return nullcontext()
    need = estimate(info, context_size=capacity, batch_size=rows, outputs=1).context_ram
    remedy = "Split the text, or lower max_length and pass truncate=True."
    return reserve(f"An input of up to {capacity:,} tokens", ram=need, remedy=remedy)


_E = TypeVar("_E", bound=Encoder)


class AsyncEncoder(AsyncResource[_E]):
    """What the async views of an embedder and a reranker have in common."""

    @property
    def max_length(self) -> int:
        """The most tokens in one input or pair, with those that the model adds."""
        return self._inner.max_length

    @property
    def model(self) -> Model:
        """The model that it runs."""
        return self._inner.model

    def stats(self) -> EncoderStats:
        """The work done so far."""
        return self._inner.stats()
