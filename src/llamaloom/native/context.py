"""A native context with one unified pool. Implements `engine.backend.Backend`."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np

from llamaloom.errors import InputError, InsufficientMemoryError, ModelError
from llamaloom.host.buffers import Buffer, uninitialized
from llamaloom.host.sizes import format_bytes
from llamaloom.models.tensor_types import BY_NAME
from llamaloom.native.base_context import NO_POOLING, BaseContext, Floats, float_rows
from llamaloom.native.batch import Batch, Span
from llamaloom.native.library import quick
from llamaloom.native.model import NativeModel
from llamaloom.native.positions import Positions
from llamaloom.native.shortlists import LENGTH, Shortlists

MAX_SLOTS = 256
_FLOAT = 4
_NO_ROOM = 1
_LEAST_GROWTH = 256
_NO_LOGITS = "The model gives no logits, so it cannot generate or score text."


@dataclass(frozen=True)
class ContextParams:
    """What a native context is created with. Its pool starts at `cells`, if that is smaller.

    `admit(cells, larger, state_bytes)` is held while the pool grows, and raises if it may not.
    """

    pool_size: int
    cells: int
    slots: int
    batch_size: int
    outputs: int
    flash_attention: bool | None = None
    key_type: str = "f16"
    value_type: str = "f16"
    full_window: bool = False
    # The tokens that a recurrent state can take back. Each costs a copy of every slot's state.
    rollback: int = 0
    track_performance: bool = False
    vulkan: bool = False
    # Whether a GPU computes large batches for layers that lie in RAM.
    lends: bool = False
    # What a GPU's compute buffer may grow by: for each cell to shift, and each row under LoRA.
    shift_bytes: int = 0
    lora_bytes: int = 0
    overlaps: bool = False
    shortlists: bool = False
    # For architectures that compute only one sequence at a time, or cannot share their state.
    lone_sequences: bool = False
    own_caches: bool = False
    admit: Callable[[int, int, int], AbstractContextManager[Any]] = lambda *_: nullcontext()


class NativeContext(BaseContext):
    """A context that gives logits, and whose slots keep their state between batches."""

    def __init__(self, model: NativeModel, params: ContextParams) -> None:
        if not 1 <= params.slots <= min(MAX_SLOTS, params.outputs):
            raise InputError(f"{params.outputs} outputs cannot serve {params.slots} slots.")
        self._adapters: Sequence[tuple[Any, float]] = ()
        self._held_adapters = ExitStack()
        self._shifted_slot: int | None = None
        self._positions = Positions()
        # The slots that can roll back into the last batch, and those that have rolled back since
        # their own last batch.
        self._undoable: set[int] = set()
        self._undone: set[int] = set()
        self._causal = True
        self._past_timings = (0, 0.0, 0, 0.0)
        self._taps: Sequence[int | None] = ()
        self._taps_outputs = False
        self.cells = self.tapped_width = 0
        # Called when the pool has been made anew, before its state is put back.
        self.on_remade: Callable[[], None] | None = None
        self.overlaps = params.overlaps
        self.shortlisted: list[list[int]] | None = None
        worthwhile = (
            params.shortlists and not params.lone_sequences and model.vocabulary.size > LENGTH
        )
        # Their samplers work on a copy of the logits, and llama.cpp aborts if it has no room.
        has_room = functools.partial(
            model.has_room, 2 * params.outputs * model.vocabulary.size * _FLOAT
        )
        self._shortlists = Shortlists(params.slots, has_room) if worthwhile else None
        self._launched: Sequence[Span] = ()
        self._joined: Floats | None = None
        self.slots = params.slots
        self.window = model.window
        self.recurrent = model.recurrent or model.hybrid
        self.has_cells = not model.recurrent
        super().__init__(model, vulkan=params.vulkan, lends=params.lends)
        try:
            self._create(params)
        except BaseException:
            self.close()
            raise
        self.version: str = self._api.llama_version().decode()
        self.pool_size = max(self.cells, params.pool_size)
        self.batch_size: int = min(params.batch_size, self._api.llama_n_ubatch(self._pointer))
        self.outputs = min(params.outputs, self.batch_size)
        self.rollback: int = self._api.llama_n_rs_seq(self._pointer)
        self._batch = Batch(self.batch_size)

    def close(self) -> None:
        super().close()
        self._adapters = ()
        self._held_adapters.close()

    def decode(self, spans: Sequence[Span]) -> Floats | None:
        """`launch` and `collect`."""
        return self.collect() if self.launch(spans) else None

    def launch(self, spans: Sequence[Span]) -> bool:
        outputs = sum(len(span.outputs) for span in spans)
        if outputs > self.outputs:
            raise InputError(f"The batch has {outputs} outputs; the limit is {self.outputs}.")
        if not self._pointer:
            return False
        if self._params.lone_sequences and len(spans) > 1:
            self._joined = np.concatenate([self._alone(span) for span in spans])
            return True
        batch = self._filled([self._positions.placed(span) for span in spans])
        self._launched, self._joined = spans, None
        self._shifted_slot, self._undoable = None, set()
        if self._shortlists:
            self._shortlists.prepare(self._pointer, spans)
        if (causal := all(span.causal for span in spans)) != self._causal:
            quick("llama_set_causal_attn")(self._pointer, causal)
            self._causal = causal
        decode = self._api.llama_decode
        if not self._process(decode, batch, tolerated=_NO_ROOM, wait=not self.overlaps):
            return False
        for span in spans:
            self._positions.add(span)
            self._undone.discard(span.slot)
        if self.can_undo([len(span.tokens) for span in spans]):
            self._undoable = {span.slot for span in spans if span.embeddings is None}
        return True

    def collect(self) -> Floats:
        spans, self.shortlisted = self._launched, None
        if self._joined is not None:
            return self._joined
        if self.overlaps:
            self._synchronize(self._pointer)
        if self._shortlists and self._shortlists.attached and self._pointer:
            self.shortlisted, logits = self._shortlists.read(self._pointer, spans)
            return logits
        size, outputs = self._model.vocabulary.size, sum(len(span.outputs) for span in spans)
        if not outputs:
            return np.empty((0, size), np.float32)
        return float_rows(quick("llama_get_logits")(self._pointer), outputs, size, _NO_LOGITS)

    def tap(self, layers: Sequence[int | None], *, outputs_only: bool = False) -> None:
        """Keep the inputs of these layers for `states`. None stands for the last hidden state."""
        self._taps, self._taps_outputs = layers, outputs_only
        self.tapped_width = sum(map(self._width_of, layers))
        for layer in layers:
            if layer is None:
                self._api.llama_set_embeddings_nextn(self._pointer, True, outputs_only)
            else:
                self._api.llama_set_embeddings_layer_inp(self._pointer, layer, True)

    def states(self) -> list[Floats]:
        if not self._taps:
            return []
        counts = [len(s.outputs if self._taps_outputs else s.tokens) for s in self._launched]
        rows = np.hstack([self._tapped(layer, sum(counts)) for layer in self._taps])
        return [rows[end - n : end] for end, n in zip(accumulate(counts), counts, strict=True)]

    def can_truncate(self, slot: int, length: int) -> bool:
        if self.recurrent:
            return False
        # With a window, the removal succeeds even when the cells needed to go on are gone.
        end = self._positions.end(slot, length)
        return not self.window or self._first_position(slot) <= max(0, end - self.window + 1)

    def can_undo(self, lengths: Sequence[int]) -> bool:
        # llama.cpp computes spans of unequal length in several passes. A later pass may move a
        # state and leave its snapshots behind, and a rollback would then read another's.
        return 1 < max(lengths) <= self.rollback + 1 and min(lengths) == max(lengths)

    def truncate(self, slot: int, length: int) -> bool:
        if slot in self._undoable and self._keep(slot, length):
            self._undoable.remove(slot)
            self._undone.add(slot)
            return True
        return self.can_truncate(slot, length) and self._keep(slot, length)

    def clear(self, slot: int) -> None:
        self._forget_rollback(slot)
        self._remove(slot, -1, -1)
        self._positions.truncate(slot, 0)

    def copy(self, source: int, target: int) -> None:
        if self._params.own_caches:
            # llama.cpp would copy only in the next batch, from what the source holds by then.
            length = self._length(source)
            copied = not length or self.load(target, self.save(source), length)
        else:
            # A rollback only notes which snapshot the slot's next batch reads. A copy would not
            # get that note, so it gets the state itself.
            state = self.save(source, partial=True) if source in self._undone else None
            quick("llama_memory_seq_cp")(self._memory, source, target, -1, -1)
            self._positions.copy(source, target)
            copied = state is None or self._read(target, state, len(state), partial=True)
        if not copied:
            raise ModelError("The engine could not copy the sequence's state.")

    def can_shift(self, slot: int) -> bool:
        # Recurrent memory claims that it can, and learned positions are baked into the cells.
        if self.recurrent or not self._model.rotary or self._first_position(slot) != 0:
            return False
        # With no room to rotate the keys, llama.cpp would go on with them as they were.
        if (size := self._params.shift_bytes * self.cells) and not self._model.has_room(size):
            return False
        return bool(quick("llama_memory_can_shift")(self._memory))

    def shift(self, slot: int, start: int, end: int) -> None:
        self._remove(slot, start, end)
        quick("llama_memory_seq_add")(self._memory, slot, end, -1, start - end)
        self._shifted_slot = slot

    def save(self, slot: int, *, partial: bool = False) -> Buffer:
        self._apply_shifts()
        size = self._api.llama_state_seq_get_size_ext(self._pointer, slot, partial)
        trailer = b"" if partial else self._positions.trailer(slot)
        state = uninitialized(size + len(trailer))
        state[size:] = trailer
        written = self._api.llama_state_seq_get_data_ext(
            self._pointer, _view(state), size, slot, partial
        )
        if not size or written != size:
            raise ModelError("The engine could not copy the sequence's state.")
        return state

    def saved_size(self, slot: int) -> int:
        return int(self._api.llama_state_seq_get_size_ext(self._pointer, slot, False))

    def load(self, slot: int, state: Buffer, length: int, *, partial: bool = False) -> bool:
        size = len(state) if partial else self._positions.restore(slot, state)
        read = self._read(slot, state, size, partial=partial)
        end = self._positions.end(slot, length)
        if read and self._keep(slot, length) and self._length(slot) == end:
            return True
        self.clear(slot)
        return False

    def state_size(self) -> int:
        return int(self._api.llama_state_get_size(self._pointer)) if self._pointer else 0

    def timings(self) -> tuple[int, float, int, float]:
        if not self._pointer:
            return self._past_timings
        now, past = self._api.llama_perf_context(self._pointer), self._past_timings
        # llama.cpp reports at least one token of each kind, even where there was none.
        return (
            past[0] + (now.n_p_eval if now.t_p_eval_ms else 0),
            past[1] + now.t_p_eval_ms / 1000,
            past[2] + (now.n_eval if now.t_eval_ms else 0),
            past[3] + now.t_eval_ms / 1000,
        )

    def grow(self, cells: int) -> bool:
        more, size = min(cells, self.pool_size) - self.cells, self.state_size()
        while True:
            try:
                with self._params.admit(self.cells, self.cells + more, size):
                    return self._move_to(self.cells + more, uninitialized(size))
            except (InsufficientMemoryError, MemoryError):
                if (more := more // 2) < _LEAST_GROWTH or not self._pointer:
                    return bool(self._pointer)

    def set_adapters(self, adapters: Sequence[tuple[Any, float]]) -> None:
        if adapters == self._adapters or not self._pointer:
            return
        with ExitStack() as held:
            for adapter, _ in adapters:
                held.enter_context(adapter._handle)
            self._apply_adapters(adapters)
            self._held_adapters.close()
            self._adapters, self._held_adapters = adapters, held.pop_all()

    def _free(self) -> None:
        super()._free()
        self._undoable, self._undone = set(), set()
        if self._shortlists:
            self._shortlists.free()

    def _width_of(self, layer: int | None) -> int:
        return self._model.state_width if layer is None else self._model.width

    def _tapped(self, layer: int | None, rows: int) -> Floats:
        if not rows:
            return np.empty((0, self._width_of(layer)), np.float32)
        if layer is None:
            found = quick("llama_get_embeddings_nextn")(self._pointer)
        else:
            found = quick("llama_get_embeddings_layer_inp")(self._pointer, layer)
        return float_rows(found, rows, self._width_of(layer), "The model gives no hidden states.")

    def _alone(self, span: Span) -> Floats:
        if (rows := self.decode([span])) is None:
            raise InsufficientMemoryError("The pool ran out of cells in the middle of a batch.")
        return rows.copy()

    def _move_to(self, cells: int, state: Buffer) -> bool:
        """Make a pool of `cells`, or else one like the last. `state` has room for what is in it."""
        self._past_timings = self.timings()
        self._apply_shifts()
        size = state and self._api.llama_state_get_data(self._pointer, _view(state), len(state))
        # The old pool goes first, so that the two are never in memory together.
        self._free()
        for params in (replace(self._params, cells=max(cells, self._params.cells)), self._params):
            try:
                self._create(params)
            except (InsufficientMemoryError, ModelError, MemoryError):
                self._free()
            else:
                if self.on_remade:
                    self.on_remade()
                restore = self._api.llama_state_set_data
                return bool(size and restore(self._pointer, _view(state), size))
        # Until a pool is made again, every job fails before it reaches a native call.
        self.cells = 0
        return False

    def _create(self, params: ContextParams) -> None:
        # llama.cpp wants a row for every slot, and cuts a batch down to the pool's size.
        rows = max(params.batch_size, params.slots)
        cells = max(params.cells, min(rows, params.pool_size), params.slots)
        self._allocate(
            f"{params.cells:,} cells",
            flash_attention=params.flash_attention,
            n_ctx=cells,
            n_batch=min(rows, cells),
            n_ubatch=min(rows, cells),
            n_outputs_max=min(params.outputs, rows, cells),
            pooling_type=NO_POOLING,
            type_k=BY_NAME[params.key_type].code,
            type_v=BY_NAME[params.value_type].code,
            swa_full=params.full_window,
            n_rs_seq=params.rollback,
            no_perf=not params.track_performance,
        )
        if not self._memory or not self._api.llama_get_causal_attn(self._pointer):
            raise ModelError(
                "The model is an encoder.", remedy="Open it with Embedder or Reranker."
            )
        self._params, self._causal = params, True
        self.cells = self._api.llama_n_ctx(self._pointer)
        self.tap(self._taps, outputs_only=self._taps_outputs)
        self._apply_adapters(self._adapters)

    def _apply_adapters(self, adapters: Sequence[tuple[Any, float]]) -> None:
        count, size = len(adapters), self._params.lora_bytes * self._params.batch_size
        # The next batch would reserve a larger compute buffer, and abort if it found no room.
        if count and not self._model.has_room(size):
            raise InsufficientMemoryError(
                f"The GPU lacks the {format_bytes(size)} that a batch may need for adapters.",
                remedy="Lower batch_size, pool_size or gpu_layers.",
            )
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

    def _read(self, slot: int, state: Buffer, size: int, *, partial: bool) -> bool:
        self._forget_rollback(slot)
        read = self._api.llama_state_seq_set_data_ext
        return bool(read(self._pointer, _view(state), size, slot, partial) == size)

    def _forget_rollback(self, slot: int) -> None:
        self._undoable.discard(slot)
        self._undone.discard(slot)

    def _keep(self, slot: int, length: int) -> bool:
        if kept := self._remove(slot, self._positions.end(slot, length), -1):
            self._positions.truncate(slot, length)
        return kept

    def _remove(self, slot: int, start: int, end: int) -> bool:
        return bool(quick("llama_memory_seq_rm")(self._memory, slot, start, end))

    def _first_position(self, slot: int) -> int:
        return int(quick("llama_memory_seq_pos_min")(self._memory, slot))

    def _length(self, slot: int) -> int:
        return int(quick("llama_memory_seq_pos_max")(self._memory, slot)) + 1


def _view(state: Buffer) -> Any:
    return (ctypes.c_uint8 * len(state)).from_buffer(state)
