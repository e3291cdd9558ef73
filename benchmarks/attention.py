"""One layer's attention at 32,000 cells, which would take a whole model minutes to fill."""

from __future__ import annotations

import statistics
import timeit

import click
import numpy as np

from llamaloom.host.cpus import usable_cpus
from llamaloom.kernels.choice import choose
from llamaloom.kernels.device import Device
from llamaloom.kernels.graph import Graph
from llamaloom.kernels.selftest import attend

_CELLS, _HEADS, _KV_HEADS, _SIZE = 32_000, 32, 8, 128


def _masks() -> dict[str, np.ndarray]:
    behind = np.ones((16, _CELLS), bool)
    behind[:, -512:] = np.tile(np.eye(16, dtype=bool), 32)
    return {
        "1 row": np.ones((1, _CELLS), bool),
        "16 sequences behind one prefix": behind,
        "128 rows of a prompt": np.tri(128, _CELLS, _CELLS - 128, bool),
    }


@click.command()
@click.option("--rounds", type=click.IntRange(min=1), default=5, help="[5]")
def main(rounds: int) -> None:
    """Time an 8B model's shape of attention, on our kernels and the stock ones in turn."""
    choice, random, threads = choose(), np.random.default_rng(0), usable_cpus()
    if not choice.kernels:
        raise click.ClickException(f"The kernels are {choice}.")
    cells = random.standard_normal((2, _CELLS, _KV_HEADS, _SIZE), np.float32).astype(np.float16)
    click.echo("| Rows | Ours, ms | Stock |\n|---|---|---|")
    for name, seen in _masks().items():
        queries = random.standard_normal((len(seen), _HEADS, _SIZE), np.float32)
        given = (queries, *cells, np.where(seen, 0, -np.inf).astype(np.float16), _SIZE**-0.5)
        device = Device(choice.kernels, choice.name)
        with Graph(device, threads) as ours, Graph(None, threads) as stock:
            runs = [graph.runner(attend(graph, *given)) for graph in (ours, stock)]
            pairs = [[timeit.timeit(run, number=1) for run in runs] for _ in range(rounds + 1)][1:]
        seconds = statistics.median(mine for mine, _ in pairs)
        ratio = statistics.median(theirs / mine for mine, theirs in pairs)
        click.echo(f"| {name} | {seconds * 1000:,.1f} | {ratio:.2f}x |")


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.attention")
