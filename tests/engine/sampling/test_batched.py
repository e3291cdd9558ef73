"""The kernels' sampling loops give what numpy gives."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import llamaloom as ll
from llamaloom.engine.sampling import sampler
from llamaloom.engine.sampling.batched import Draw, Sampler
from llamaloom.engine.sampling.sampler import Sampling, choose, token_logprob
from llamaloom.errors import ComputeError
from llamaloom.kernels.choice import installed
from llamaloom.kernels.draws import Order, sampling_loops

needs_loops = pytest.mark.skipif(not sampling_loops(), reason="the sampling loops are not built")
samplings = st.builds(
    Sampling,
    seed=st.integers(0, 1000),
    temperature=st.sampled_from([0.7, 1, 0, 0.01, 3, 1e-35, 1e29]),
    top_k=st.sampled_from([0, 0, 1, 2, 40, 100, 3000, 10**20]),
    top_p=st.sampled_from([1, 1, 0.95, 0.47, 0]),
    min_p=st.sampled_from([0, 0, 0.05, 1]),
    repeat_penalty=st.sampled_from([1, 1, 1.3]),
)


class Only:
    def __init__(self, mask):
        self.allowed, self.masks = mask, 0

    def allows(self, token):
        return bool(self.allowed[token])

    def joined(self, token):
        return token

    def mask(self):
        self.masks += 1
        return self.allowed


def sample(raw, options, constraint=None, logprobs=None):
    mask = constraint.mask() if constraint and options.temperature else None
    (found,) = Sampler().sample([Draw(raw, options, [0], 0, bytes, constraint, mask, logprobs)])
    return found


def noise(size, seed=0, spread=3):
    return np.random.default_rng(seed).standard_normal(size, np.float32) * np.float32(spread)


@needs_loops
@settings(max_examples=600)
@given(
    options=samplings,
    size=st.sampled_from([5000, 1, 7, 64, 65, 260, 4096, 50_257]),
    spread=st.sampled_from([4, 1, 30]),
    ties=st.booleans(),
    share=st.sampled_from([None, None, 0.001, 0.5, 0.999]),
    bans=st.integers(0, 3),
    listed=st.sampled_from([None, 0, 5, 300]),
)
def test_every_sampling_agrees_with_numpy(options, size, spread, ties, share, bans, listed):
    raw = noise(size, options.seed, spread)
    raw = raw.round() if ties else raw
    order = np.argsort(-raw)
    options = Sampling(**{**vars(options), "banned": tuple(order[: min(bans, size - 1)].tolist())})
    mask = np.random.default_rng(1).random(size) < (share or 1)
    mask[order[-1]] = True
    constraint = Only(mask) if share else None
    expected = choose(raw, options, [0], 0, bytes, constraint=constraint)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(sampler, "choose_adjusted")
        choice, logprob = sample(raw, options, constraint, listed)
    assert choice == expected
    if listed is not None:
        wanted = token_logprob(raw, choice.token, listed)
        assert logprob.logprob == pytest.approx(wanted.logprob, abs=1e-4)
        assert [i for i, _ in logprob.top] == [i for i, _ in wanted.top]
        assert dict(logprob.top) == pytest.approx(dict(wanted.top), abs=1e-4)


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("at", [0, 77, 299])
def test_a_row_that_leaves_no_choice_fails_alone_and_names_its_cause(temperature, at):
    good, options = noise(300), Sampling(seed=1, temperature=temperature)
    rows = [np.where(np.arange(300) == at, np.float32(x), good) for x in (np.nan, np.inf)]
    draws = [Draw(row, options, [], 0, bytes) for row in (*rows, good)]
    draws.append(Draw(good, Sampling(banned=tuple(range(300))), [], 0, bytes))
    nan, infinite, fine, banned = Sampler().sample(draws)
    assert [type(e) for e in (nan, infinite, banned)] == [ComputeError] * 2 + [ll.InputError]
    assert fine[0] == choose(good, options, [], 0, bytes)
    assert type(sample(good, options, Only(np.zeros(300, bool)))) is ll.GrammarError


def test_a_greedy_draw_asks_for_a_mask_only_if_the_best_token_is_refused():
    raw = noise(300)
    best, second = np.argsort(-raw)[:2]
    passes, fails = Only(np.ones(300, bool)), Only(np.arange(300) != best)
    assert [sample(raw, Sampling(), c)[0].token for c in (passes, fails)] == [best, second]
    assert (passes.masks, fails.masks) == (0, 1)


def test_numpy_ranks_only_the_tokens_that_a_grammar_allows(monkeypatch):
    ranked, best = [], sampler._best
    monkeypatch.setattr(sampler, "_best", lambda row, k: ranked.append(len(row)) or best(row, k))
    only = Only(np.arange(152_000) % 15_200 == 0)
    choose(noise(152_000), Sampling(seed=0, temperature=1), [], 0, bytes, constraint=only)
    assert ranked == [10]


def test_a_list_longer_than_the_possible_tokens_is_filled_up():
    raw = np.array([0, -np.inf, 1], np.float32)
    assert [i for i, _ in Sampler().likeliest(raw, 5)[1]] == [2, 0, 1]


@needs_loops
@pytest.mark.parametrize(
    "fields",
    [{"banned": (9,)}, {"banned": (-1,)}, {"listed": 10}, {"mask": np.ones(8, bool)}, {"min_p": 2}],
)
def test_an_order_that_would_reach_outside_its_row_is_refused(fields):
    with pytest.raises(ValueError, match=r"cannot take|Expected an array of shape \(9,"):
        sampling_loops().run([Order(noise(9), noise(9), **fields)])


@needs_loops
def test_the_loops_need_no_model_on_our_kernels_and_obey_the_variable(tiny_paths, monkeypatch):
    def loops():
        with ll.LLM(tiny_paths["attention"], kernels=False) as llm:
            return llm._requests.runtime.workspace.sampler.loops

    assert loops()
    with monkeypatch.context() as patch:
        patch.setattr(installed().kernels, "c", object())
        assert not loops()
    monkeypatch.setenv("LLAMALOOM_KERNELS", "0")
    assert not loops()
