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
from tests.native import head_architectures as heads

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


@pytest.mark.parametrize("name", ["qwen4exp", "step35"])
def test_a_head_that_cannot_share_cells_or_has_several_layers_drafts(tmp_path, name):
    assert heads.head_error(name, heads.generated(name, tmp_path)) <= heads.LIMIT


def test_a_head_with_scales_does_not_keep_a_model_from_opening_without_it(tmp_path, caplog):
    path = heads.with_head("step35", heads.generated("step35", tmp_path))
    with ll.LLM(path, threads=1, speculate=False) as llm:
        assert llm.complete(tokens(5, 0), max_tokens=3, ignore_eos=True).drafts.proposed == 0
    assert "without its draft head" not in caplog.text


def test_a_model_with_lists_by_layer_loads_without_its_broken_head(tmp_path, caplog):
    path = heads.with_head("bailingmoe3", heads.generated("bailingmoe3", tmp_path))
    path.write_bytes(path.read_bytes().replace(b"blk.2.ffn_norm", b"blk.2.ffn_nowt"))
    with ll.LLM(path, threads=1) as llm:
        assert len(llm.complete(tokens(5, 0), max_tokens=3, ignore_eos=True).tokens) == 3
    assert "without its draft head" in caplog.text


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
