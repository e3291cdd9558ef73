"""Samples all the rows of a step in one native call. `sampler.choose` says what it must give."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from llamaloom.engine.sampling import sampler
from llamaloom.engine.sampling.constraint import Constraint
from llamaloom.engine.sampling.sampler import Choice, Sampling
from llamaloom.events import TokenLogprob
from llamaloom.kernels.draws import Drawn, Order, sampling_loops
from llamaloom.vocabulary import Logits

Sampled = tuple[Choice, TokenLogprob | None]
# Samples from a batch's logits, given each row's ids if it holds only its best. Keyed by row.
SampleRows = Callable[[Logits, list[list[int]] | None], dict[int, Sampled | BaseException]]


@dataclass(slots=True)
class Draw:
    """The arguments of `choose`, and how many of the likeliest tokens to list, if any."""

    raw: Logits
    options: Sampling
    tokens: list[int]
    position: int
    piece: Callable[[int], bytes]
    constraint: Constraint | None = None
    # The constraint's mask, which is needed unless the draw is greedy.
    mask: NDArray[np.bool_] | None = None
    logprobs: int | None = None
    confidence: bool = False
    probabilities: bool = False
    # Where `raw` has only the best logits of its row, their ids in rising order.
    ids: list[int] | None = None


class Sampler:
    """Uses the kernels' loops where they are built, and numpy for all that they do not do."""

    def __init__(self) -> None:
        self.loops = sampling_loops()

    def sample(self, draws: Sequence[Draw]) -> list[Sampled | BaseException]:
        """For each draw, its result or its own error."""
        found: dict[int, Sampled | BaseException] = {}
        orders: dict[int, Order] = {}
        for index, draw in enumerate(draws):
            try:
                if draw.ids and (banned := draw.options.banned):
                    places = tuple(draw.ids.index(token) for token in banned if token in draw.ids)
                    draw.options = replace(draw.options, banned=places)
                logits = sampler.adjusted(
                    draw.raw, draw.options, draw.tokens, draw.position, draw.piece
                )
                if self.loops and _suits_loops(draw):
                    orders[index] = _order(draw, logits)
                else:
                    found[index] = _with_numpy(draw, logits)
            except BaseException as error:
                found[index] = error
        results = self.loops.run(list(orders.values())) if self.loops and orders else ()
        for (index, order), drawn in zip(orders.items(), results, strict=True):
            try:
                found[index] = self._finished(draws[index], order, drawn)
            except BaseException as error:
                found[index] = error
        return [_by_id(found[index], draw.ids) for index, draw in enumerate(draws)]

    def prepare(self, draws: Mapping[int, Draw], size: int) -> SampleRows:
        """`sample` for a draw on each of some rows, of `size` logits, that are not computed yet."""
        run = None
        if self.loops and draws and all(map(_needs_only_a_token, draws.values())):
            row = np.empty(size, np.float32)
            run = self.loops.planned([_order(draw, row) for draw in draws.values()], size)

        def sample(
            logits: Logits, ids: list[list[int]] | None
        ) -> dict[int, Sampled | BaseException]:
            if run and not ids and len(logits) == len(draws) and min(tokens := run(logits)) >= 0:
                return {index: (Choice(token), None) for index, token in enumerate(tokens)}
            for index, draw in draws.items():
                draw.raw, draw.ids = logits[index], ids[index] if ids else None
            return dict(zip(draws, self.sample(list(draws.values())), strict=True))

        return sample

    def likeliest(self, raw: Logits, count: int) -> tuple[float, tuple[tuple[int, float], ...]]:
        """The row's `log_normaliser`, and its `count` likeliest ids with log-probabilities."""
        if self.loops and (drawn := self.loops.run([Order(None, raw, min(count, len(raw)))])[0]):
            return drawn.normaliser, drawn.top
        return sampler.likeliest(raw, count)

    def _finished(self, draw: Draw, order: Order, drawn: Drawn | None) -> Sampled:
        logits, constraint = order.logits, draw.constraint
        assert self.loops and logits is not None
        picked = drawn
        # The best token usually passes, and asking about one costs far less than a mask.
        if drawn and constraint and not order.temperature and not constraint.allows(drawn.token):
            order = order._replace(raw=None, listed=0, mask=constraint.mask())
            (picked,) = self.loops.run([order])
        if drawn is None or picked is None:
            return _with_numpy(draw, logits)
        token = picked.token
        if constraint:
            token = sampler.joined(token, logits, order.banned, constraint)
        if draw.logprobs is None:
            return Choice(token), None
        logprob = float(draw.raw[token]) - drawn.normaliser
        return Choice(token), TokenLogprob(token, logprob, drawn.top)


def _by_id(found: Sampled | BaseException, ids: list[int] | None) -> Sampled | BaseException:
    return (
        found
        if not ids or isinstance(found, BaseException)
        else (Choice(ids[found[0].token]), None)
    )


def _suits_loops(draw: Draw) -> bool:
    return not (draw.confidence or draw.probabilities or draw.options.xtc)


def _needs_only_a_token(draw: Draw) -> bool:
    more = draw.options.adjusts or draw.constraint or draw.logprobs is not None
    return _suits_loops(draw) and not more


def _order(draw: Draw, logits: Logits) -> Order:
    options = draw.options
    return Order(
        logits,
        None if draw.logprobs is None else draw.raw,
        min(draw.logprobs or 0, len(logits)),
        draw.mask,
        options.banned,
        options.top_k,
        options.temperature,
        options.top_p,
        options.min_p,
        sampler.uniform(options.seed, draw.position, "token") if options.temperature else 0.0,
    )


def _with_numpy(draw: Draw, logits: Logits) -> Sampled:
    choice = sampler.choose_adjusted(
        draw.raw,
        logits,
        draw.options,
        draw.position,
        constraint=draw.constraint,
        mask=draw.mask,
        confidence=draw.confidence,
        probabilities=draw.probabilities,
    )
    if draw.logprobs is None:
        return choice, None
    return choice, sampler.token_logprob(draw.raw, choice.token, draw.logprobs)
