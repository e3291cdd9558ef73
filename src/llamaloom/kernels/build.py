"""Compiles the kernels. `pip install` runs this, and so does `python build.py` after a change.

It imports nothing of the package, since none of its dependencies are there during a build.
"""

from __future__ import annotations

import os
import platform
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

FOLDER = Path(__file__).parent
LIBRARY = FOLDER / "libloom.so"

AVX2 = ("-mavx2", "-mfma", "-mf16c", "-mpopcnt")
_AVX512 = (*AVX2, "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq")
SETS: Mapping[str, Sequence[str]] = {
    "avx2": AVX2,
    "avx2_vnni": (*AVX2, "-mavxvnni"),
    "avx512": _AVX512,
    "avx512_vnni": (*_AVX512, "-mavx512vnni"),
}
# The source says where a product is fused, so that each size of tile rounds alike.
_FLAGS = ("-std=gnu11", "-O3", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-pthread")
STRICT = ("-Wall", "-Wextra", "-Wshadow", "-Wno-unused-parameter", "-Werror")


class BuildError(Exception):
    """The kernels cannot be built here."""


def build(
    target: Path = LIBRARY, flags: Sequence[str] = (), sets: Mapping[str, Sequence[str]] = SETS
) -> None:
    """Write the library. Unless warnings are errors, a set too new for the compiler is left out."""
    if platform.machine().lower() not in ("x86_64", "amd64") or sys.platform == "win32":
        raise BuildError("they are written for x86-64 processors, on Linux and macOS")
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:

        def compiled(source: Path, own: Sequence[str]) -> Path:
            output = Path(scratch, source.stem + ".o")
            _run([*flags, *own, "-c", source, "-o", output])
            return output

        exports = FOLDER / "plug" / "exports.c"
        loops = {
            name: pool.submit(compiled, FOLDER / "sets" / f"{name}.c", own)
            for name, own in sets.items()
        }
        plug = [pool.submit(compiled, c, AVX2) for c in exports.parent.glob("*.c") if c != exports]
        plug += [pool.submit(compiled, c, AVX2) for c in FOLDER.glob("sampling/*.c")]
        built = {
            name: job.result()
            for name, job in loops.items()
            if name == "avx2" or "-Werror" in flags or not job.exception()
        }
        objects = [*built.values(), *(job.result() for job in plug)]
        objects.append(compiled(exports, [f"-DWITH_{name}" for name in built]))
        # A process that has the old library loaded keeps it.
        unfinished = target.with_name(f"{target.name}.{os.getpid()}")
        _run([*flags, "-shared", *objects, "-lm", "-o", unfinished])
        unfinished.replace(target)


def _run(arguments: Sequence[str | Path]) -> None:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    try:
        done = subprocess.run([*compiler, *_FLAGS, *arguments], capture_output=True, text=True)
    except OSError as error:
        raise BuildError(f"the C compiler {compiler[0]} did not start: {error}") from error
    if done.returncode:
        raise BuildError(f"the C compiler failed:\n{done.stderr[-4000:]}")


if __name__ == "__main__":
    build(flags=(*STRICT, *sys.argv[1:]))
