"""The command line of the benchmark of steps."""

from __future__ import annotations

import statistics
import time
from typing import Any

import click

from benchmarks.jobs import GENERATOR
from benchmarks.steps.cases import STEPS, Step
from benchmarks.steps.limits import Limits
from benchmarks.steps.runners import Ik, Native
from llamaloom.host.cpus import usable_cpus
from llamaloom.models.inspection import read_gguf
from llamaloom.runtime.sources import resolve

# OpenMP's threads spin for a while after their last step, and would slow the next contestant.
_SETTLE_SECONDS = 0.05
_TURN_SECONDS = 0.25


@click.command(epilog="\b\nSteps:\n" + "\n".join(STEPS))
@click.argument("names", nargs=-1, type=click.Choice(list(STEPS)), metavar="[STEP]...")
@click.option("-m", "--model", default=GENERATOR, help="A dense model with plain attention.")
@click.option("--rounds", type=click.IntRange(min=1), default=5, help="[5]")
@click.option("--threads", type=click.IntRange(min=1), help="[all usable]")
@click.option(
    "--against",
    type=click.Choice(["stock", "ik", "none"]),
    multiple=True,
    default=["stock", "ik"],
    help="Repeatable. [stock and ik]",
)
def main(
    names: tuple[str, ...], model: str, rounds: int, threads: int | None, against: tuple[str, ...]
) -> None:
    """Time single steps in turn, and print each peer's time as a ratio to ours.

    A ratio is the median over rounds. ik_llama.cpp runs with and without its repacking, and the
    faster counts. The shares are those of the least work that the step takes.
    """
    path, threads = resolve(model), threads or usable_cpus()
    info, limits = read_gguf(path), Limits(threads)
    ours = Native(path, threads, kernels=True)
    peers: dict[str, list[Any]] = {}
    if "stock" in against:
        peers["Stock"] = [Native(path, threads, kernels=False)]
    if "ik" in against:
        peers["ik_llama.cpp"] = [Ik(path, threads, repack=repack) for repack in (False, True)]
    runners = [ours, *(runner for group in peers.values() for runner in group)]
    times = {}
    for name in names or STEPS:
        click.echo(f"Timing {name}", err=True)
        limits.measure()
        times[name] = _time_in_turn(STEPS[name], runners, rounds)

    click.echo(f"{model}, {threads} threads. Kernels: {ours.model.kernels}.")
    click.echo(f"Bandwidth {limits.bandwidth / 1e9:.1f} GB/s; ", nl=False)
    click.echo(f"int8 peak {limits.products / 1e9:.0f} billion products a second.\n")
    head = ["Step", "Ours, ms", *peers, "Of the bandwidth", "Of the int8 peak"]
    click.echo(f"| {' | '.join(head)} |\n|{'---|' * len(head)}")
    for name, taken in times.items():
        seconds, step = statistics.median(taken[ours]), STEPS[name]
        ratios = [
            min(statistics.median(map(float.__truediv__, taken[p], taken[ours])) for p in group)
            for group in peers.values()
        ]
        shares = (
            step.least_bytes(info) / limits.bandwidth,
            step.least_products(info) / limits.products,
        )
        cells = [f"{r:.2f}x" for r in ratios] + [f"{share / seconds:.0%}" for share in shares]
        click.echo(f"| {name} | {seconds * 1000:,.1f} | {' | '.join(cells)} |")


def _time_in_turn(step: Step, runners: list[Any], rounds: int) -> dict[Any, list[float]]:
    for runner in runners:
        step.prepare(runner)
    times: dict[Any, list[float]] = {runner: [] for runner in runners}
    for index in range(rounds):
        for runner in runners[:: -1 if index % 2 else 1]:
            time.sleep(_SETTLE_SECONDS)
            times[runner].append(_turn(step, runner))
    return times


def _turn(step: Step, runner: Any) -> float:
    spans, seconds = step.spans(), []
    while sum(seconds) < _TURN_SECONDS:
        start = time.perf_counter()
        runner.decode(spans)
        seconds.append(time.perf_counter() - start)
        for span in spans:
            runner.truncate(span.slot, span.start)
    return statistics.median(seconds)


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.steps")
