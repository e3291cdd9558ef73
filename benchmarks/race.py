"""Runs contestants that stay loaded, after a trial of llama-server's flags."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from random import Random

from benchmarks.contestants.base import Contestant
from benchmarks.drive import drive
from benchmarks.jobs import ChatJob
from benchmarks.results import Round, Run
from benchmarks.rounds import revision, turn_order

PEER = "llama-server"
Meter = Callable[[], AbstractContextManager[dict[str, float]]]
_WARM_UP, _TRIAL = -2, -1


def numbered(random: Random, text: str) -> str:
    """The text behind a number, so that no earlier run has cached its start."""
    return f"{random.randrange(10**5, 10**6)}. {text}"


def race(
    job: str,
    make_job: Callable[[str, int], ChatJob],
    ours: Mapping[str, Contestant],
    servers: Mapping[str, Contestant],
    pairs: int,
    meter: Meter,
) -> tuple[str, list[Round]]:
    """The flags of the fastest of `servers` in a trial, and its rounds against `ours`."""

    def run(who: str, contestant: Contestant, seed: int) -> Run:
        contestant.salt, work = f"{job} {seed}", make_job(job, seed)
        if seed == _WARM_UP:
            openings = [[talk[0][:200]] for talk in work.conversations]
            work = replace(work, conversations=openings, max_tokens=min(8, work.max_tokens))
        with meter() as figures:
            outcome = drive(contestant, work)
        done = Run(outcome.seconds, outcome.work, outcome.figures | figures)
        if seed != _WARM_UP:
            print(f"{job} {seed} {who}: {done.rate:.1f}/s", file=sys.stderr, flush=True)
        return done

    rates = {}
    for who, contestant in {**ours, **servers}.items():
        run(who, contestant, _WARM_UP)
        rates[who] = run(who, contestant, _TRIAL).rate
    flags = max(servers, key=rates.__getitem__)
    field, (subject, *others) = {**ours, PEER: servers[flags]}, ours
    rounds = []
    for seed in range(pairs):
        order = turn_order(subject, [PEER, *others], seed)
        rounds.append(Round(seed, revision(), {who: run(who, field[who], seed) for who in order}))
    return flags, rounds
