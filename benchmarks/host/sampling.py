"""The time to sample a token, beside numpy's `argmax` of the same rows."""

from __future__ import annotations

import statistics
import time
from functools import partial

import numpy as np

from benchmarks.host.device import realistic_logits
from llamaloom.engine.sampling.batched import Draw, Sampler
from llamaloom.engine.sampling.sampler import Sampling

SIZE, ROWS, ROUNDS = 151_936, 64, 15
_WHOLE = {"temperature": 1.0, "top_k": 0, "top_p": 1.0}
# Sampling options, the likeliest tokens to list, and how many tokens a grammar's mask allows.
CASES = {
    "greedy": ({}, None, None),
    "top-k 40, top-p 0.95": ({"temperature": 0.8}, None, None),
    "the whole vocabulary": (_WHOLE, None, None),
    "top-p 0.95": ({**_WHOLE, "top_p": 0.95}, None, None),
    "top-k, 5 logprobs": ({"temperature": 0.8}, 5, None),
    "top-k, a mask of 10 tokens": ({"temperature": 1.0}, None, 10),
    "top-k, a mask of 140,000 tokens": ({"temperature": 1.0}, None, 140_000),
}


def measure() -> None:
    """The median of `ROUNDS` steps of `ROWS` rows, each timed just after its `argmax`."""
    banks = realistic_logits(4 * ROWS, SIZE).reshape(4, ROWS, SIZE)
    fast, plain = Sampler(), Sampler()
    plain.loops = None
    print("| Sampling | µs a token | Times argmax | With numpy alone, µs |\n|---|---|---|---|")
    for name, (options, listed, allowed) in CASES.items():
        mask = allowed and np.random.default_rng(0).permutation(SIZE) < allowed
        sampling = Sampling(seed=1, **options)

        def step(sampler, rows, sampling=sampling, listed=listed, mask=mask):
            sampler.sample(
                [
                    Draw(row, sampling, [], n, bytes, None, mask, listed)
                    for n, row in enumerate(rows)
                ]
            )

        bare, ours = [], []
        for index in range(ROUNDS):
            bare.append(_per_row(lambda rows: [row.argmax() for row in rows], banks[index % 4]))
            ours.append(_per_row(partial(step, fast), banks[(index + 2) % 4]))
        slow = min(_per_row(partial(step, plain), rows) for rows in banks[:2])
        took, argmax = statistics.median(ours), statistics.median(bare)
        print(f"| {name} | {took:.0f} | {took / argmax:.1f} (of {argmax:.0f} µs) | {slow:.0f} |")


def _per_row(action, rows: np.ndarray) -> float:
    start = time.perf_counter()
    action(rows)
    return (time.perf_counter() - start) * 1e6 / len(rows)
