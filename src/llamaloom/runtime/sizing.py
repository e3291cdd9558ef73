"""Turns a `ContextConfig` into a native context that fits in memory."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from functools import partial

from llamaloom.errors import InputError, InsufficientMemoryError, ModelError
from llamaloom.host.reservations import Reservation, available_ram, available_vram
from llamaloom.models.draft_heads import is_head
from llamaloom.models.fitting import fit_context_size
from llamaloom.models.layers import setting
from llamaloom.native.context import ContextParams, NativeContext
from llamaloom.native.devices import free_vram, reserve_memory, uses_vulkan
from llamaloom.runtime.config import MAX_CELLS, ContextConfig
from llamaloom.runtime.planning import GPU_HEADROOM, HEADROOM, USEFUL_CONTEXT, Placement
from llamaloom.runtime.weights import Weights

_SMALLEST_AUTO = 256
# llama.cpp rounds a pool up to a multiple of this.
_PADDING = 256
# More sequences than the least are the default only where each could have so many cells.
_CELLS_PER_SEQUENCE = 256

_logger = logging.getLogger("llamaloom")


@dataclass(frozen=True)
class SizedContext:
    """A native context, what it was made with, and the most that one sequence holds."""

    backend: NativeContext
    params: ContextParams
    context_size: int


def placement_for(weights: Weights, config: ContextConfig) -> Placement:
    """That of the weights, without their draft head if this context does not use it."""
    return weights.placement if config.wants_head else replace(weights.placement, head=None)


def with_defaults(weights: Weights, config: ContextConfig) -> ContextConfig:
    """`config`, with the most sequences and then the largest batch that suit the device and fit.

    Where there is a choice, they take at most half of the free memory.
    """
    placement = placement_for(weights, config)
    profile = placement.profile
    options = [
        replace(config, sequences=sequences, batch_size=batch_size)
        for sequences in ((config.sequences,) if config.sequences else profile.sequences)
        for batch_size in ((config.batch_size,) if config.batch_size else profile.batch_sizes)
    ]
    asked = config.pool_size or (config.context_size or (0,))[0]
    for option in options[:-1]:
        cells = max(asked, USEFUL_CONTEXT, option.sequences * _CELLS_PER_SEQUENCE)
        need = placement.need(placement.params(option), cells)
        ram, vram = _spare(weights, need.model_ram)
        if need.context_ram <= ram // 2 and need.context_vram <= vram // 2:
            return option
    return options[-1]


def create(weights: Weights, config: ContextConfig) -> SizedContext:
    """Create the native context. Where its size may vary, a failure shrinks it and tries again."""
    _check_generates(weights)
    placement = placement_for(weights, config)
    params = replace(placement.params(config), vulkan=uses_vulkan())
    pool, retries, need = config.pool_size, config.retries, partial(placement.need, params)
    smallest, largest = _size_range(weights, config)
    ram, vram = _spare(weights, need(smallest).model_ram)
    size = largest if pool else fit_context_size(need, smallest, largest, ram=ram, vram=vram)
    size = size or smallest
    modest = partial(fit_context_size, need, ram=ram // 2, vram=vram // 2)
    roomy = True
    while True:
        limit = pool or modest(size, min(size * config.sequences, MAX_CELLS)) or size
        # A pool takes its memory as soon as it exists, so it starts small where nothing was asked.
        first = max(smallest, min(size, placement.profile.first_cells))
        cells = pool or modest(smallest, first) or smallest
        if not pool and (original := original_length(weights)):
            short = original - original % _PADDING
            if size <= short:
                limit = min(limit, short)
            else:
                cells = max(cells, short + 1)
        params = replace(params, pool_size=limit, cells=cells)
        # Snapshots only make drafts faster, so they get what the largest pool leaves.
        rollback = placement.rollback(config, params, limit, ram=ram, vram=vram) if roomy else 0
        if rollback and not pool:
            cells = _beside_snapshots(placement, params, rollback)
        params = replace(params, cells=cells, rollback=rollback)
        admit = partial(_admit, placement, params, config.check_memory)
        params = replace(params, admit=admit)
        try:
            with admit(0, cells, 0):
                backend = NativeContext(weights.native, params)
        except InsufficientMemoryError:
            roomy = False
            if rollback:
                continue
            smaller = max(smallest, int(size * (1 - config.shrink)))
            if not retries or smaller == size or pool:
                raise
            size, retries = smaller, retries - 1
        else:
            if size < min(largest, USEFUL_CONTEXT):
                _logger.warning(
                    "Memory has room for a context of only %s tokens. For more, lower sequences "
                    "or gpu_layers, or use a smaller quantization.",
                    f"{size:,}",
                )
            return SizedContext(backend, params, size)


def _beside_snapshots(placement: Placement, params: ContextParams, rollback: int) -> int:
    """The cells to start with. They may take a quarter of what the snapshots do.

    Growing the pool makes the snapshots anew too, so it should be rare.
    """
    need, cells = partial(placement.need, params), params.cells
    plain, more = need(cells), placement.need(replace(params, rollback=rollback), cells)
    ram = plain.context_ram + (more.context_ram - plain.context_ram) // 4
    vram = plain.context_vram + (more.context_vram - plain.context_vram) // 4
    return fit_context_size(need, cells, params.pool_size, ram=ram, vram=vram) or cells


def original_length(weights: Weights) -> int:
    """Under LongRoPE, the pool's size above which llama.cpp rotates every position differently."""
    gguf = weights.gguf
    if not gguf.tensor("rope_factors_long.weight"):
        return 0
    trained = weights.info.trained_context_size
    return setting(gguf, "rope.scaling.original_context_length", default=trained)


def _spare(weights: Weights, model_ram: int) -> tuple[int, int]:
    """The RAM and VRAM to plan on. Mapped weights still count as available, and others do not."""
    mapped = weights.placement.maps(weights.config)
    ram = available_ram() - (model_ram - weights.native.packed_bytes if mapped else 0)
    vram = int(available_vram(free_vram()) * GPU_HEADROOM) - weights.placement.projector_vram
    return int(ram * HEADROOM), max(vram, 0)


def _check_generates(weights: Weights) -> None:
    native, name = weights.native, weights.info.path.name
    if native.vocab_only:
        raise ModelError(f"{name} was opened with vocab_only=True, so it can only tokenize.")
    if is_head(weights.gguf):
        raise ModelError(f"{name} is a draft head.", remedy="Pass it as `draft` with its model.")
    if weights.info.memory == "none":
        raise ModelError(f"{name} is an encoder.", remedy="Open it with Embedder or Reranker.")
    if native.has_encoder or native.diffusion:
        raise ModelError(f"{name} is an encoder-decoder or diffusion model; neither is supported.")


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


def _admit(
    placement: Placement, params: ContextParams, check: bool, cells: int, larger: int, state: int
) -> Reservation:
    """Reserve what a pool takes to grow from `cells`, with `state` bytes that it must copy."""
    new, old = placement.need(params, larger), placement.need(params, cells)
    return reserve_memory(
        f"A context of {larger:,} tokens",
        ram=new.context_ram - (old.context_ram if cells else 0) + state,
        vram=new.context_vram - (old.context_vram if cells else 0),
        check=check,
        remedy="Lower context_size, pool_size or sequences, or pass check_memory=False.",
    )
