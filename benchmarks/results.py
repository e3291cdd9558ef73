"""Measurements, the ratios between them, and the JSON file that keeps them."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import median

FORMAT = 1


@dataclass(frozen=True)
class Run:
    """One contestant's pass over a job."""

    seconds: float
    work: int
    figures: dict[str, float] = field(default_factory=dict)

    @property
    def rate(self) -> float:
        """Units of work a second."""
        return self.work / self.seconds


@dataclass(frozen=True)
class Round:
    """Runs made back to back on the text of one seed, at one revision of this repository."""

    seed: int
    revision: str
    runs: dict[str, Run]


@dataclass(frozen=True)
class Spread:
    """The median and the extremes of `count` values."""

    median: float
    low: float
    high: float
    count: int


@dataclass(frozen=True)
class JobResult:
    """One job's rounds, oldest first. Each holds a run of the subject."""

    unit: str
    subject: str
    setting: dict[str, str]
    rounds: list[Round]

    @property
    def peers(self) -> list[str]:
        """Everyone whom the subject was compared with."""
        everyone = dict.fromkeys(who for each in self.rounds for who in each.runs)
        return [who for who in everyone if who != self.subject]

    def runs(self, who: str) -> list[Run]:
        """A contestant's latest run on each seed."""
        return list(
            {each.seed: each.runs[who] for each in self.rounds if who in each.runs}.values()
        )

    def ratio(self, peer: str) -> Spread:
        """How many times faster the subject was. Ratios stay within rounds, so drift cancels."""
        ratios = [
            each.runs[self.subject].rate / each.runs[peer].rate
            for each in self.rounds
            if peer in each.runs
        ]
        return Spread(median(ratios), min(ratios), max(ratios), len(ratios))


def merge(old: JobResult, new: JobResult) -> JobResult:
    """A new pair replaces the old pair of the same peer and seed; the other old pairs stay.

    Results of another subject or setting do not compare, so none of those stay.
    """
    if old.subject != new.subject or any(
        old.setting.get(name, value) != value for name, value in new.setting.items()
    ):
        return new
    redone = {(who, each.seed) for each in new.rounds for who in each.runs}
    kept = []
    for each in old.rounds:
        left = {who for who in each.runs if (who, each.seed) not in redone}
        if left:
            runs = {who: run for who, run in each.runs.items() if who in left | {old.subject}}
            kept.append(replace(each, runs=runs))
    return replace(new, setting=old.setting | new.setting, rounds=kept + new.rounds)


def load(path: Path) -> dict[str, JobResult]:
    """The results in a file, by job."""
    try:
        stored = json.loads(path.read_text(encoding="utf-8"))
    except ValueError:
        stored = None
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise ValueError(f"{path} does not hold benchmark results of format {FORMAT}.")
    return {
        name: JobResult(**{**job, "rounds": [_round(**each) for each in job["rounds"]]})
        for name, job in stored["jobs"].items()
    }


def save(path: Path, name: str, result: JobResult) -> None:
    """Merge one job's result into a file."""
    jobs = load(path) if path.exists() else {}
    jobs[name] = merge(jobs[name], result) if name in jobs else result
    stored = {"format": FORMAT, "jobs": {name: asdict(job) for name, job in jobs.items()}}
    draft = path.with_name(f"{path.name}.part")
    draft.write_text(json.dumps(stored, indent=1) + "\n", encoding="utf-8")
    draft.replace(path)


def _round(seed: int, revision: str, runs: dict[str, dict]) -> Round:
    return Round(seed, revision, {who: Run(**run) for who, run in runs.items()})
