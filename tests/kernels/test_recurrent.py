"""The short convolution and the gated delta net, in the graphs that llama.cpp builds for them."""

import numpy as np
import pytest

from llamaloom.kernels import reference
from llamaloom.kernels.graph import Graph, read

HEADS, KEY_HEADS, SLOTS = 4, 2, 6


def gathered(graph, cache, ids, used, first):
    """The used states and a view of where they go, after the nodes that move the unused ones."""
    op, size = graph.op, cache.shape[1]
    slots, row = graph.array(cache), 4 * size
    states = op("get_rows", slots, graph.array(np.array(ids, np.int32)))
    ours = op("view_2d", states, size, used, row, 0)
    unused = (
        op("view_2d", tensor, size, len(ids) - used, row, (at + used) * row)
        for tensor, at in ((states, 0), (slots, first))
    )
    return slots, ours, op("view_2d", slots, size, used, row, first * row), op("cpy", *unused)


def convolve(device, threads, cache, tokens, weights, *, read_twice=False):
    sequences, count, channels = tokens.shape
    past = weights.shape[1] - 1
    with Graph(device, threads) as graph:
        op = graph.op
        _, states, cells, moved = gathered(graph, cache, range(sequences), sequences, 0)
        states = op("reshape_3d", states, past, channels, sequences)
        joined = op("concat", states, op("transpose", graph.array(tokens)), 0)
        strides = (4 * (past + count), 4 * (past + count) * channels)
        last = op("view_3d", joined, past, channels, sequences, *strides, 4 * count)
        results = [op("cpy", last, cells), op("ssm_conv", joined, graph.array(weights))]
        results += [op("cont", joined)] * read_twice
        _, after, out, *_ = graph.compute(moved, *results)
    return out.reshape(tokens.shape), after.reshape(cache.shape)


def convolution_inputs(sequences, count, channels, taps):
    random = np.random.default_rng(1)
    shapes = [(sequences, channels * (taps - 1)), (sequences, count, channels), (channels, taps)]
    return [random.standard_normal(shape, np.float32) for shape in shapes]


@pytest.mark.parametrize(
    ("threads", "sizes", "read_twice", "fused"),
    [
        (1, (1, 1, 16, 4), False, True),
        (2, (3, 2, 528, 4), False, True),
        (16, (2, 9, 272, 3), False, True),
        (3, (2, 5, 24, 4), False, False),
        (3, (2, 5, 32, 5), False, False),
        (3, (2, 5, 32, 4), True, False),
    ],
)
def test_a_convolution_equals_the_reference(device, threads, sizes, read_twice, fused):
    cache, tokens, weights = convolution_inputs(*sizes)
    out, after = convolve(device, threads, cache, tokens, weights, read_twice=read_twice)
    for at, state in enumerate(cache):
        expected = reference.convolution(state.reshape(len(weights), -1), tokens[at], weights)
        np.testing.assert_allclose(out[at], expected[0], atol=1e-5)
        assert np.array_equal(after[at], expected[1].ravel())
    assert (device.counts().recurrences, device.counts().stock_ops == 0) == (fused, fused)


def test_a_convolution_does_not_depend_on_how_tokens_are_cut(device):
    cache, tokens, weights = convolution_inputs(2, 9, 272, 4)
    together, last = convolve(device, 1, cache, tokens, weights)
    for part in np.split(np.arange(9), [1, 3, 4]):
        out, cache = convolve(device, 3, cache, tokens[:, part], weights)
        assert np.array_equal(out, together[:, part])
    assert np.array_equal(cache, last)


def delta_net(device, threads, cache, ids, first, inputs):
    sequences, count, _, size = inputs[0].shape
    with Graph(device, threads) as graph:
        op = graph.op
        slots, states, cells, moved = gathered(graph, cache, ids, sequences, first)
        states = op("reshape_4d", states, size, size, HEADS, sequences)
        net = op("gated_delta_net", *map(graph.array, inputs), states, 1)
        outputs = sequences * count * HEADS * size
        after = op("view_1d", net, sequences * cache.shape[1], 4 * outputs)
        out = op("cont", op("view_1d", net, outputs, 0))
        *_, found = graph.compute(moved, op("cpy", after, cells), out)
        return found.reshape(inputs[2].shape), read(slots).view(np.float32).reshape(cache.shape)


def net_inputs(sequences, count, size, gates):
    random = np.random.default_rng(2)
    query, key, value, gate, beta = (
        random.standard_normal((sequences, count, *shape), np.float32)
        for shape in [*[(KEY_HEADS, size)] * 2, (HEADS, size), (HEADS, gates), (HEADS, 1)]
    )
    key /= np.linalg.norm(key, axis=-1, keepdims=True)
    gate = -(np.abs(gate) ** 6)
    cache = random.standard_normal((SLOTS, HEADS * size * size), np.float32)
    return cache, [query, key, value, gate, np.abs(beta) / 3]


@pytest.mark.parametrize(
    ("ids", "first", "used"),
    [
        pytest.param([0], 0, 1, id="one stays"),
        pytest.param([2, 3, 4, 5], 2, 2, id="all stay"),
        pytest.param([2, 1], 1, 2, id="two swap"),
        pytest.param([1, 1, 1], 1, 3, id="forks of one that stays"),
        pytest.param([3, 2, 1, 4], 1, 2, id="an unused one makes way"),
        pytest.param([0, 0, 5], 0, 1, id="an unused one copies a used one"),
    ],
)
@pytest.mark.parametrize(
    ("threads", "count", "size", "gates"), [(1, 1, 16, 1), (3, 5, 48, 48), (16, 2, 128, 1)]
)
def test_a_delta_net_equals_the_reference_wherever_its_states_lie(
    device, ids, first, used, threads, count, size, gates
):
    cache, inputs = net_inputs(used, count, size, gates)
    out, after = delta_net(device, threads, cache, ids, first, inputs)
    expected = cache.astype(float)
    expected[first : first + len(ids)] = cache[ids]
    states = expected.reshape(SLOTS, HEADS, size, size)[first:]
    for at, head in np.ndindex(used, HEADS):
        tokens = (x[at, :, head % x.shape[2]] for x in inputs)
        outputs, states[at, head] = reference.delta_net(states[at, head], *tokens)
        np.testing.assert_allclose(out[at, :, head], outputs, atol=1e-5)
    np.testing.assert_allclose(after, expected, atol=1e-5)
    assert (device.counts().recurrences, device.counts().stock_ops) == (1, 0)


def test_a_delta_net_does_not_depend_on_how_tokens_are_cut_or_on_other_sequences(device):
    cache, inputs = net_inputs(2, 9, 48, 1)
    together, last = delta_net(device, 1, cache, [0, 1], 0, inputs)
    for part in np.split(np.arange(9), [1, 3, 4]):
        out, cache = delta_net(device, 3, cache, [1], 1, [x[1:, part] for x in inputs])
        assert np.array_equal(out, together[1:, part])
    assert np.array_equal(cache[1], last[1])


def test_a_delta_net_of_an_odd_size_is_left_to_llama_cpp(device):
    cache, inputs = net_inputs(2, 3, 12, 1)
    ours, stock = (delta_net(each, 2, cache, [1, 0], 0, inputs) for each in (device, None))
    assert all(map(np.array_equal, ours, stock))
    assert device.counts().recurrences == 0
