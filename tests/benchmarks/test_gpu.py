from contextlib import nullcontext

import pytest

from benchmarks import race
from benchmarks.contestants.base import Contestant
from benchmarks.drive import Outcome
from benchmarks.gpu.jobs import JOBS, make_job


@pytest.mark.parametrize("name", JOBS)
def test_no_two_runs_begin_with_the_same_text(name):
    def openings(job):
        return {(job.system or talk[0])[:7] for talk in job.conversations}

    runs = [openings(make_job(name, seed)) for seed in range(-2, 5)]
    assert len(set().union(*runs)) == sum(map(len, runs))


def test_the_fastest_server_of_the_trial_takes_turns_with_ours(monkeypatch):
    ours, slow, fast = everyone = [Contestant() for _ in range(3)]
    seconds, order = dict(zip(everyone, [1, 4, 2], strict=True)), []
    monkeypatch.setattr(
        race, "drive", lambda who, _: order.append(who) or Outcome(seconds[who], 8, {})
    )
    flags, rounds = race.race(
        "1-stream",
        make_job,
        {"llamaloom": ours},
        {"-a": slow, "-b": fast},
        2,
        lambda: nullcontext({}),
    )
    assert flags == "-b"
    assert order[6:] == [fast, ours, ours, fast]
    assert [each.runs[race.PEER].rate for each in rounds] == [4, 4]
