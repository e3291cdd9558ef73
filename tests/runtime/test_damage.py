"""Adapters that do not fit and weights that make NaN, on real native code."""

import numpy as np
import pytest

import llamaloom as ll
from llamaloom.errors import ComputeError
from llamaloom.native.base_context import BaseContext
from tests.support.tiny_models import KINDS, WIDTH, spoil_token, write_halves, write_model

TOKENS = 260


@pytest.mark.parametrize(
    ("model", "name", "a", "b", "cause"),
    [
        ({"tied": True}, "token_embd", (TOKENS, 4), (WIDTH, 4), "also uses as its output"),
        ({}, "token_embd", (TOKENS, 4), (WIDTH, 8), "does not fit"),
        ({"kind": "experts"}, "blk.0.ffn_up_exps", (2, 4, WIDTH), (2, 128, 4), "does not fit"),
    ],
)
def test_an_adapter_that_would_abort_is_refused(tmp_path, model, name, a, b, cause):
    adapter = write_halves(tmp_path / "adapter.gguf", name, a, b)
    with ll.LLM(write_model(tmp_path / "model.gguf", **model), threads=1) as llm:
        with pytest.raises(ll.ModelError, match=cause):
            llm.complete("a", lora=adapter)
        assert llm.complete("a", max_tokens=2, ignore_eos=True).finish_reason == "length"


@pytest.mark.parametrize(
    ("kind", "name", "a", "b"),
    [
        ("attention", "token_embd", (TOKENS, 4), (WIDTH, 4)),
        ("experts", "blk.0.ffn_up_exps", (4, 4, WIDTH), (4, 128, 4)),
    ],
)
def test_an_adapter_on_untied_embeddings_or_on_experts_applies(tmp_path, kind, name, a, b):
    adapter = write_halves(tmp_path / "adapter.gguf", name, a, b)
    with ll.LLM(write_model(tmp_path / "model.gguf", kind), threads=1) as llm:
        plain, adapted = (llm.complete("abc", max_tokens=8, lora=one) for one in ([], adapter))
    assert plain.tokens != adapted.tokens


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("flash_attention", [False, None])
def test_a_request_that_makes_nan_fails_alone(tmp_path, kind, flash_attention):
    path = spoil_token(write_model(tmp_path / "model.gguf", kind), ord("!"))
    options = {"max_tokens": 4, "logit_bias": {"!": -np.inf}}
    prompts = ["one", "two and two", "three"]
    with ll.LLM(path, threads=1, flash_attention=flash_attention, batch_size=32) as llm:
        right = [llm.complete(prompt, **options).tokens for prompt in prompts]
        llm.clear_cache()
        bad, *beside = llm.map(["no!" * 40, *prompts], template=False, **options)
        assert type(bad.error) is ComputeError
        assert [result.tokens for result in beside] == right
        with pytest.raises(ComputeError):
            llm.complete("no!" * 40, **options)
        assert [llm.complete(prompt, **options).tokens for prompt in prompts] == right


def test_an_input_that_makes_nan_spoils_no_other_vector(tmp_path, monkeypatch):
    allocate = BaseContext._allocate
    monkeypatch.setattr(BaseContext, "_allocate", lambda s, n, **k: allocate(s, n, False, **k))
    path = spoil_token(write_model(tmp_path / "model.gguf"), ord("!"))
    with ll.Embedder(path, pooling="mean", threads=1) as embedder:
        right = embedder.embed("one")
        with pytest.raises(ComputeError, match="input 1 "):
            embedder.embed(["one", "no!" * 20])
        np.testing.assert_allclose(embedder.embed("one"), right, atol=1e-5)
