"""F16 products in fixed point, as encoders and projectors get them."""

import numpy as np
import pytest

import llamaloom as ll
from llamaloom.kernels import placement
from llamaloom.kernels.device import Device
from llamaloom.kernels.graph import Graph
from tests.kernels.conftest import ARM
from tests.kernels.test_products import THREADS, product

pytestmark = pytest.mark.skipif(ARM, reason="ARM multiplies floats as fast.")


@pytest.fixture
def fixed(device):
    return Device(device.kernels, device.name, threads=3, fixed_point=True)


def times(device, weights, rows, threads=1):
    blocks = weights.astype(np.float16).view(np.uint8)
    return product(device, blocks, "f16", rows.astype(np.float32), threads)


def test_random_shapes_are_as_exact_as_f16(fixed):
    random = np.random.default_rng(0)
    for index, count in enumerate((1, 2, 3, 4, 5, 8, 9, 23, 320, 321, 700)):
        depth, columns = 32 * int(random.integers(1, 40)), int(random.integers(8, 100))
        weights = random.standard_normal((columns, depth)).astype(np.float16).astype(float)
        rows = random.standard_t(3, (count, depth)) * 10 ** random.uniform(-9, 9, (count, 1))
        error = times(fixed, weights, rows, THREADS[index % 4]) - rows @ weights.T
        assert np.all(np.abs(error) < 2e-3 * np.linalg.norm(rows, axis=1, keepdims=True))


def test_no_sum_overflows_and_zeros_stay_zeros(fixed):
    weights = np.array([np.ones(768), -np.ones(768), np.eye(768)[5] * 65504, np.zeros(768)] * 2)
    np.testing.assert_allclose(times(fixed, weights, weights), weights @ weights.T, rtol=1e-3)


def test_a_row_depends_on_no_other_and_not_on_the_threads(fixed, device):
    random = np.random.default_rng(1)
    weights, rows = random.standard_normal((70, 416)), random.standard_normal((330, 416))
    rows[::7, 3] = 1e6
    together = times(fixed, weights, rows, 3)
    assert not np.array_equal(together, times(device, weights, rows))
    for part in (slice(0, 1), slice(1, 2), slice(5, 18), slice(300, 330)):
        assert np.array_equal(times(fixed, weights, rows[part]), together[part])


@pytest.mark.parametrize("odd", [2000, 1e6, 1e30, np.inf, np.nan])
def test_a_row_that_fixed_point_would_spoil_is_done_in_floats(fixed, device, odd):
    random = np.random.default_rng(2)
    weights, rows = random.standard_normal((40, 800)), random.standard_normal((140, 800))
    rows[:, 500], rows[-1] = odd, rows[-1] * 1e-25
    np.testing.assert_array_equal(times(fixed, weights, rows, 2), times(device, weights, rows))


def test_rows_are_rounded_again_once_they_are_overwritten(fixed):
    random = np.random.default_rng(3)
    weights = random.standard_normal((32, 64)).astype(np.float16)
    rows = random.standard_normal((5, 64), np.float32)
    with Graph(fixed, 2) as graph:
        matrix, x = graph.weights(weights.view(np.uint8), "f16"), graph.array(rows)
        before, doubled = graph.op("mul_mat", matrix, x), graph.op("scale_inplace", x, 2.0)
        first, _, second = graph.compute(before, doubled, graph.op("mul_mat", matrix, x))
    assert np.array_equal(second, 2 * first)


@pytest.mark.cpu
def test_a_real_embedder_loses_nothing_by_it(monkeypatch):
    def embedded():
        with ll.Embedder("sentence-transformers/all-MiniLM-L6-v2", threads=1) as embedder:
            return embedder.embed(
                ["?", "Tea.", "日本語のテキスト", "How long should it steep? " * 9]
            )

    found = embedded()
    monkeypatch.setattr(placement, "_is_encoder", lambda info: False)
    in_floats = embedded()
    assert not np.array_equal(found, in_floats)
    assert (found * in_floats).sum(1).min() > 0.99999
