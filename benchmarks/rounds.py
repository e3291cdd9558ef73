"""Runs a job's contestants in turn, round after round."""

from __future__ import annotations

import platform
import re
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from benchmarks.contestants.base import Setup
from benchmarks.flags import SERVER_FLAGS
from benchmarks.jobs import JOBS
from benchmarks.results import JobResult, Round, Run
from benchmarks.worker import run_apart
from tests.support.engine_source import engine_version


def turn_order(subject: str, peers: Sequence[str], seed: int) -> list[str]:
    """The subject runs between its first two peers, and every other round runs backwards."""
    order = [*peers[:1], subject, *peers[1:]]
    return order[::-1] if seed % 2 else order


def measure(
    subject: Setup,
    rounds: int,
    peers: Mapping[str, int],
    *,
    failed: Callable[[str], None],
    run: Callable[[Setup], Run] = run_apart,
) -> Iterator[JobResult]:
    """Yield the result so far after each round. Each round has the text of the next seed.

    `peers` says how many of the rounds each takes part in. A peer that fails is left out from
    then on, and the job ends if the subject fails.
    """
    unit, peers, done = JOBS[subject.job].unit, dict(peers), []
    setting = _setting(subject, [subject.contestant, *peers])
    for index in range(rounds):
        seed, runs = subject.seed + index, {}
        present = [who for who, share in peers.items() if index < share]
        for who in turn_order(subject.contestant, present, seed):
            try:
                runs[who] = run(replace(subject, contestant=who, seed=seed))
            except RuntimeError as error:
                _say(f"{subject.job}: {who} failed")
                failed(str(error))
                if who == subject.contestant:
                    return
                del peers[who]
            else:
                _say(
                    f"{subject.job} {index + 1}/{rounds} {who}: "
                    f"{runs[who].rate:.2f} {unit}/s in {runs[who].seconds:.1f} s"
                )
        done.append(Round(seed, revision(), runs))
        yield JobResult(unit, subject.contestant, setting, list(done))


def _setting(setup: Setup, contestants: Sequence[str]) -> dict[str, str]:
    setting = {
        "Machine": f"{_processor()}, {setup.threads} threads",
        "Engine": f"llama.cpp of llama-cpp-python {engine_version()}",
        "Model": JOBS[setup.job].model,
        "llamaloom's options": f"`{setup.options}`" if setup.options else "none",
    }
    if "llama-server" in contestants:
        flags = SERVER_FLAGS[setup.job] if setup.flags is None else setup.flags
        setting["llama-server's flags"] = f"`{flags}`"
    return setting


def revision() -> str:
    """The commit that is checked out."""
    with suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "-C", Path(__file__).parent, "rev-parse", "--short", "HEAD"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    return "unknown"


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    name = re.search(r"model name\s*: (.+)", text)
    vectors = [level.upper() for level in ("avx512f", "avx2") if f" {level} " in text]
    return " with ".join([name[1] if name else platform.machine(), *vectors[:1]])


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
