import math

import numpy as np
import pytest

import llamaloom as ll
from tests.api.scripts import noise
from tests.conftest import SMOL
from tests.support.reference import reference_values

BOS = 256


@pytest.fixture
def logprob(fresh_logits):
    def after(tokens, token, kind="attention"):
        row = fresh_logits(kind, tokens).astype(np.float64)
        return row[token] - math.log(np.exp(row).sum())

    return after


def test_scores_match_transformers_at_f16():
    cases = reference_values()["score"]["cases"]
    with ll.LLM(f"{SMOL}:F16", threads=1) as llm:
        found = llm.score_many((case["context"], [case["continuation"]]) for case in cases)
        assert llm.choose("The capital of France is", [" Rome", " Paris"]) == " Paris"
        (straddling,) = llm.score("The capital of France is ", ["Paris"])
    for case, (score,) in zip(cases, found, strict=True):
        assert score.tokens == case["tokens"]
        assert score.logprobs == pytest.approx(case["logprobs"], abs=0.02)
    assert [score.greedy for (score,) in found] == [True, False, True, False]
    assert straddling.tokens == cases[0]["tokens"]


def test_the_context_and_shared_starts_are_computed_once(new_llm, kind, logprob):
    llm, context = new_llm(kind, dispatch=0.05), noise(300)
    options = [[1, 2, 3], [1, 2, 4], [1], [5, 6, 7], [8], []]
    scores = llm.score(context, options)
    assert llm.stats().computed_tokens == 300 + 2 + 2
    for tokens, score in zip(options, scores, strict=True):
        expected = [logprob(context + tokens[:i], token, kind) for i, token in enumerate(tokens)]
        assert score.logprobs == pytest.approx(expected, abs=1e-2)
        assert (score.tokens, score.total) == (tokens, pytest.approx(sum(score.logprobs)))


def test_many_items_share_a_preamble_and_batches(new_llm):
    llm = new_llm(dispatch=0.05)
    items = [([*noise(300), n, 65], [[1, 2], [3, 4]]) for n in range(20)]
    assert [len(scores) for scores in llm.score_many(items)] == [2] * 20
    assert llm.stats().computed_tokens == 300 + 20 * 4
    assert llm.stats().steps < 40


def test_text_gets_bos_once_and_an_empty_context_is_bos(new_llm, logprob):
    llm = new_llm()
    assert llm.score("a", ["b"])[0].total == pytest.approx(logprob([BOS, 97], 98), abs=1e-2)
    for empty in ("", []):
        assert llm.score(empty, ["b"])[0].total == pytest.approx(logprob([BOS], 98), abs=1e-2)


def test_top_lists_the_likeliest_tokens(new_llm):
    llm = new_llm()
    best = llm.complete([65], max_tokens=3).tokens
    (score,) = llm.score([65], [best], logprobs=2)
    assert score.greedy
    assert [top[0] for top in score.top] == list(zip(best, score.logprobs, strict=True))


def test_perplexity_scores_each_token_once_in_rolling_windows(new_llm, logprob):
    tokens, llm = noise(20), new_llm()
    whole = [logprob(tokens[:i], tokens[i]) for i in range(1, 20)]
    assert llm.perplexity(tokens) == pytest.approx(math.exp(-np.mean(whole)), rel=1e-2)
    rolled = [logprob(tokens[max(0, i - 8) : i], tokens[i]) for i in range(1, 20)]
    assert llm.perplexity(tokens, window=8, stride=1) == pytest.approx(
        math.exp(-np.mean(rolled)), rel=1e-2
    )
    assert new_llm(context_size=64).perplexity("x" * 1000) > 1


@pytest.mark.parametrize(
    "call",
    [
        lambda llm: llm.score("a", "bc"),
        lambda llm: llm.score("a", [[9999]]),
        lambda llm: llm.score(None, ["b"]),
        lambda llm: llm.score_many(["ab"]),
        lambda llm: llm.choose("a", []),
        lambda llm: llm.perplexity(""),
        lambda llm: llm.perplexity("abc", window=4, stride=5),
    ],
)
def test_bad_input_is_refused(new_llm, call):
    with pytest.raises(ll.InputError):
        call(new_llm())


def test_a_text_past_the_context_is_refused(new_llm):
    with pytest.raises(ll.ContextOverflowError, match=r"66 tokens .* holds 64"):
        new_llm(context_size=64).score(noise(60), [noise(6)])
