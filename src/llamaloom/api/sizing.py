"""Turns a context's options into a native context that fits in memory."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

from typing_extensions import TypedDict

from llamaloom import checks
from llamaloom.api.drivers.resource import OnClose
from llamaloom.api.options import flag
from llamaloom.engine.dispatch import Dispatch
from llamaloom.engine.scheduler import Policy
from llamaloom.errors import InputError, InsufficientMemoryError, ModelError
from llamaloom.host.reservations import available_ram, available_vram, reserve
from llamaloom.models.fitting import fit_context_size, fit_gpu_layers
from llamaloom.models.inspection import GGUFInfo
from llamaloom.models.layers import setting
from llamaloom.models.memory import CACHE_TYPES, MemoryEstimate, dominant_type, estimate
from llamaloom.native.context import MAX_SLOTS, ContextParams, NativeContext
from llamaloom.native.devices import free_vram, gpus, uses_vulkan
from llamaloom.runtime.adapters import Lora

if TYPE_CHECKING:
    from llamaloom.api.model import Model

MAX_CELLS = 1 << 24
_MAX_BATCH = 1 << 16
_SMALLEST_AUTO = 256
_FIRST_CELLS = 1024
_OUTPUTS = 64
# The share of free memory that "auto" may plan on.
_HEADROOM = 0.85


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
    draft: str | os.PathLike[str] | Model
    draft_confidence: float
    draft_context_size: int
    on_close: OnClose | None


@dataclass(frozen=True)
class Sized:
    """A native context, what it was made with, and the most that one sequence holds."""

    backend: NativeContext
    params: ContextParams
    context_size: int


def gpu_layers_for(info: GGUFInfo, wanted: object, cpu_experts: bool) -> int:
    """Read a `gpu_layers=` argument. "auto" leaves room for a context of 4,096 tokens."""
    every = setting(info, "block_count") + 1
    if isinstance(wanted, str):
        checks.one_of("gpu_layers", wanted, ("auto", "all"))
        layers = every
    else:
        layers = checks.integer("gpu_layers", wanted, -1)
    if not gpus():
        return 0
    if wanted != "auto":
        return every if layers < 0 else min(layers, every)
    return fit_gpu_layers(
        info,
        lambda count: estimate(info, gpu_layers=count, outputs=_OUTPUTS, cpu_experts=cpu_experts),
        vram=int(available_vram(free_vram()) * _HEADROOM),
    )


def create(model: Model, options: Mapping[str, Any], sequences: int, slots: int) -> Sized:
    """Create the native context. Where its size may vary, a failure shrinks it and tries again."""
    _check_generates(model)
    params = _fixed_params(model, options, slots)
    params = replace(params, pass_cost=_pass_cost(model, params))
    retries = checks.integer("retries", options.get("retries", 16), 0)
    shrink = checks.number("shrink", options.get("shrink", 0.16), 0, 0.99)
    check = bool(options.get("check_memory", True))
    pool = options.get("pool_size", "auto")
    pool = None if pool == "auto" else checks.integer("pool_size", pool, 2, MAX_CELLS)
    smallest, largest = _size_range(model, options.get("context_size", "auto"), pool)

    def need(cells: int) -> MemoryEstimate:
        return _estimate(model, params, cells)

    spare = available_ram() - need(smallest).model_ram
    ram, vram = int(spare * _HEADROOM), int(available_vram(free_vram()) * _HEADROOM)
    size = largest if pool else fit_context_size(need, smallest, largest, ram=ram, vram=vram)
    size = size or smallest
    while True:
        most = min(size * sequences, MAX_CELLS)
        limit = pool or fit_context_size(need, size, most, ram=ram // 2, vram=vram // 2) or size
        # A pool takes its memory as soon as it exists, so it starts small where nothing was asked.
        promised = size if model.info.gpu_layers else max(smallest, min(size, _FIRST_CELLS))
        params = replace(params, pool_size=limit, cells=pool or promised)
        try:
            return Sized(_allocate(model, params, need(params.cells), check), params, size)
        except InsufficientMemoryError:
            smaller = max(smallest, int(size * (1 - shrink)))
            if not retries or smaller == size or pool:
                raise
            size, retries = smaller, retries - 1


def slots_for(model: Model, sequences: int) -> int:
    """The native sequences behind an `LLM`. Those beyond `sequences` hold cached prefixes."""
    # On other memory, every slot has a fixed cost.
    cheap = model.info.memory == "attention"
    return min(MAX_SLOTS, sequences + (max(16, sequences) if cheap else max(2, sequences // 4)))


def _check_generates(model: Model) -> None:
    native, name = model._native, model.info.path.name
    if native.vocab_only:
        raise ModelError(f"{name} was opened with vocab_only=True, so it can only tokenize.")
    if model.info.memory == "none":
        raise ModelError(f"{name} is an encoder. Open it with Embedder or Reranker.")
    if native.has_encoder or native.diffusion:
        raise ModelError(f"{name} is an encoder-decoder or diffusion model; neither is supported.")


def _fixed_params(model: Model, options: Mapping[str, Any], slots: int) -> ContextParams:
    def cache_type(name: str) -> str:
        given = options.get(name, "f16")
        given = given.lower() if isinstance(given, str) else given
        kind = checks.one_of(name, given, (*CACHE_TYPES, "dominant"))
        return dominant_type(model._gguf) if kind == "dominant" else kind

    return ContextParams(
        pool_size=0,
        cells=0,
        slots=slots,
        batch_size=checks.integer("batch_size", options.get("batch_size", 512), 1, _MAX_BATCH),
        outputs=max(slots, _OUTPUTS),
        flash_attention=flag(options, "flash_attention") if "flash_attention" in options else None,
        key_type=cache_type("key_type"),
        value_type=cache_type("value_type"),
        full_window=flag(options, "full_window"),
        track_performance=flag(options, "track_performance"),
        vulkan=uses_vulkan(),
    )


def _pass_cost(model: Model, params: ContextParams) -> float | None:
    """Reading the weights once more takes about as long as four rows do."""
    tiles = params.key_type == params.value_type in ("f16", "f32")
    on_cpu = not model.info.gpu_layers and params.flash_attention is not False
    if not (tiles and on_cpu and model.info.memory == "attention"):
        return None
    width = setting(model._gguf, "block_count") * setting(model._gguf, "embedding_length")
    return model.info.parameters / max(1, width) / 3


def _size_range(model: Model, wanted: Any, pool: int | None) -> tuple[int, int]:
    trained = min(model.info.trained_context_size or 4096, MAX_CELLS)
    if isinstance(wanted, str):
        checks.one_of("context_size", wanted, ("auto",))
        bounds: tuple[Any, ...] = (min(_SMALLEST_AUTO, trained, pool or trained), trained)
    elif isinstance(wanted, range):
        bounds = (wanted.start, wanted.stop - 1)
    else:
        bounds = tuple(wanted) if isinstance(wanted, tuple | list) else (wanted, wanted)
    if len(bounds) != 2:
        raise InputError(
            f'context_size must be a number, (min, max) or "auto", not {wanted!r:.80}.'
        )
    smallest = checks.integer("context_size", bounds[0], 2)
    largest = checks.integer("The largest context_size", bounds[1], smallest)
    if smallest > MAX_CELLS:
        raise InsufficientMemoryError(
            f"A context of {smallest:,} tokens cannot be allocated; the limit is {MAX_CELLS:,}."
        )
    if smallest > trained and model._gguf.tensor("position_embd.weight"):
        raise InputError(
            f"context_size is {smallest:,}, but the model has learned only {trained:,} positions."
        )
    if pool and pool < smallest:
        raise InputError(f"pool_size is {pool:,}, less than one context_size of {smallest:,}.")
    return smallest, min(largest, max(smallest, trained), pool or largest)


def _estimate(model: Model, params: ContextParams, cells: int) -> MemoryEstimate:
    return estimate(
        model._gguf,
        gpu_layers=model.info.gpu_layers,
        pool_size=cells,
        sequences=params.slots,
        batch_size=params.batch_size,
        outputs=params.outputs,
        key_type=params.key_type,
        value_type=params.value_type,
        flash_attention=params.flash_attention,
        full_window=params.full_window,
        cpu_experts=model._cpu_experts,
    )


def _allocate(
    model: Model, params: ContextParams, need: MemoryEstimate, check: bool
) -> NativeContext:
    with reserve(
        f"A context of {params.cells:,} tokens",
        ram=need.context_ram,
        vram=need.context_vram,
        free_vram=free_vram(),
        check=check,
        remedy="Lower context_size, pool_size or sequences, or pass check_memory=False.",
    ):
        return NativeContext(model._native, params)
