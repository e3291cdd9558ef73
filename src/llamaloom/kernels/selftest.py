"""A few milliseconds of each kernel against the reference, before any model is trusted to them."""

from __future__ import annotations

import numpy as np

from llamaloom.kernels import reference
from llamaloom.kernels.device import Device, packed_types
from llamaloom.kernels.graph import Graph
from llamaloom.kernels.reference import Array

_TOLERANCE = 1e-4


def first_failure(device: Device) -> str | None:
    """The name of a kernel that gives a wrong result, if one does."""
    random = np.random.default_rng(0)
    rows = random.standard_normal((3, 256), np.float32)
    for kind in packed_types(device.name):
        blocks = reference.random_blocks(random, kind, (40, 256))
        with Graph(device) as graph:
            product = graph.op("mul_mat", graph.weights(blocks, kind), graph.array(rows))
            (found,) = graph.compute(product)
        used = reference.rounded(rows, kind, device.name)
        # A matrix product would start the threads of numpy's BLAS.
        if _differs(found, np.einsum("rk,ck->rc", used, reference.weights(blocks, kind))):
            return f"the product of {kind} weights"

    weights = random.standard_normal((40, 256)).astype(np.float16)
    with Graph(Device(device.kernels, device.name, fixed_point=True)) as graph:
        matrix = graph.weights(weights.view(np.uint8), "f16")
        (found,) = graph.compute(graph.op("mul_mat", matrix, graph.array(rows)))
    if _differs(found, np.einsum("rk,ck->rc", rows, weights), 10 * _TOLERANCE):
        return "a product in fixed point"

    queries = random.standard_normal((8, 4, 32), np.float32)
    keys, values = random.standard_normal((2, 24, 2, 32)).astype(np.float16)
    # The rows share 16 cells, and have one each of their own.
    mask = np.where(np.hstack([np.ones((8, 16)), np.eye(8)]), 0, -np.inf).astype(np.float16)
    with Graph(device) as graph:
        (found,) = graph.compute(attend(graph, queries, keys, values, mask, 0.2))
    if _differs(found, reference.attention(queries, keys, values, mask, 0.2)):
        return "attention"

    inputs: list[Array] = [
        random.random((2, 1, size), np.float32) / 4 for size in (16, 16, 16, 1, 1)
    ]
    state = random.standard_normal((16, 16), np.float32)
    with Graph(device) as graph:
        (found,) = graph.compute(
            graph.op("gated_delta_net", *map(graph.array, [*inputs, state]), 1)
        )
    if _differs(found, np.vstack(reference.delta_net(state, *(x[:, 0] for x in inputs)))):
        return "the gated delta net"

    with Graph(device) as graph:
        normal = graph.op("rms_norm", graph.array(rows), 0.0)
        (found,) = graph.compute(graph.op("swiglu_split", normal, graph.array(rows)))
    gate = rows / np.sqrt(np.mean(rows**2, -1, keepdims=True))
    return "a gated norm" if _differs(found, gate / (1 + np.exp(-gate)) * rows) else None


def attend(
    graph: Graph,
    queries: Array,
    keys: Array,
    values: Array,
    mask: Array | None,
    scale: float,
    cap: float = 0.0,
    kinds: tuple[str | None, str | None] = (None, None),
) -> int:
    """The node that llama.cpp would build for `reference.attention`.

    With `kinds`, the keys and the values are blocks of those types.
    """
    arrays = map(graph.array, (queries, keys, values), (None, *kinds))
    inputs = (graph.op("permute", array, 0, 2, 1, 3) for array in arrays)
    seen = None if mask is None else graph.array(mask)
    return graph.op("flash_attn_ext", *inputs, seen, scale, 0.0, cap)


def _differs(found: Array, expected: Array, tolerance: float = _TOLERANCE) -> bool:
    error = np.abs(found - expected.ravel()).max()
    return not error <= tolerance * np.abs(expected).max()
