"""Choose GPU layers and a context size that fit a given amount of memory."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable

from llamaloom.models.inspection import GGUFInfo
from llamaloom.models.layers import MAX_LAYERS, setting
from llamaloom.models.memory import MemoryEstimate

_STEP = 256


def fit_gpu_layers(info: GGUFInfo, need: Callable[[int], MemoryEstimate], *, vram: int) -> int:
    """The most layers for which `need(layers)` fits `vram`. The output counts as a layer."""
    choices = range(1, min(setting(info, "block_count"), MAX_LAYERS) + 2)
    return bisect_left(choices, True, key=lambda layers: need(layers).vram > vram)


def fit_context_size(
    need: Callable[[int], MemoryEstimate], smallest: int, largest: int, *, ram: int, vram: int = 0
) -> int | None:
    """The largest size in the closed range for which the context of `need(size)` fits, if any.

    `ram` and `vram` are what the model has left over. Between the range's ends, only multiples of
    256 are tried, since llama.cpp rounds up to them.
    """

    def too_large(size: int) -> bool:
        needed = need(size)
        return needed.context_ram > ram or needed.context_vram > vram

    if smallest > largest or too_large(smallest):
        return None
    if not too_large(largest):
        return largest
    steps = range((smallest // _STEP + 1) * _STEP, largest, _STEP)
    fitting = bisect_left(steps, True, key=too_large)
    return steps[fitting - 1] if fitting else smallest
