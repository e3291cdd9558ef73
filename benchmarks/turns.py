"""llamaloom's ratio to a contestant that is too close for separate runs to tell.

Both do the same job at once, in turns of half a second while the other is stopped, and each is
charged for its own turns. Both then meet the same drift of the machine. It needs POSIX signals.

A step that is stopped looks slow to llamaloom's draft throttle, so a ratio is fair only if both
sides speculate or neither does.
"""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import asdict, replace
from pathlib import Path
from statistics import median

import click

from benchmarks import contestants
from benchmarks.contestants.base import Setup
from benchmarks.drive import drive, warm_up
from benchmarks.jobs import JOBS, make_job
from llamaloom.host.cpus import usable_cpus
from llamaloom.runtime.sources import resolve

_TURN_SECONDS = 0.5
_JOBS = [name for name, entry in JOBS.items() if entry.subject == "llamaloom"]


def overlap(start: float, end: float, turns: Iterable[tuple[float, float]]) -> float:
    """The seconds between `start` and `end` that lie in one of `turns`."""
    return sum(max(0.0, min(end, last) - max(start, first)) for first, last in turns)


def work(setup: Setup) -> None:
    """Load, wait for a line on stdin, do the job, and print when that began and ended."""
    job = make_job(setup.job, setup.seed)
    with closing(contestants.start(setup)) as contestant:
        warm_up(contestant, job)
        input("ready\n")
        start = time.time()
        outcome = drive(contestant, job)
    print(json.dumps([start, start + outcome.seconds]))


class _Runner:
    """A worker and any server that it starts, as one process group."""

    def __init__(self, setup: Setup) -> None:
        self._turns: list[tuple[float, float]] = []
        self.process = subprocess.Popen(
            [sys.executable, "-m", __spec__.name, "--work", json.dumps(asdict(setup))],
            cwd=Path(__file__).resolve().parents[1],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def prepare(self) -> None:
        self._read()
        self._signal(signal.SIGSTOP)
        print(file=self.process.stdin, flush=True)

    def take_turn(self) -> None:
        start = time.time()
        self._signal(signal.SIGCONT)
        time.sleep(_TURN_SECONDS)
        self._signal(signal.SIGSTOP)
        self._turns.append((start, time.time()))

    def seconds(self) -> float:
        return overlap(*json.loads(self._read()), self._turns)

    def close(self) -> None:
        with self.process:
            if self.process.poll() is None:
                self._signal(signal.SIGKILL)

    def _read(self) -> str:
        if not (line := self.process.stdout.readline()):
            raise click.ClickException("A worker failed; its error is above.")
        return line

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)


def ratio(setup: Setup, who: str) -> float:
    """The time that `who` takes over the time that the contestant of `setup` takes."""
    with closing(_Runner(setup)) as own, closing(_Runner(replace(setup, contestant=who))) as other:
        order = [other, own] if setup.seed % 2 else [own, other]
        for runner in order:
            runner.prepare()
        while busy := [runner for runner in order if runner.process.poll() is None]:
            for runner in busy:
                runner.take_turn()
        return other.seconds() / own.seconds()


@click.command(help=__doc__)
@click.argument("jobs", nargs=-1, type=click.Choice(_JOBS), metavar="[JOB]...")
@click.option(
    "--against",
    "who",
    type=click.Choice(list(contestants.CONTESTANTS)),
    default="llamaloom-http",
    metavar="WHO",
    help="Jobs that it cannot do are left out. [llamaloom-http]",
)
@click.option("--plain", is_flag=True, help="Run llamaloom with speculate=False.")
@click.option("--pairs", type=click.IntRange(min=1), default=5, help="Each has new text. [5]")
@click.option("--work", "given", hidden=True)
def main(jobs: tuple[str, ...], who: str, plain: bool, pairs: int, given: str | None) -> None:
    if given:
        work(Setup(**json.loads(given)))
        return
    own = "llamaloom-plain" if plain else "llamaloom"
    click.echo("| Job | Contestant | llamaloom's ratio (range; pairs) |\n| --- | --- | --- |")
    for name in (name for name in jobs or _JOBS if {own, who} <= JOBS[name].contestants):
        model = str(resolve(JOBS[name].model))
        setup = Setup(job=name, contestant=own, model=model, threads=usable_cpus(), seed=0)
        ratios = [ratio(replace(setup, seed=seed), who) for seed in range(pairs)]
        spread = f"{min(ratios):.3f} to {max(ratios):.3f}; {pairs}"
        click.echo(f"| {name} | {who} | **{median(ratios):.3f}x** ({spread}) |")


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.turns")
