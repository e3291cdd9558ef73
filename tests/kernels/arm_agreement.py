"""A real model on emulated ARM processors, against this x86 machine. `.ci/arm check` runs it.

As a module, with a model and an output file, it saves what the machine that it runs on computes.
"""

import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from llamaloom.kernels.device import SLOWER_TYPES
from llamaloom.native.batch import Span
from llamaloom.native.context import ContextParams, NativeContext
from llamaloom.native.model import NativeModel
from tests.support.arm import run_python

TEXT = "The loom weaves many threads into one cloth, and the weaver counts them all. The loom"


def computed(path, *, kernels=True):
    """The log-probabilities after each token of the text, and the name of the set."""
    params = ContextParams(slots=1, pool_size=256, cells=256, batch_size=32, outputs=32)
    with (
        closing(NativeModel(path, gpu_layers=0, kernels=kernels)) as model,
        closing(NativeContext(model, params)) as context,
    ):
        context.set_threads(1)
        tokens = model.vocabulary.tokenize(TEXT)
        # A prompt, and then single tokens, take different loops.
        parts = [tokens[:-2], tokens[-2:-1], tokens[-1:]]
        starts = [0, len(tokens) - 2, len(tokens) - 1]
        logits = np.vstack(
            [
                context.decode([Span(0, at, part, range(at, at + len(part)))]).astype(np.float64)
                for at, part in zip(starts, parts, strict=True)
            ]
        )
        assert not kernels or model.device.counts().attentions == 3 * 30
        logits -= logits.max(-1, keepdims=True)
        return logits - np.log(np.exp(logits).sum(-1, keepdims=True)), model.kernels.name


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K_M"])
def test_arm_is_as_near_to_x86_as_two_roundings_on_x86_are_to_each_other(kind, tmp_path):
    from benchmarks.divergence import divergence
    from llamaloom.runtime.sources import resolve
    from tests.conftest import SMOL

    path, found = resolve(f"{SMOL}:{kind}"), {}
    for processor in ("neoverse-n1", "max"):
        assert run_python(processor, ["-m", __name__, path, tmp_path / "out.npz"]) == 0
        with np.load(tmp_path / "out.npz") as saved:
            found[str(saved["name"])] = saved["values"]
    assert np.array_equal(found["NEON"], found["NEON i8mm"])
    (x86, _), (stock, _) = computed(path), computed(path, kernels=False)
    arm, rounding = divergence(x86, found["NEON"]), divergence(x86, stock)
    print(f"{kind}: KL from x86 is {arm:.5f} on ARM, and {rounding:.5f} on llama.cpp's kernels")
    assert arm < 1.5 * rounding


@pytest.mark.parametrize(
    ("processor", "chosen"),
    [("cortex-a72", "nor ARM's dot products"), ("cortex-a76", "for NEON"), ("max", "NEON i8mm")],
)
def test_each_processor_gets_its_set(processor, chosen, capfd):
    code = "from llamaloom.kernels.choice import choose; print(choose())"
    assert run_python(processor, ["-c", code]) == 0
    assert capfd.readouterr().out.strip().endswith(chosen)


if __name__ == "__main__":
    SLOWER_TYPES.clear()
    values, name = computed(Path(sys.argv[1]))
    np.savez(sys.argv[2], values=values, name=name)
