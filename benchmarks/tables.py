"""Results as Markdown."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, median

from benchmarks.contestants import CONTESTANTS
from benchmarks.results import JobResult, Run

_CHECKS = {
    "valid": "valid {:.1%}",
    "accuracy": "accuracy {:.1%}",
    "repetition": "repeated text {:.0%}",
    "mean_logprob": "mean log-probability {:.2f}",
    "neighbour_cosine": "neighbours' cosine {:.4f}",
    "busy_share": "device busy {:.0%}",
}
_LATENCIES = {
    "first_median_ms": "First token, median",
    "first_p99_ms": "First token, p99",
    "first_long_ms": "First token, long prompt",
    "gap_median_ms": "Gap, median",
    "gap_p99_ms": "Gap, p99",
    "gap_max_ms": "Gap, longest",
}


def markdown(results: Mapping[str, JobResult]) -> str:
    """The table of rates, the table of latencies, and what they were measured on."""
    rates = {name: job for name, job in results.items() if name != "latency"}
    parts = [_rates(rates)] if rates else []
    if "latency" in results:
        parts.append(_latencies(results["latency"]))
    return "\n\n".join([*parts, _settings(results)])


def _rates(results: Mapping[str, JobResult]) -> str:
    rows = []
    for name, job in results.items():
        for who in _everyone(job):
            first, runs = who == job.subject, job.runs(who)
            rows.append(
                [
                    name if first else "",
                    who,
                    f"{median(run.rate for run in runs):,.2f} {job.unit}/s",
                    "" if first else _speedup(job, who),
                    _middle(runs, "peak_mib", "{:,.0f} MiB"),
                    _middle(runs, "computed_tokens", "{:,.0f}"),
                    _middle(runs, "decode_share", "{:.1%}"),
                    _checks(runs),
                ]
            )
    heads = ["Job", "Contestant", "Rate", "llamaloom's ratio (range; pairs)", "Peak memory"]
    return _table([*heads, "Tokens computed", "In decode", "Output"], rows)


def _speedup(job: JobResult, peer: str) -> str:
    spread = job.ratio(peer)
    return f"**{spread.median:.2f}x** ({spread.low:.2f} to {spread.high:.2f}; {spread.count})"


def _everyone(job: JobResult) -> list[str]:
    known = list(CONTESTANTS)
    return [job.subject, *sorted(job.peers, key=known.index)]


def _checks(runs: Sequence[Run]) -> str:
    # Means, because a median would hide one round's invalid output.
    return ", ".join(
        form.format(fmean(run.figures[name] for run in runs))
        for name, form in _CHECKS.items()
        if name in runs[0].figures
    )


def _latencies(job: JobResult) -> str:
    columns = {who: job.runs(who) for who in _everyone(job)}
    rows = [
        [label, *(_middle(runs, name, "{:,.0f} ms") for runs in columns.values())]
        for name, label in _LATENCIES.items()
    ]
    times = (f"{median(run.seconds for run in runs):.1f} s" for runs in columns.values())
    return _table(["Latency", *columns], [*rows, ["Whole job", *times]])


def _settings(results: Mapping[str, JobResult]) -> str:
    jobs_by_line: dict[str, list[str]] = {}
    for name, job in results.items():
        revisions = ", ".join(dict.fromkeys(each.revision for each in job.rounds))
        for label, value in {**job.setting, "Revision": revisions}.items():
            jobs_by_line.setdefault(f"{label}: {value}", []).append(name)
    return "\n".join(
        f"- {line}" + ("" if len(names) == len(results) else f" ({', '.join(names)})")
        for line, names in sorted(jobs_by_line.items(), key=lambda item: item[0].split(":")[0])
    )


def _middle(runs: Sequence[Run], name: str, form: str) -> str:
    values = [run.figures[name] for run in runs if name in run.figures]
    return form.format(median(values)) if values else ""


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [heads, ["---"] * len(heads), *rows])
