"""Builds llama-server from the source of the pinned llama.cpp, with the same options."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

from filelock import FileLock

from tests.support.engine_source import dev_cache, engine_source, engine_version

# The first three are what pip uses for the engine. The rest keep the build off the network.
OPTIONS = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DGGML_NATIVE=ON",
    "-DBUILD_SHARED_LIBS=ON",
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_BUILD_UI=OFF",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
)


def llama_server() -> Path:
    """The llama-server program, compiled on first use."""
    # pip reads the same variable for the engine, as in CMAKE_ARGS=-DGGML_CUDA=on.
    options = shlex.split(os.environ.get("CMAKE_ARGS", ""))
    variant = f"-{zlib.crc32(repr(options).encode()):08x}" if options else ""
    folder = dev_cache() / f"llama-server-{engine_version()}{variant}"
    program = folder / "bin" / "llama-server"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "build.lock"):
        if not program.exists():
            _compile(folder, options)
    return program


def _compile(folder: Path, options: list[str]) -> None:
    if shutil.which("cmake") is None:
        raise RuntimeError("Building llama-server needs cmake. Run `pip install cmake`.")
    log = folder / "build.log"
    print(f"Building llama-server once; this takes minutes. See {log}", file=sys.stderr)
    steps = (
        ["-S", engine_source(), "-B", folder, *OPTIONS, *options],
        ["--build", folder, "--target", "llama-server", "--parallel", str(os.cpu_count() or 1)],
    )
    with log.open("w") as output:
        for step in steps:
            if subprocess.run(["cmake", *step], stdout=output, stderr=output).returncode != 0:
                raise RuntimeError(f"llama-server did not build. See {log}")
