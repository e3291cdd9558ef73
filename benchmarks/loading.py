"""How long a model takes to load, and its peak memory after one answer, on each kind of kernel."""

from __future__ import annotations

import json
import statistics
import subprocess
import sys

import click

from llamaloom.runtime.sources import resolve

_RUN = """
import json, os, sys, time
import llamaloom as ll
from benchmarks.worker import peak_memory
start = time.perf_counter()
with ll.LLM(sys.argv[1], kernels=sys.argv[2] == "True") as llm:
    seconds = time.perf_counter() - start
    llm.chat("Why is the sky blue?", max_tokens=1)
    print(json.dumps([seconds, time.perf_counter() - start, peak_memory(os.getpid())["peak_mib"]]))
"""


@click.command()
@click.argument("models", nargs=-1, required=True)
@click.option("--pairs", type=click.IntRange(min=1), default=5, help="[5]")
def main(models: tuple[str, ...], pairs: int) -> None:
    """Open an LLM in fresh processes, in turn, with the file in the system's cache."""
    click.echo("| Model | Load, s | To the first token, s | Peak MiB |\n|---|---|---|---|")
    for model in models:
        path = resolve(model)
        _run(path, kernels=False)
        runs = [(_run(path, kernels=True), _run(path, kernels=False)) for _ in range(pairs)]
        cells = []
        for index, form in enumerate((".2f", ".2f", ",.0f")):
            ours = statistics.median(pair[0][index] for pair in runs)
            ratio = statistics.median(mine[index] / stock[index] for mine, stock in runs)
            cells.append(f"{ours:{form}} ({ratio:.2f}x)")
        click.echo(f"| {model} | {' | '.join(cells)} |")


def _run(path: object, *, kernels: bool) -> list[float]:
    return json.loads(subprocess.check_output([sys.executable, "-c", _RUN, path, str(kernels)]))


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.loading")
