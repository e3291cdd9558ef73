"""The command line of the model of ARM cores."""

from __future__ import annotations

import itertools
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import click

from benchmarks.arm.traces import assembly, cycles, growing, traced
from llamaloom.kernels.device import packed_types
from llamaloom.models.tensor_types import BY_NAME, PACKED_TYPES
from tests.support import arm
from tests.support.engine_source import engine_source

# Rows, width and depth, as operations.c takes them. More rows get less, to keep the traces short.
SHAPES = {
    "product": ((1, 32, 4096), (8, 32, 2048), (32, 32, 1024)),
    # llama.cpp has another loop from 64 rows on.
    "attention": ((1, 256, 128), (8, 64, 128), (64, 64, 64)),
}


class Level(NamedTuple):
    """Our set, QEMU's processor, what llama.cpp is compiled for, and the cores at this level."""

    set_name: str
    processor: str
    features: str
    cores: tuple[str, ...]


LEVELS = {
    "dotprod": Level("NEON", "neoverse-n1", "+dotprod", ("neoverse-n1", "apple-m1")),
    "i8mm": Level(
        "NEON i8mm",
        "max",
        "+dotprod+i8mm",
        ("neoverse-n2", "neoverse-v1", "neoverse-v2", "apple-m2"),
    ),
}


def compiled(name: str, folder: Path) -> Path:
    """operations.c, linked with our kernels and with a release build of ggml for that level."""
    options = (f"-DGGML_CPU_ARM_ARCH=armv8.2-a+fp16{LEVELS[name].features}",)
    ggml = arm.engine(f"ggml-{name}", ("-DCMAKE_BUILD_TYPE=Release", *options), ["ggml"])
    command = [arm.COMPILER, "-O1", "-D_GNU_SOURCE", f"-I{engine_source() / 'ggml/include'}"]
    command += [Path(__file__).with_name("operations.c"), arm.kernels(), f"-L{ggml}"]
    command += ["-lggml", "-lggml-base", "-lggml-cpu", f"-Wl,-rpath,{ggml}"]
    subprocess.run([*command, "-o", folder / name], check=True)
    return folder / name


def ratios(program: Path, level: Level, operation: str, kind: str) -> list[list[float]]:
    """llama.cpp's cycles over ours, for each core and each shape."""
    script = "".join(
        f"{who} {operation} {BY_NAME[kind].code} {rows} {width * times} {depth}\n"
        for rows, width, depth in SHAPES[operation]
        for who, times in itertools.product(("ours", "stock"), (1, 2))
    )
    runs = traced(program, level.processor, script)
    texts = [assembly(growing(smaller, next(runs))) for smaller in runs]
    pairs = list(zip(texts[::2], texts[1::2], strict=True))
    return [
        [cycles(stock, core) / cycles(ours, core) for ours, stock in pairs] for core in level.cores
    ]


@click.command()
@click.argument("kinds", nargs=-1, type=click.Choice(PACKED_TYPES), metavar="[TYPE]...")
@click.option("--level", "levels", multiple=True, type=click.Choice(list(LEVELS)), help="[both]")
def main(kinds: tuple[str, ...], levels: tuple[str, ...]) -> None:
    """Print llama.cpp's modelled cycles as a ratio to ours.

    Products have 1, 8 and 32 rows, and attention 1, 8 and 64. Each side computes one under QEMU,
    and llvm-mca is given the instructions that it executes for the matrix's columns or the cache's
    cells. That leaves out the graph and the rounding of the rows. The command fails if a set takes
    a type of matrix for which any ratio is below 1.
    """
    kinds = kinds or tuple(PACKED_TYPES)
    cases = [("product", kind) for kind in kinds]
    if "f16" in kinds:
        cases.append(("attention", "f16"))
    wrongly_taken = []
    for name in levels or LEVELS:
        level = LEVELS[name]
        click.echo(f"\n| Work | {' | '.join(level.cores)} |\n|---|{'---|' * len(level.cores)}")
        with tempfile.TemporaryDirectory() as folder:
            program = compiled(name, Path(folder))
            for operation, kind in cases:
                found = ratios(program, level, operation, kind)
                cells = (", ".join(f"{ratio:.2f}" for ratio in each) for each in found)
                click.echo(f"| {kind.upper()} {operation} | {' | '.join(cells)} |")
                taken = operation == "product" and kind in packed_types(level.set_name)
                if taken and min(map(min, found)) < 1:
                    wrongly_taken.append(f"{kind} on {level.set_name}")
    if wrongly_taken:
        raise click.ClickException(f"SLOWER_TYPES lacks {', '.join(wrongly_taken)}.")


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.arm")
