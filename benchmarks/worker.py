"""One run: load, warm up, do the job. Each gets a process of its own, and so a cold cache."""

from __future__ import annotations

import json
import re
import subprocess
import sys
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

from benchmarks import contestants
from benchmarks.contestants.base import Setup
from benchmarks.drive import drive, warm_up
from benchmarks.jobs import make_job
from benchmarks.results import Run


def run_here(setup: Setup) -> tuple[Run, list[str]]:
    """Run in this process. Returns the figures and the replies."""
    job = make_job(setup.job, setup.seed)
    with closing(contestants.start(setup)) as contestant:
        warm_up(contestant, job)
        before = contestant.counters()
        outcome = drive(contestant, job)
        counted = {name: total - before[name] for name, total in contestant.counters().items()}
        figures = {**outcome.figures, **counted, **peak_memory(contestant.pid)}
    if "decode_seconds" in figures:
        figures["decode_share"] = figures.pop("decode_seconds") / outcome.seconds
    if "rows" in figures:
        figures.setdefault("computed_tokens", figures["rows"])
    return Run(outcome.seconds, outcome.work, figures), outcome.replies


def run_apart(setup: Setup) -> Run:
    """Run in a fresh process."""
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.worker", json.dumps(asdict(setup))],
        cwd=Path(__file__).resolve().parents[1],
        capture_output=True,
        text=True,
    )
    if done.returncode != 0:
        raise RuntimeError(
            f"{setup.contestant} failed on {setup.job} with status {done.returncode}:\n"
            + done.stderr[-3000:]
        )
    return Run(**json.loads(done.stdout.splitlines()[-1]))


def peak_memory(pid: int) -> dict[str, float]:
    """The most that was ever resident, mapped weights included. Only Linux keeps this mark."""
    status = Path(f"/proc/{pid}/status")
    mark = re.search(r"VmHWM:\s*(\d+) kB", status.read_text()) if status.exists() else None
    return {"peak_mib": int(mark[1]) / 1024} if mark else {}


if __name__ == "__main__":
    print(json.dumps(asdict(run_here(Setup(**json.loads(sys.argv[1])))[0])))
