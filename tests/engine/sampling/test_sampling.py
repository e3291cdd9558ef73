"""Each option changes the distribution as it should."""

import math
from collections import Counter

import numpy as np
import pytest

import llamaloom as ll
from llamaloom.engine.sampling.sampler import Sampling, choose, token_logprob

SHARES = [0.4, 0.3, 0.15, 0.1, 0.05]
RAW = np.log(np.array(SHARES, np.float32))


def piece(token):
    return b"\n" if token == 4 else b"x"


def distribution(tokens=(), raw=RAW, position=0, **options):
    options = Sampling(**{"temperature": 1, "top_k": 0, "top_p": 1, **options})
    found = choose(raw, options, list(tokens), position, piece, probabilities=True).probabilities
    return [found.get(token, 0) for token in range(len(raw))]


def shares(*weights):
    return pytest.approx([weight / sum(weights) for weight in weights], abs=1e-5)


@pytest.mark.parametrize(
    "options, weights",
    [
        ({}, SHARES),
        ({"temperature": 0.5}, [share**2 for share in SHARES]),
        ({"top_k": 2}, [4, 3, 0, 0, 0]),
        ({"top_p": 0.8}, [4, 3, 1.5, 0, 0]),
        ({"top_p": 0}, [1, 0, 0, 0, 0]),
        ({"min_p": 0.3}, [4, 3, 1.5, 0, 0]),
        ({"xtc": ll.Xtc(probability=1, threshold=0.12)}, [0, 0, 1.5, 1, 0.5]),
        ({"xtc": ll.Xtc(probability=1, threshold=0.35)}, SHARES),
        ({"xtc": ll.Xtc(probability=0, threshold=0.12)}, SHARES),
        ({"bias": lambda: {0: -math.inf, 4: math.log(2)}}, [0, 3, 1.5, 1, 1]),
        ({"banned": (1,)}, [4, 0, 1.5, 1, 0.5]),
        ({"processor": lambda _, logits: logits[::-1]}, SHARES[::-1]),
    ],
)
def test_filters(options, weights):
    assert distribution(**options) == shares(*weights)


@pytest.mark.parametrize(
    "options, weights",
    [
        ({"presence_penalty": math.log(2)}, [2, 1.5, 1.5, 1, 0.5]),
        ({"frequency_penalty": math.log(2)}, [1, 1.5, 1.5, 1, 0.5]),
        ({"repeat_penalty": 2}, [0.16, 0.09, 0.15, 0.1, 0.05]),
        ({"presence_penalty": math.log(2), "penalty_window": 1}, [4, 1.5, 1.5, 1, 0.5]),
        ({"presence_penalty": math.log(2), "penalty_window": "output"}, SHARES),
        ({"presence_penalty": math.log(2), "penalty_tokens": lambda: [3]}, [4, 3, 1.5, 0.5, 0.5]),
    ],
)
def test_penalties(options, weights):
    assert distribution([0, 0, 1], **options) == shares(*weights)


def test_a_repeat_penalty_lowers_positive_logits_too():
    raw = np.array([2, 2], np.float32)
    assert distribution([0], raw, repeat_penalty=2) == shares(math.e, math.e**2)


def test_dry_grows_with_the_repeat_and_stops_at_a_breaker():
    dry = ll.Dry(multiplier=math.log(2), base=2)
    assert distribution([1, 0, 3, 1], dry=dry) == shares(*SHARES)
    assert distribution([1, 2, 0, 3, 1, 2], dry=dry) == shares(2, 3, 1.5, 1, 0.5)
    assert distribution([3, 1, 2, 0, 3, 1, 2], dry=dry) == shares(1, 3, 1.5, 1, 0.5)
    assert distribution([3, 4, 2, 0, 3, 4, 2], dry=dry) == shares(*SHARES)


def test_draws_follow_the_distribution_over_positions_and_over_seeds():
    def draw(seed, position):
        return choose(RAW, Sampling(seed=seed, temperature=1, top_p=1), [], position, piece).token

    for draws in (
        Counter(draw(1, n) for n in range(3000)),
        Counter(draw(n, 0) for n in range(3000)),
    ):
        assert [draws[token] / 3000 for token in range(5)] == pytest.approx(SHARES, abs=0.03)


def test_logprobs_are_raw_and_best_first():
    found = token_logprob(RAW + 7, 2, 2)
    assert math.exp(found.logprob) == pytest.approx(0.15, abs=1e-5)
    assert [(i, round(math.exp(p), 4)) for i, p in found.top] == [(0, 0.4), (1, 0.3)]


def test_logits_that_leave_no_choice_name_their_cause():
    with pytest.raises(ll.InputError, match="banned"):
        distribution(banned=tuple(range(5)))
    with pytest.raises(ll.InputError, match="nan"):
        distribution(processor=lambda _, logits: logits * np.nan)
    with pytest.raises(ll.InputError, match="shape"):
        distribution(processor=lambda *_: [1.0])
    with pytest.raises(ll.ModelError, match="damaged"):
        distribution(raw=RAW * np.nan)
