"""The GPU benchmark's command line."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import click

from benchmarks import contestants, results, tables
from benchmarks.contestants.base import Contestant, Setup
from benchmarks.gpu import card
from benchmarks.gpu.flags import candidates
from benchmarks.gpu.jobs import JOBS, make_job
from benchmarks.race import PEER, race
from llamaloom.host.cpus import usable_cpus
from llamaloom.models.inspection import read_gguf

_OURS = ("llamaloom", "llamaloom-http", "llamaloom-plain")


@click.command(epilog=f"Jobs: {', '.join(JOBS)}")
@click.argument("model", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("jobs", nargs=-1, type=click.Choice(list(JOBS)), metavar="[JOB]...")
@click.option("--pairs", type=click.IntRange(min=1), default=3, help="Rounds. [3]")
@click.option("--as", "names", multiple=True, type=click.Choice(_OURS), default=_OURS[:2])
@click.option("--save", type=click.Path(path_type=Path), help="Merge each job into this file.")
def main(model: Path, jobs: tuple[str, ...], names: tuple[str, ...], **given: Any) -> None:
    """Run llamaloom and llama-server in turn on the GGUF file MODEL.

    All contestants stay loaded, so the GPU must have room for five copies of the model, and for
    three more if it has an MTP head.
    """
    streams, measured = candidates(read_gguf(model)), {}
    with ExitStack() as stack, ThreadPoolExecutor() as pool:

        def start(who: str, flags: str | None = None) -> Contestant:
            threads = usable_cpus()
            setup = Setup(
                job="", contestant=who, model=str(model), threads=threads, seed=0, flags=flags
            )
            return stack.enter_context(closing(contestants.start(setup)))

        ours = dict(zip(names, pool.map(start, names), strict=True))
        servers = dict(zip(streams, pool.map(lambda one: start(PEER, one), streams), strict=True))
        for job in jobs or JOBS:
            needed = make_job(job, 0).in_flight
            able = {flags: one for flags, one in servers.items() if streams[flags] >= needed}
            flags, rounds = race(job, make_job, ours, able, given["pairs"], card.measured)
            setting = {"GPU": card.name(), "Model": model.name, "llama-server's flags": flags}
            unit = "records" if job == "extract" else "tokens"
            measured[job] = results.JobResult(unit, names[0], setting, rounds)
            if given["save"]:
                results.save(given["save"], f"{model.stem} {job}", measured[job])
    click.echo(tables.markdown(measured))


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.gpu")
