"""What the kernels must compute, said plainly and in double precision."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamaloom.models.tensor_types import BY_NAME
from llamaloom.native.kernels.graph import ggml

Array = NDArray[Any]

_SCALE_STEPS = np.float32(8000)
# Where the halves that scale a block are, in bytes.
_SCALES = {"q4_k": slice(0, 4), "q5_k": slice(0, 4), "q6_k": slice(208, 210)}


def random_blocks(random: np.random.Generator, kind: str, shape: tuple[int, ...]) -> Array:
    """The bytes of finite weights of that type and shape. Every other bit is as likely 0 as 1."""
    if kind == "f16":
        return random.standard_normal(shape).astype(np.float16).view(np.uint8)
    if kind == "bf16":
        bits = random.standard_normal(shape, np.float32).view(np.uint32)
        return (bits >> 16).astype(np.uint16).view(np.uint8)
    layout = BY_NAME[kind]
    size = (*shape[:-1], shape[-1] // layout.block, layout.block_bytes)
    blocks = random.integers(0, 256, size, np.uint8)
    scales = blocks[..., _SCALES.get(kind, slice(0, 2))].view(np.float16)
    scales[...] = random.standard_normal(scales.shape) * 1e-3
    return blocks.reshape(*shape[:-1], -1)


def weights(blocks: Array, kind: str) -> Array:
    """The numbers that those bytes stand for, by llama.cpp's own scalar code."""
    layout, data = BY_NAME[kind], np.ascontiguousarray(blocks)
    values = np.empty(data.size // layout.block_bytes * layout.block, np.float32)
    name = {"f16": "fp16_to_fp32_row", "bf16": "bf16_to_fp32_row"}.get(kind)
    ggml(
        name or f"dequantize_row_{kind.replace('k', 'K')}", data.ctypes, values.ctypes, values.size
    )
    return values.reshape(*blocks.shape[:-1], -1).astype(np.float64)


def rounded(rows: Array, kind: str, *, vnni: bool) -> Array:
    """The activations as they are multiplied. loops/quantize.h gives the reasons."""
    if kind in ("f16", "bf16"):
        return rows.astype(np.float64)
    top = np.abs(rows).max(-1, keepdims=True)
    with np.errstate(all="ignore"):
        steps = rows * np.where(top > 1e-30, _SCALE_STEPS / top, np.float32(0))
    # The axes are: 32 values, 16 of them, 8 of those, 4 of those, the lane, the pair.
    values = steps.reshape(-1, 2, 2, 2, 2, 2)
    reach = np.abs(values).max((1, 2, 3, 4, 5) if vnni else (2, 3, 5), keepdims=True)
    if kind == "q8_0" and not vnni:
        pairs = np.abs(values.sum(5, keepdims=True)).max((2, 3), keepdims=True)
        total = np.abs(values)
        for axis in (2, 5, 3):
            total = total.sum(axis, keepdims=True)
        reach = np.maximum(np.maximum(reach, pairs), total * (np.float32(127) / np.float32(251)))
    scale = np.maximum(np.ceil(reach), 1)
    whole = np.rint(values * (np.float32(127) / scale)).astype(np.float64)
    result: Array = (whole * scale).reshape(rows.shape) * top / (127 * _SCALE_STEPS)
    return result


def attention(
    queries: Array,
    keys: Array,
    values: Array,
    mask: Array,
    scale: float,
    cap: float = 0.0,
    sinks: Array | None = None,
) -> Array:
    """[row, head, size] from queries of that form, [cell, KV head, size] and [row, cell]."""
    rows, heads, _ = queries.shape
    result = np.zeros((rows, heads, values.shape[-1]))
    for row, head in np.ndindex(rows, heads):
        seen, shared = np.flatnonzero(mask[row] != -np.inf), head * keys.shape[1] // heads
        scores = keys[seen, shared].astype(np.float64) @ queries[row, head] * scale
        scores = (cap * np.tanh(scores / cap) if cap else scores) + mask[row, seen]
        sink = -np.inf if sinks is None else float(sinks[head])
        if seen.size:
            top = max(scores.max(), sink)
            shares = np.exp(scores - top)
            result[row, head] = shares @ values[seen, shared] / (shares.sum() + np.exp(sink - top))
    return result
