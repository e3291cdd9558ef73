"""Architectures whose memory is unlike the rest, on the tiny models of llama.cpp's generator."""

import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

import llamaloom as ll
from llamaloom.models.inspection import read_gguf
from llamaloom.models.memory import estimate
from llamaloom.native.model import NativeModel
from tests.kernels.architectures import generator

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The generator links only there.")


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    def generate(name):
        folder = tmp_path_factory.mktemp(name)
        subprocess.run(
            [generator(), "-s", "1", "-o", folder, "-a", name], check=True, capture_output=True
        )
        return min(folder.glob("*.gguf"))

    return generate


def tokens(count, seed):
    return np.random.default_rng(seed).integers(3, 100, count).tolist()


@pytest.mark.parametrize("name", ["deepseek4", "plamo2"])
def test_requests_behind_one_prefix_equal_solo_runs(generated, name):
    prompts = [tokens(37, 0) + tokens(5, seed) for seed in range(1, 7)]
    options = {"max_tokens": 4, "logprobs": 3, "ignore_eos": True}
    with ll.Model(generated(name)) as model:
        llm, solo = (ll.LLM(model, sequences=count, threads=1) for count in (6, 1))
        rows = list(llm.map(prompts * 2, template=False, **options))
        assert llm.stats().cached_tokens >= 37 * 10
        for prompt, *together in zip(prompts, rows, rows[6:], strict=False):
            solo.clear_cache()
            alone = [p.logprob for p in solo.complete(prompt, **options).logprobs]
            for row in together:
                assert [p.logprob for p in row.logprobs] == pytest.approx(alone, abs=1e-4)


def test_a_fork_of_deepseek4_outlives_its_source(generated):
    with ll.Model(generated("deepseek4")) as model:
        context = model.context(threads=1)
        expected = context.sequence().logits([*tokens(37, 0), 5])
        (source := context.sequence()).feed(tokens(37, 0))
        fork = source.fork()
        source.close()
        np.testing.assert_allclose(fork.logits([5]), expected, atol=1e-4)
        info = read_gguf(model.info.path)
        sizes = [estimate(info, pool_size=4096, sequences=n).context_ram for n in (1, 8)]
        assert sizes[1] > sizes[0]


def test_the_experts_of_the_first_layers_alone_can_stay_on_the_cpu(generated, caplog):
    caplog.set_level("DEBUG", "llamaloom.native")
    with closing(NativeModel(generated("qwen3moe"), cpu_experts=1, kernels=False)):
        moved = [line.split()[1] for line in caplog.messages if "overridden" in line]
    assert moved
    assert all(name.startswith("blk.0.") and "_exps" in name for name in moved)
