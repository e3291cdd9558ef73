"""The benchmark's command line."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from benchmarks import chart, results, tables
from benchmarks.build import llama_server
from benchmarks.contestants import CONTESTANTS
from benchmarks.contestants.base import Setup
from benchmarks.jobs import JOBS
from benchmarks.rounds import measure
from benchmarks.worker import run_here
from llamaloom.errors import Error
from llamaloom.host.cpus import usable_cpus
from llamaloom.runtime.sources import resolve

_FILE = click.Path(dir_okay=False, path_type=Path)
_WHO = click.Choice(list(CONTESTANTS))
_OPTIONAL_PEERS = {"transformers": "transformers", "openvino": "openvino_genai"}
_EPILOG = "\b\nJobs: {}\n\n\b\nContestants:\n{}".format(
    ", ".join(JOBS), "\n".join(f"  {name:<23}{what}" for name, what in CONTESTANTS.items())
)


def _parse_options(_context: Any, _parameter: Any, pairs: tuple[str, ...]) -> dict[str, Any]:
    options = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not equals:
            raise click.BadParameter(f"{pair!r} is not NAME=VALUE.")
        try:
            options[name] = json.loads(value)
        except ValueError:
            options[name] = value
    return options


@click.command(epilog=_EPILOG)
@click.argument("jobs", nargs=-1, type=click.Choice(list(JOBS)), metavar="[JOB]...")
@click.option("--pairs", type=click.IntRange(min=1), default=5, help="Rounds. [5]")
@click.option(
    "--side-pairs",
    type=click.IntRange(min=0),
    default=1,
    help="Rounds of the slow side comparisons, unless --against names them. [1]",
)
@click.option("--seed", default=0, help="Selects the first round's text. [0]")
@click.option("--threads", type=click.IntRange(min=1), help="For every contestant. [all usable]")
@click.option("--against", multiple=True, type=_WHO, metavar="WHO", help="Peers. Repeatable.")
@click.option("--once", is_flag=True, help="One run of llamaloom in this process, to profile it.")
@click.option("--as", "who", type=_WHO, metavar="WHO", help="Run WHO in llamaloom's place.")
@click.option("--replies", is_flag=True, help="With --once, print what the model wrote.")
@click.option("--flags", help="llama-server's flags, in place of the tuned ones.")
@click.option(
    "--option",
    "options",
    multiple=True,
    metavar="NAME=JSON",
    callback=_parse_options,
    help="A keyword for the in-process LLM or Embedder. Repeatable.",
)
@click.option("--save", type=_FILE, help="Merge each round into this JSON file as it ends.")
@click.option("--show", type=_FILE, help="Run nothing; report the results in this file.")
@click.option("--table", type=_FILE, help="Write the report to this Markdown file too.")
@click.option("--chart", "chart_path", type=_FILE, help="Draw the ratios in this SVG file.")
def main(jobs: tuple[str, ...], **given: Any) -> None:
    """Run llamaloom and its peers in turn, and print how many times faster it is.

    Every run is a fresh process; loading and a short warm-up are not timed. "Tokens computed"
    leaves out rejected drafts. Peak memory is that of the process that holds the model.

    With --save, a pair replaces the saved pair of the same job, peer and seed, and the report
    covers the whole file. A change of machine, flags or options starts that job afresh.
    """
    try:
        failures: list[str] = []
        if given["show"]:
            measured = results.load(given["show"])
        elif given["once"]:
            for name in jobs or JOBS:
                _once(_setup(name, given), replies=given["replies"])
            return
        else:
            measured = _measure(list(dict.fromkeys(jobs or JOBS)), given, failures.append)
        shown = jobs if jobs and not given["save"] else JOBS
        measured = {name: measured[name] for name in shown if name in measured}
        report = tables.markdown(measured)
        click.echo(report)
        if given["table"]:
            given["table"].write_text(report + "\n", encoding="utf-8")
        if given["chart_path"]:
            given["chart_path"].write_text(chart.svg(measured), encoding="utf-8")
    except (OSError, RuntimeError, ValueError, Error) as error:
        raise click.ClickException(str(error)) from error
    if failures:
        sys.exit("\n".join(failures))


def _setup(name: str, given: dict[str, Any]) -> Setup:
    who = given["who"] or JOBS[name].subject
    if who not in JOBS[name].contestants:
        raise ValueError(f"{who} cannot do {name}. Name the jobs that it can do.")
    return Setup(
        job=name,
        contestant=who,
        model=str(resolve(JOBS[name].model)),
        threads=given["threads"] or usable_cpus(),
        seed=given["seed"],
        flags=given["flags"],
        options=given["options"],
    )


def _once(setup: Setup, *, replies: bool) -> None:
    run, texts = run_here(setup)
    for text in texts if replies else ():
        click.echo(repr(text))
    click.echo(
        f"{setup.job}, {setup.contestant}: {run.rate:.2f} {JOBS[setup.job].unit}/s "
        f"in {run.seconds:.2f} s; "
        + ", ".join(f"{name} {round(value, 3)}" for name, value in run.figures.items())
    )


def _measure(
    names: list[str], given: dict[str, Any], failed: Callable[[str], None]
) -> dict[str, results.JobResult]:
    path, measured = given["save"], {}
    if path:
        # Find out now, not after a round, that the results cannot be kept.
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists():
            results.load(path)
    for name in names:
        subject, peers = _setup(name, given), _peers(name, given)
        if given["against"] and not peers:
            click.echo(f"Leaving out {name}: none of those peers can do it.", err=True)
            continue
        if any(who.startswith("llama-server") for who in (subject.contestant, *peers)):
            llama_server()
        for result in measure(subject, given["pairs"], peers, failed=failed):
            measured[name] = result
            if path:
                results.save(path, name, result)
    return results.load(path) if path and path.exists() else measured


def _peers(name: str, given: dict[str, Any]) -> dict[str, int]:
    entry = JOBS[name]
    if given["against"]:
        peers = {who: given["pairs"] for who in given["against"] if who in entry.contestants}
    else:
        peers = dict.fromkeys(entry.peers, given["pairs"])
        peers |= dict.fromkeys(entry.side, given["side_pairs"])
    peers.pop(given["who"] or entry.subject, None)
    for who, module in _OPTIONAL_PEERS.items():
        if who in peers and find_spec(module) is None:
            click.echo(f"Leaving out {who}: {module} is not installed.", err=True)
            del peers[who]
    return peers


if __name__ == "__main__":
    main(prog_name="python -m benchmarks")
