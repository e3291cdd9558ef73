"""What a span may ask for and hold."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import llamaloom as ll
from llamaloom.native import shortlists
from llamaloom.native.batch import Span
from llamaloom.native.context import ContextParams, NativeContext
from llamaloom.runtime import sizing
from tests.api.scripts import noise, until

PARAMS = ContextParams(pool_size=512, cells=256, slots=8, batch_size=64, outputs=16)


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(shortlists, "_FIRST_PATIENCE", 2)


@pytest.fixture(params=[True, False], ids=["our kernels", "stock kernels"])
def model(request, tiny_paths):
    with ll.Model(tiny_paths["attention"], kernels=request.param) as model:
        yield model


def test_the_device_gives_the_best_logits_while_every_span_can_do_with_them(model):
    native = model._weights.native
    with (
        closing(NativeContext(native, PARAMS)) as plain,
        closing(NativeContext(native, replace(PARAMS, shortlists=True, overlaps=True))) as short,
    ):
        listed = []
        for step, best in enumerate([40, 40, 40, 0, 40, 40, 40, 40, 40]):
            spans = [Span(s, 2 * step, noise(2, s + step), [2 * step + 1], best) for s in range(8)]
            whole, found = plain.decode(spans), short.decode(spans)
            listed.append(short.shortlisted is not None)
            if listed[-1]:
                ids = np.array(short.shortlisted)
                assert (np.diff(ids) > 0).all()
                np.testing.assert_allclose(np.sort(found), np.sort(whole)[:, -128:], atol=1e-4)
                whole = np.take_along_axis(whole, ids, 1)
            np.testing.assert_allclose(found, whole, atol=1e-4)
        assert listed == [False, True, True, False, False, False, False, True, True]
        assert short.decode([Span(0, 18, [65], [])]).size == 0
        assert short.grow(512)
        assert short.decode([Span(0, 19, [65], [19], 40)]).shape == (1, 260)


@pytest.mark.parametrize("kind", ["attention", "hybrid"])
@pytest.mark.parametrize("sampling", [{}, {"temperature": 1, "seed": 3, "ignore_eos": True}])
def test_requests_get_the_same_tokens_from_the_best_logits(
    tiny_models, monkeypatch, kind, sampling
):
    def run():
        with ll.LLM(tiny_models[kind], threads=1, speculate=False, dispatch="manual") as llm:
            streams = [
                llm.stream_complete(noise(5, n), max_tokens=10 + n, **sampling) for n in range(10)
            ]
            llm.dispatch()
            tokens = [list(stream) and stream.result.tokens for stream in streams]
            listed = llm._requests.runtime.backend.shortlisted is not None
            until(lambda: llm.stats().threads == 0)
            llm.dispatch()
            return tokens, llm.complete("a", max_tokens=2, logprobs=2).logprobs[1].top, listed

    expected = run()
    gpu_like = {"shortlists": True, "overlaps": True}
    monkeypatch.setattr(
        sizing, "NativeContext", lambda m, p: NativeContext(m, replace(p, **gpu_like))
    )
    assert run() == (*expected[:2], True)


def test_embeddings_stand_for_tokens_at_positions_of_their_own(model):
    tokens = noise(6)
    rows = model._weights.gguf.read_tensor("token_embd.weight")[tokens]
    with closing(NativeContext(model._weights.native, PARAMS)) as context:

        def last(slot, **fields):
            return context.decode([Span(slot, 0, [0] * 6, [5], **fields)]).copy()

        expected = context.decode([Span(0, 0, tokens, [5])]).copy()
        np.testing.assert_allclose(last(1, embeddings=rows), expected, atol=1e-3)
        # Rotary positions count only by their distances.
        later = last(2, embeddings=rows, positions=np.arange(50, 56)[None])
        np.testing.assert_allclose(later, expected, atol=2e-2)
        assert context._length(2) == 56
        for fields in (
            {"embeddings": rows[:, 1:]},
            {"positions": np.arange(6)[None]},
            {"embeddings": rows, "positions": np.arange(6)},
            {"embeddings": rows, "positions": -np.arange(6)[None]},
        ):
            with pytest.raises(ll.InputError):
                last(3, **fields)


def test_a_batch_that_finds_no_memory_says_so(model, monkeypatch):
    with closing(NativeContext(model._weights.native, PARAMS)) as context:
        monkeypatch.setattr(context._api, "llama_decode", lambda *_: -2)
        with pytest.raises(ll.InsufficientMemoryError, match="Lower batch_size"):
            context.decode([Span(0, 0, [1], [0])])
