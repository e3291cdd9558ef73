from ctypes import c_bool

import numpy as np
import pytest

from llamaloom.kernels import reference
from llamaloom.kernels.choice import choose
from llamaloom.kernels.device import SLOWER_TYPES, Device
from llamaloom.kernels.ggml import ggml
from llamaloom.kernels.graph import Graph, read
from llamaloom.kernels.selftest import first_failure
from llamaloom.models.tensor_types import BY_NAME, PACKED_TYPES

THREADS = (1, 2, 3, 16)
each_type = pytest.mark.parametrize("kind", PACKED_TYPES)


def depth_of(random, kind):
    return max(BY_NAME[kind].block, 32) * int(
        random.integers(1, 3 if BY_NAME[kind].block == 256 else 8)
    )


def product(device, blocks, kind, rows, threads=1):
    before = device.counts().products
    with Graph(device, threads) as graph:
        (found,) = graph.compute(
            graph.op("mul_mat", graph.weights(blocks, kind), graph.array(rows))
        )
    assert device.counts().products == before + 1
    return found.reshape(len(rows), -1)


def assert_right(found, device, blocks, kind, rows):
    weights = reference.weights(blocks, kind)
    used = reference.rounded(rows, kind, device.name)
    size = np.abs(used).sum(-1, keepdims=True) * np.abs(weights).max(-1)
    assert np.all(np.abs(found - used @ weights.T) <= 1e-6 * size)


@pytest.mark.parametrize("threads", THREADS)
@pytest.mark.parametrize("kind", ["q8_0", "f16"])
def test_a_product_can_leave_out_panels(device, kind, threads):
    random = np.random.default_rng(1)
    blocks, rows = (
        reference.random_blocks(random, kind, (300, 64)),
        random.random((3, 64), np.float32),
    )
    whole = product(device, blocks, kind, rows)
    for wanted in ([0, 1, 2, 5, 6], [0, 9]):
        panels = np.isin(range(10), wanted)
        with device.only_panels(300, panels):
            found = product(device, blocks, kind, rows, threads)
            assert np.array_equal(product(device, blocks[:99], kind, rows), whole[:, :99])
        assert np.array_equal(found, np.where(panels.repeat(32)[:300], whole, -np.inf))
    assert np.array_equal(product(device, blocks, kind, rows), whole)


def test_each_set_passes_the_self_test(device):
    assert first_failure(device) is None


@pytest.mark.parametrize("kind", [kind for kind in PACKED_TYPES if BY_NAME[kind].block > 1])
def test_weights_that_stay_plain_give_the_bits_of_packed_ones(device, kind):
    random = np.random.default_rng(11)
    for count, columns in ((1, 8), (1, 64), (1, 231), (2, 8), (5, 39), (70, 130)):
        depth = depth_of(random, kind)
        given = reference.random_blocks(random, kind, (columns, depth)), kind
        rows = random.standard_normal((count, depth), np.float32)
        # Without dot products, the rest of such a row is rounded in a finer unit.
        rows[0, 5] *= 1e5 if columns % 2 else 1
        device.packs = True
        expected, packed = product(device, *given, rows), device.counts().packed_bytes
        device.packs = False
        np.testing.assert_array_equal(product(device, *given, rows, 3), expected)
        assert device.counts().packed_bytes == packed


@pytest.mark.parametrize("packs", [True, False])
def test_a_type_that_a_set_leaves_is_not_multiplied_by_it(device, monkeypatch, packs):
    monkeypatch.setitem(SLOWER_TYPES, device.name, ("iq3_s",))
    random, device = np.random.default_rng(12), Device(device.kernels, device.name, pack=packs)
    rows = random.standard_normal((2, 256), np.float32)
    for kind, products in (("iq3_s", 0), ("iq3_xxs", 1)):
        blocks = reference.random_blocks(random, kind, (64, 256))
        exact = rows @ reference.weights(blocks, kind).T
        with Graph(device) as graph:
            node = graph.op("mul_mat", graph.weights(blocks, kind), graph.array(rows))
            (found,) = graph.compute(node)
        assert found == pytest.approx(exact.ravel(), abs=0.1 * exact.std())
        assert device.counts().products == products


@each_type
def test_random_shapes_equal_the_reference(device, kind):
    random = np.random.default_rng(1)
    counts = (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 23, 64, 65, 131, 512)
    for index, count in enumerate(counts):
        depth, columns = depth_of(random, kind), int(random.integers(8, 100))
        blocks = reference.random_blocks(random, kind, (columns, depth))
        rows = random.standard_t(2, (count, depth)).astype(np.float32)
        found = product(device, blocks, kind, rows, THREADS[index % 4])
        assert_right(found, device, blocks, kind, rows)


@each_type
def test_a_row_depends_on_no_other_and_not_on_the_threads(device, kind):
    random = np.random.default_rng(2)
    blocks = reference.random_blocks(random, kind, (70, 256))
    rows = random.standard_t(2, (70, 256)).astype(np.float32)
    together = product(device, blocks, kind, rows)
    for threads, part in zip(THREADS, np.split(np.arange(70), [1, 3, 10]), strict=True):
        assert np.array_equal(product(device, blocks, kind, rows[part], threads), together[part])


@pytest.mark.parametrize("kind", [kind for kind in PACKED_TYPES if BY_NAME[kind].block > 1])
def test_the_largest_weights_and_activations_do_not_overflow(device, kind):
    random = np.random.default_rng(3)
    layout = BY_NAME[kind]
    blocks = reference.random_blocks(random, kind, (40, 256)).reshape(40, -1, layout.block_bytes)
    codes = dict.fromkeys(("q4_1", "q5_1", "q4_k", "q5_k", "nvfp4", "iq4_xs"), slice(4, None))
    codes |= {"mxfp4": slice(1, None), "q2_k": slice(80), "q3_k": slice(108), "q6_k": slice(208)}
    for column in range(40):
        pattern = [[0x00], [0xFF], [0x7F], [0x80], [0x7F, 0x80], [0x77]][column % 6]
        part = blocks[column, :, codes.get(kind, slice(2, None))]
        part[...] = np.resize(pattern, part.shape)
    blocks = blocks.reshape(40, -1)
    patterns = (
        [1],
        [-1],
        [1, -1],
        [1, 1, 0, 0],
        [1, 0, 0, 0],
        [1, 1] + [0] * 14,
        [31.5, 31.5, 32.5],
    )
    rows = np.array([np.resize(p, 256) * size for p in patterns for size in (1, 1e-20, 1e30)], "f")
    assert_right(product(device, blocks, kind, rows, 2), device, blocks, kind, rows)


@each_type
def test_zeros_give_zeros_and_a_fault_stays_in_its_row(device, kind):
    random = np.random.default_rng(4)
    blocks = reference.random_blocks(random, kind, (33, 256))
    rows = random.standard_normal((6, 256), np.float32)
    rows[0], rows[1] = 0, 1e-44
    rows[2, 5], rows[3, 255], rows[4, 100] = np.inf, -np.inf, np.nan
    found = product(device, blocks, kind, rows, 3)
    assert not found[0].any()
    assert np.abs(found[1]).max() < 1e-30
    assert not np.isfinite(found[2:5]).any()
    assert_right(found[5:], device, blocks, kind, rows[5:])


@pytest.mark.parametrize("kind", ["q8_0", "q4_k", "iq4_xs", "q2_k"])
@pytest.mark.parametrize("huge", [300, 5000, 1e5, 1e6])
def test_a_huge_activation_costs_other_groups_no_precision(device, kind, huge):
    random = np.random.default_rng(5)
    plain = random.standard_normal((4, 2048), np.float32)
    rows = plain.copy()
    rows[:2, 0], rows[2, 1000] = huge, -huge
    blocks = reference.random_blocks(random, kind, (32, 2048))
    found = product(device, blocks, kind, rows)
    assert_right(found, device, blocks, kind, rows)
    assert np.array_equal(found[3:], product(device, blocks, kind, rows[3:]))
    errors = [
        (reference.rounded(each, kind, device.name) - each)[:3, 32:992] for each in (rows, plain)
    ]
    assert np.std(errors[0]) < 1.15 * np.std(errors[1])


@pytest.mark.parametrize("kind", ["q8_0", "q4_k", "f16"])
@pytest.mark.parametrize(("matrices", "tokens"), [(4, 1), (4, 70), (2, 5)])
def test_each_head_goes_through_its_matrix_of_a_stack(device, kind, matrices, tokens):
    random = np.random.default_rng(10)
    blocks = reference.random_blocks(random, kind, (matrices, 64, 256))
    rows = random.standard_normal((tokens, 4, 256), np.float32)
    with Graph(device, 3) as graph:
        by_head = graph.op("permute", graph.array(rows), 0, 2, 1, 3)
        (found,) = graph.compute(graph.op("mul_mat", graph.weights(blocks, kind), by_head))
    assert device.counts().products == 1
    for head, part in enumerate(found.reshape(4, tokens, 64)):
        assert_right(part, device, blocks[head * matrices // 4], kind, rows[:, head])


@each_type
@pytest.mark.parametrize("own_rows", [False, True])
def test_each_row_goes_through_its_experts(device, kind, own_rows):
    random = np.random.default_rng(6)
    blocks = reference.random_blocks(random, kind, (5, 64, 256))
    for threads, tokens in zip(THREADS, (1, 3, 90, 20), strict=True):
        # Expert 0 takes more than a chunk, expert 4 nothing, and -1 means none.
        ids = np.stack([np.zeros(tokens), random.integers(-1, 4, tokens)], 1).astype(np.int32)
        rows = random.standard_normal((tokens, 2 if own_rows else 1, 256), np.float32)
        with Graph(device, threads) as graph:
            inputs = (graph.array(rows), graph.array(ids))
            twice = [graph.op("mul_mat_id", graph.weights(blocks, kind), *inputs) for _ in "ab"]
            found, again = graph.compute(*twice)
        assert np.array_equal(found, again)
        found, rows = found.reshape(tokens, 2, 64), np.broadcast_to(rows, (tokens, 2, 256))
        assert not found[ids == -1].any()
        for expert in np.unique(ids[ids >= 0]):
            assert_right(found[ids == expert], device, blocks[expert], kind, rows[ids == expert])
    assert device.counts().products == 8


@each_type
def test_packed_weights_read_back_whole_in_part_and_by_row(device, kind):
    blocks = reference.random_blocks(np.random.default_rng(7), kind, (2100, 256))
    ids = np.array([0, 2099, 31, 32, 31], np.int32)
    with Graph(device, 2) as graph:
        weights = graph.weights(blocks, kind)
        assert device.counts().packed_bytes == blocks.size
        (rows,) = graph.compute(graph.op("get_rows", weights, graph.array(ids)))
        assert device.counts().unpacked_bytes == 0
        assert np.array_equal(read(weights), blocks.ravel())
        part = np.empty(1001, np.uint8)
        ggml("backend_tensor_get", weights, part.ctypes, 777, part.size)
    assert np.array_equal(part, blocks.ravel()[777:1778])
    assert np.array_equal(rows.reshape(5, -1), reference.weights(blocks[ids], kind))


def test_a_view_of_whole_panels_is_used_in_place_and_any_other_is_declined(device):
    random = np.random.default_rng(8)
    blocks = reference.random_blocks(random, "q8_0", (128, 64))
    rows, stride = random.standard_normal((3, 64), np.float32), blocks.shape[1]
    with Graph(device) as graph:
        weights, inputs = graph.weights(blocks, "q8_0"), graph.array(rows)
        aligned, ragged = (
            graph.op("mul_mat", graph.op("view_2d", weights, 64, 40, stride, at * stride), inputs)
            for at in (32, 8)
        )
        assert not ggml("backend_dev_supports_op", device.pointer, ragged, result=c_bool)
        table = graph.op("view_2d", weights, 64, 64, stride, 64 * stride)
        picked = graph.op("get_rows", table, graph.array(np.array([0, 63], np.int32)))
        assert ggml("backend_dev_supports_op", device.pointer, picked, result=c_bool)
        found, looked_up = graph.compute(aligned, picked)
    assert np.array_equal(looked_up.reshape(2, 64), reference.weights(blocks[[64, 127]], "q8_0"))
    assert_right(found.reshape(3, 40), device, blocks[32:72], "q8_0", rows)


def test_an_input_that_changes_in_place_is_rounded_again(device):
    random = np.random.default_rng(9)
    blocks = reference.random_blocks(random, "q8_0", (32, 64))
    rows = random.standard_normal((4, 64), np.float32)
    with Graph(device, 2) as graph:
        weights, inputs = graph.weights(blocks, "q8_0"), graph.array(rows)
        first = graph.op("mul_mat", weights, inputs)
        doubled = graph.op("scale_inplace", inputs, 2.0)
        before, _, after = graph.compute(first, doubled, graph.op("mul_mat", weights, inputs))
    assert np.array_equal(after, 2 * before)


def test_a_projector_gets_the_packing_buffer_until_its_backend_starts():
    device = Device(choose().kernels, choose().name, weights_first=True)
    assert ggml("backend_dev_buffer_type", device.pointer) == device.weights
    ggml("backend_free", ggml("backend_dev_init", device.pointer, None))
    assert ggml("backend_dev_buffer_type", device.pointer) == ggml("backend_cpu_buffer_type")
