"""A GPU that computes on the CPU and has a fixed amount of memory. To give it to any command:

    python -m tests.support.stand_in_gpu pytest tests/api

It shows that the code for a GPU is right, and nothing about its speed.
"""

import ctypes
import hashlib
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from llamaloom.native.library import library
from tests.support.engine_source import dev_cache, engine_source

SOURCE = Path(__file__).with_suffix(".c")


def built():
    """The stand-in's library, compiled on first use."""
    ggml, engine = engine_source() / "ggml", Path(library()._lib._name).parent
    digest = hashlib.sha256(SOURCE.read_bytes() + f"{ggml} {engine}".encode()).hexdigest()
    target = dev_cache() / f"stand-in-gpu-{digest[:16]}.so"
    with FileLock(f"{target}.lock"):
        if not target.exists():
            flags = [f"-I{ggml}/include", f"-I{ggml}/src", f"-L{engine}", f"-Wl,-rpath,{engine}"]
            libraries = ["-lggml", "-lggml-base", "-lggml-cpu"]
            command = ["cc", "-O1", "-shared", "-fPIC", *flags, SOURCE, *libraries, "-o", target]
            subprocess.run(command, check=True)
    return target


@contextmanager
def plugged():
    """This process has the stand-in meanwhile. Gives a function that sets its memory, in bytes."""
    stand_in = ctypes.CDLL(built())
    stand_in.stand_in_plug()
    try:
        yield lambda size: stand_in.stand_in_resize(ctypes.c_size_t(size))
    finally:
        stand_in.stand_in_unplug()


if __name__ == "__main__":
    preloaded = {"LD_PRELOAD": str(built()), "LOOM_STAND_IN_GPU": "1"}
    os.execvpe(sys.argv[1], sys.argv[1:], os.environ | preloaded)
