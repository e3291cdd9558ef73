"""Checks that `llamaloom batch` costs the same per row, and no more memory, on a larger file.

    python -m benchmarks.batch_scaling [--rows 10000 100000]

The model is tiny, so that the job's own bookkeeping is most of what is measured.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from random import Random

from tests.support.tiny_models import write_model

TOLERANCE = 1.10


@dataclass(frozen=True)
class Cost:
    """One run of the command, from its start to its exit."""

    seconds: float
    cpu_seconds: float
    peak_mib: float


def measure(model: Path, rows: int, folder: Path) -> Cost:
    """Run a job of distinct rows in a process of its own, and check its output."""
    source, output, random = folder / f"{rows}.jsonl", folder / f"{rows}.out.jsonl", Random(0)
    with source.open("w") as file:
        for _ in range(rows):
            print(json.dumps({"text": f"{random.getrandbits(80):020x}"}), file=file)
    command = [sys.executable, "-m", "llamaloom", "batch", source, "-o", output, "-m", model]
    command += ["--prompt", "{text}", "--raw", "--max-tokens", "1", "--threads", "1", "--quiet"]
    began = time.perf_counter()
    child = subprocess.Popen(command)
    _, status, usage = os.wait4(child.pid, 0)
    seconds = time.perf_counter() - began
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        raise SystemExit(f"The job of {rows:,} rows ended with status {child.returncode}.")
    with output.open("rb") as lines:
        answered = sum(
            record["index"] == index and "text" in record
            for index, record in enumerate(map(json.loads, lines))
        )
    if answered != rows:
        raise SystemExit(f"Only {answered:,} of {rows:,} rows were answered.")
    peak_mib = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return Cost(seconds, usage.ru_utime + usage.ru_stime, peak_mib)


def main() -> None:
    """Print the table, and fail if any ratio is over the tolerance."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, nargs=2, default=[10_000, 100_000], metavar="N")
    sizes = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as scratch:
        model = write_model(Path(scratch) / "tiny.gguf")
        # Left in, start-up would make the smaller job look slower and so hide a slowdown.
        start = measure(model, 1, Path(scratch))
        costs = [measure(model, rows, Path(scratch)) for rows in sizes]
    table = [
        (
            1000 * (cost.seconds - start.seconds) / rows,
            1000 * (cost.cpu_seconds - start.cpu_seconds) / rows,
            cost.peak_mib,
        )
        for cost, rows in zip(costs, sizes, strict=True)
    ]
    ratios = [large / small for small, large in zip(*table, strict=True)]
    print("| Rows | ms per row | CPU ms per row | Peak memory, MiB |\n|---|---|---|---|")
    for name, values in zip([*map("{:,}".format, sizes), "Ratio"], [*table, ratios], strict=True):
        print(f"| {name} | {' | '.join(f'{value:.2f}' for value in values)} |")
    sys.exit(max(ratios) > TOLERANCE)


if __name__ == "__main__":
    main()
