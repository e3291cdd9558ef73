"""A native context with one unified pool. Implements `engine.backend.Backend`."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamaloom.errors import InputError, InsufficientMemoryError, ModelError
from llamaloom.host.interrupts import held_interrupts
from llamaloom.models.tensor_types import BY_NAME
from llamaloom.native.batch import Batch, Span
from llamaloom.native.library import captured_errors, library, quick
from llamaloom.native.model import NativeModel, load_failure

MAX_SLOTS = 256
_NO_ROOM = 1
_NO_POOLING = 0
vulkan_lock = threading.Lock()


@dataclass(frozen=True)
class ContextParams:
    """What a native context is created with. Its pool starts at `cells`, if that is smaller."""

    pool_size: int
    cells: int
    slots: int
    batch_size: int
    outputs: int
    flash_attention: bool | None = None
    key_type: str = "f16"
    value_type: str = "f16"
    full_window: bool = False
    track_performance: bool = False
    vulkan: bool = False
    pass_cost: float | None = None


class NativeContext:
    """Not thread-safe: after creation, one thread makes every call."""

    def __init__(self, model: NativeModel, params: ContextParams) -> None:
        if not 1 <= params.slots <= min(MAX_SLOTS, params.outputs):
            raise InputError(f"{params.outputs} outputs cannot serve {params.slots} slots.")
        self._api = library()
        self._model = model
        self._params = params
        self._adapters: Sequence[tuple[Any, float]] = ()
        self._held_adapters = ExitStack()
        self._threads = 0
        self._shifted_slot: int | None = None
        self._pointer: int | None = None
        self._memory: int | None = None
        self.cells = 0
        self._serial: AbstractContextManager[Any] = vulkan_lock if params.vulkan else nullcontext()
        self._past_timings = (0, 0.0, 0, 0.0)
        self.track_performance = params.track_performance
        self.pass_cost = params.pass_cost
        self.slots = params.slots
        self.window = model.window
        self.recurrent = model.recurrent or model.hybrid
        self.has_cells = not model.recurrent
        self.version: str = self._api.llama_version().decode()
        model.handle.retain()
        try:
            with held_interrupts():
                self._create(params)
        except BaseException:
            self._free()
            model.handle.release()
            raise
        self.pool_size = max(self.cells, params.pool_size)
        self.batch_size: int = min(params.batch_size, self._api.llama_n_ubatch(self._pointer))
        self.outputs = min(params.outputs, self.batch_size)
        self._batch = Batch(self.batch_size)
        self._open = True

    def close(self) -> None:
        if self._open:
            self._open = False
            self._free()
            self._adapters = ()
            self._held_adapters.close()
            self._model.handle.release()

    def decode(self, spans: Sequence[Span]) -> NDArray[np.float32] | None:
        size = self._model.vocabulary.size
        outputs = sum(len(span.outputs) for span in spans)
        if outputs > self.outputs or not all(
            min(span.tokens) >= 0 and max(span.tokens) < size for span in spans
        ):
            raise InputError("The batch has too many outputs, or a token outside the vocabulary.")
        batch = self._batch.fill(spans)
        with self._serial, captured_errors() as errors:
            code = self._api.llama_decode(self._pointer, batch)
            self._shifted_slot = None
            if code == _NO_ROOM:
                return None
            if code != 0:
                raise load_failure(f"compute a batch (code {code})", errors)
            self._synchronize(self._pointer)
        if not outputs:
            return np.empty((0, size), np.float32)
        address = ctypes.cast(quick("llama_get_logits")(self._pointer), ctypes.c_void_p).value
        if not address:
            raise ModelError("The model gives no logits, so it cannot generate or score text.")
        values: Any = (ctypes.c_float * (outputs * size)).from_address(address)
        return np.frombuffer(values, np.float32).reshape(outputs, size)

    def can_truncate(self, slot: int, length: int) -> bool:
        if self.recurrent:
            return False
        # With a window, the removal succeeds even when the cells needed to go on are gone.
        return not self.window or self._first_position(slot) <= max(0, length - self.window + 1)

    def truncate(self, slot: int, length: int) -> bool:
        return self.can_truncate(slot, length) and self._remove(slot, length, -1)

    def clear(self, slot: int) -> None:
        self._remove(slot, -1, -1)

    def copy(self, source: int, target: int) -> None:
        quick("llama_memory_seq_cp")(self._memory, source, target, -1, -1)

    def can_shift(self, slot: int) -> bool:
        # Recurrent memory claims that it can, and learned positions are baked into the cells.
        if self.recurrent or not self._model.rotary or self._first_position(slot) != 0:
            return False
        return bool(quick("llama_memory_can_shift")(self._memory))

    def shift(self, slot: int, start: int, end: int) -> None:
        self._remove(slot, start, end)
        quick("llama_memory_seq_add")(self._memory, slot, end, -1, start - end)
        self._shifted_slot = slot

    def save(self, slot: int, *, partial: bool = False) -> bytearray:
        self._apply_shifts()
        size = self._api.llama_state_seq_get_size_ext(self._pointer, slot, partial)
        state = bytearray(size)
        written = self._api.llama_state_seq_get_data_ext(
            self._pointer, _view(state), size, slot, partial
        )
        if not size or written != size:
            raise ModelError("The engine could not copy the sequence's state.")
        return state

    def load(self, slot: int, state: bytearray, length: int, *, partial: bool = False) -> bool:
        read = self._api.llama_state_seq_set_data_ext(
            self._pointer, _view(state), len(state), slot, partial
        )
        if read == len(state) and self._remove(slot, length, -1) and self._length(slot) == length:
            return True
        self.clear(slot)
        return False

    def state_size(self) -> int:
        return int(self._api.llama_state_get_size(self._pointer)) if self._pointer else 0

    def timings(self) -> tuple[int, float, int, float]:
        """The tokens and seconds of batches with several rows, then of those with one."""
        if not self._pointer:
            return self._past_timings
        now, past = self._api.llama_perf_context(self._pointer), self._past_timings
        # The engine reports at least one token of each kind, even where there was none.
        return (
            past[0] + (now.n_p_eval if now.t_p_eval_ms else 0),
            past[1] + now.t_p_eval_ms / 1000,
            past[2] + (now.n_eval if now.t_eval_ms else 0),
            past[3] + now.t_eval_ms / 1000,
        )

    def grow(self, cells: int) -> bool:
        self._past_timings = self.timings()
        self._apply_shifts()
        state = bytearray(self.state_size())
        size = self._api.llama_state_get_data(self._pointer, _view(state), len(state))
        # The old pool goes first, so that the two are never in memory together.
        self._free()
        for params in (replace(self._params, cells=min(cells, self.pool_size)), self._params):
            try:
                self._create(params)
            except (InsufficientMemoryError, ModelError):
                self._free()
                self.pool_size = self.cells
            else:
                restore = self._api.llama_state_set_data
                return bool(size and restore(self._pointer, _view(state), size))
        # With no cells, every job fails before it reaches a native call.
        self.pool_size = self.cells = 0
        return False

    def set_adapters(self, adapters: Sequence[tuple[Any, float]]) -> None:
        if adapters == self._adapters or not self._pointer:
            return
        with ExitStack() as held:
            for adapter, _ in adapters:
                held.enter_context(adapter._handle)
            self._apply_adapters(adapters)
            self._held_adapters.close()
            self._adapters, self._held_adapters = adapters, held.pop_all()

    def set_threads(self, threads: int) -> None:
        if threads != self._threads:
            quick("llama_set_n_threads")(self._pointer, threads, threads)
            self._threads = threads

    def _create(self, params: ContextParams) -> None:
        api = self._api
        native = api.llama_context_default_params()
        # The engine wants a row for every slot, and cuts a batch down to the pool's size.
        rows = max(params.batch_size, params.slots)
        native.n_ctx = max(params.cells, min(rows, params.pool_size), params.slots)
        native.n_batch = native.n_ubatch = min(rows, native.n_ctx)
        native.n_seq_max = params.slots
        native.n_outputs_max = min(params.outputs, native.n_batch)
        native.kv_unified = True
        native.pooling_type = _NO_POOLING
        native.flash_attn_type = -1 if params.flash_attention is None else params.flash_attention
        native.type_k = BY_NAME[params.key_type].code
        native.type_v = BY_NAME[params.value_type].code
        native.swa_full = params.full_window
        native.no_perf = not params.track_performance
        with self._serial, captured_errors() as errors:
            pointer = api.llama_init_from_model(self._model.handle.pointer, native)
        if not pointer:
            raise load_failure(f"create a context of {params.cells:,} cells", errors)
        self._memory = api.llama_get_memory(pointer)
        if not self._memory or not api.llama_get_causal_attn(pointer):
            api.llama_free(pointer)
            raise ModelError("The model is an encoder. Open it with Embedder or Reranker.")
        self._pointer = pointer
        self._params = params
        self._threads = 0
        self.cells = api.llama_n_ctx(pointer)
        # A GPU is still at work when the decode call returns, and that wait must free the GIL.
        on_gpu = api.llama_supports_gpu_offload()
        self._synchronize = api.llama_synchronize if on_gpu else quick("llama_synchronize")
        self._apply_adapters(self._adapters)

    def _free(self) -> None:
        # The memory functions do nothing on a null pointer.
        pointer, self._pointer, self._memory = self._pointer, None, None
        if pointer:
            self._api.llama_free(pointer)

    def _apply_adapters(self, adapters: Sequence[tuple[Any, float]]) -> None:
        count = len(adapters)
        pointer = self._api.llama_adapter_lora_p_ctypes
        pointers = (pointer * count)(
            *(ctypes.cast(a._handle.pointer, pointer) for a, _ in adapters)
        )
        scales = (ctypes.c_float * count)(*(scale for _, scale in adapters))
        if self._api.llama_set_adapters_lora(self._pointer, pointers, count, scales) != 0:
            raise ModelError("The engine could not apply the adapters.")

    def _apply_shifts(self) -> None:
        """Moved keys are rotated only by the next decode, so a save before it would be wrong."""
        if (slot := self._shifted_slot) is not None:
            length = self._length(slot)
            self.decode([Span(slot, length, [0], ())])
            self._remove(slot, length, -1)

    def _remove(self, slot: int, start: int, end: int) -> bool:
        return bool(quick("llama_memory_seq_rm")(self._memory, slot, start, end))

    def _first_position(self, slot: int) -> int:
        return int(quick("llama_memory_seq_pos_min")(self._memory, slot))

    def _length(self, slot: int) -> int:
        return int(quick("llama_memory_seq_pos_max")(self._memory, slot)) + 1


def _view(state: bytearray) -> Any:
    return (ctypes.c_uint8 * len(state)).from_buffer(state)
