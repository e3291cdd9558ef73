"""Turns a `ContextConfig` into a native context that fits in memory."""

from __future__ import annotations

from dataclasses import dataclass, replace

from llamaloom.errors import InputError, InsufficientMemoryError, ModelError
from llamaloom.host.reservations import available_ram, available_vram, reserve
from llamaloom.models.fitting import fit_context_size
from llamaloom.models.layers import setting
from llamaloom.models.memory import MemoryEstimate, dominant_type, estimate
from llamaloom.native.context import MAX_SLOTS, ContextParams, NativeContext
from llamaloom.native.devices import free_vram, uses_vulkan
from llamaloom.runtime.config import MAX_CELLS, ContextConfig
from llamaloom.runtime.weights import HEADROOM, LEAST_OUTPUTS, Weights

_SMALLEST_AUTO = 256
_FIRST_CELLS = 1024


@dataclass(frozen=True)
class SizedContext:
    """A native context, what it was made with, and the most that one sequence holds."""

    backend: NativeContext
    params: ContextParams
    context_size: int


def create(weights: Weights, config: ContextConfig, slots: int) -> SizedContext:
    """Create the native context. Where its size may vary, a failure shrinks it and tries again."""
    _check_generates(weights)
    params = _fixed_params(weights, config, slots)
    params = replace(params, pass_cost=_pass_cost(weights, params))
    pool, retries = config.pool_size, config.retries
    smallest, largest = _size_range(weights, config)

    def need(cells: int) -> MemoryEstimate:
        return _estimate(weights, params, cells)

    # Mapped weights count as available, but packed ones have been taken already.
    spare = available_ram() - need(smallest).model_ram + weights.native.packed_bytes
    ram, vram = int(spare * HEADROOM), int(available_vram(free_vram()) * HEADROOM)
    size = largest if pool else fit_context_size(need, smallest, largest, ram=ram, vram=vram)
    size = size or smallest
    while True:
        most = min(size * config.sequences, MAX_CELLS)
        limit = pool or fit_context_size(need, size, most, ram=ram // 2, vram=vram // 2) or size
        # A pool takes its memory as soon as it exists, so it starts small where nothing was asked.
        promised = size if weights.info.gpu_layers else max(smallest, min(size, _FIRST_CELLS))
        params = replace(params, pool_size=limit, cells=pool or promised)
        try:
            backend = _allocate(weights, params, need(params.cells), config.check_memory)
            return SizedContext(backend, params, size)
        except InsufficientMemoryError:
            smaller = max(smallest, int(size * (1 - config.shrink)))
            if not retries or smaller == size or pool:
                raise
            size, retries = smaller, retries - 1


def slots_for(weights: Weights, sequences: int) -> int:
    """The native sequences behind an `LLM`. Those beyond `sequences` hold cached prefixes."""
    # On other memory, every slot has a fixed cost.
    cheap = weights.info.memory == "attention"
    return min(MAX_SLOTS, sequences + (max(16, sequences) if cheap else max(2, sequences // 4)))


def _check_generates(weights: Weights) -> None:
    native, name = weights.native, weights.info.path.name
    if native.vocab_only:
        raise ModelError(f"{name} was opened with vocab_only=True, so it can only tokenize.")
    if weights.info.memory == "none":
        raise ModelError(f"{name} is an encoder.", remedy="Open it with Embedder or Reranker.")
    if native.has_encoder or native.diffusion:
        raise ModelError(f"{name} is an encoder-decoder or diffusion model; neither is supported.")


def _fixed_params(weights: Weights, config: ContextConfig, slots: int) -> ContextParams:
    def cache_type(kind: str) -> str:
        return dominant_type(weights.gguf) if kind == "dominant" else kind

    return ContextParams(
        pool_size=0,
        cells=0,
        slots=slots,
        batch_size=config.batch_size,
        outputs=max(slots, LEAST_OUTPUTS),
        flash_attention=config.flash_attention,
        key_type=cache_type(config.key_type),
        value_type=cache_type(config.value_type),
        full_window=config.full_window,
        track_performance=config.track_performance,
        vulkan=uses_vulkan(),
    )


def _pass_cost(weights: Weights, params: ContextParams) -> float | None:
    """Reading the weights once more takes about as long as four rows do."""
    tiles = params.key_type == params.value_type in ("f16", "f32")
    on_cpu = not weights.info.gpu_layers and params.flash_attention is not False
    # A model with neither kind of position has ALiBi, which our attention leaves to llama.cpp.
    positions = weights.native.rotary or weights.gguf.tensor("position_embd.weight")
    ours = weights.native.device and positions
    if ours or not (tiles and on_cpu and weights.info.memory == "attention"):
        return None
    width = setting(weights.gguf, "block_count") * setting(weights.gguf, "embedding_length")
    return weights.info.parameters / max(1, width) / 3


def _size_range(weights: Weights, config: ContextConfig) -> tuple[int, int]:
    trained, pool = min(weights.info.trained_context_size or 4096, MAX_CELLS), config.pool_size
    auto = min(_SMALLEST_AUTO, trained, pool or trained), trained
    smallest, largest = config.context_size or auto
    if smallest > MAX_CELLS:
        raise InsufficientMemoryError(
            f"A context of {smallest:,} tokens cannot be allocated; the limit is {MAX_CELLS:,}."
        )
    if smallest > trained and weights.gguf.tensor("position_embd.weight"):
        raise InputError(
            f"context_size is {smallest:,}, but the model has learned only {trained:,} positions."
        )
    if pool and pool < smallest:
        raise InputError(f"pool_size is {pool:,}, less than one context_size of {smallest:,}.")
    return smallest, min(largest, max(smallest, trained), pool or largest)


def _estimate(weights: Weights, params: ContextParams, cells: int) -> MemoryEstimate:
    return estimate(
        weights.gguf,
        gpu_layers=weights.info.gpu_layers,
        pool_size=cells,
        sequences=params.slots,
        batch_size=params.batch_size,
        outputs=params.outputs,
        key_type=params.key_type,
        value_type=params.value_type,
        flash_attention=params.flash_attention,
        full_window=params.full_window,
        cpu_experts=weights.config.cpu_experts,
    )


def _allocate(
    weights: Weights, params: ContextParams, need: MemoryEstimate, check: bool
) -> NativeContext:
    with reserve(
        f"A context of {params.cells:,} tokens",
        ram=need.context_ram,
        vram=need.context_vram,
        free_vram=free_vram(),
        check=check,
        remedy="Lower context_size, pool_size or sequences, or pass check_memory=False.",
    ):
        return NativeContext(weights.native, params)
