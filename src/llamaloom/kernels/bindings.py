"""Finds the llama.cpp to run: the user's own build of the pinned version, or the bundled one.

Only a release wheel has a bundle. It holds llama-cpp-python's bindings and llama.cpp's libraries,
under names that differ from theirs, so that one process can load both.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import importlib.util
from pathlib import Path
from typing import Any

from llamaloom.errors import Error

PINNED = "0.3.38"
BUNDLE = Path(__file__).parent / "bundle"


@functools.cache
def is_bundled() -> bool:
    """Whether the bundle is the llama.cpp in use."""
    return BUNDLE.is_dir() and installed_version() != PINNED


def installed_version() -> str | None:
    """The version of llama-cpp-python in this environment. Reading it loads no library."""
    if not importlib.util.find_spec("llama_cpp"):
        return None
    from importlib import metadata

    return next((each.version for each in metadata.distributions(name="llama-cpp-python")), None)


def version() -> str:
    """The version of llama-cpp-python that the bindings in use come from."""
    return PINNED if is_bundled() else str(importlib.import_module("llama_cpp").__version__)


def bindings(module: str = "llama_cpp") -> Any:
    """A module of the bindings, with its library loaded: `llama_cpp` or `mtmd_cpp`."""
    package = f"{__package__}.{BUNDLE.name}" if is_bundled() else "llama_cpp"
    try:
        return importlib.import_module(f"{package}.{module}")
    except (ImportError, OSError, RuntimeError, AttributeError) as error:
        project = "llamaloom" if is_bundled() else f"llama-cpp-python=={PINNED}"
        raise Error(f"llama.cpp does not load: {error}. Install {project} again.") from error


def bundled_files(name: str) -> list[Path]:
    """The files of the bundled libraries whose names match a pattern, such as `ggml-cpu-*`."""
    return sorted((BUNDLE / "lib").glob(f"*{name}-loom.*"))


def bundled_library(name: str, _folder: object = None) -> ctypes.CDLL:
    """Load one. The bundled bindings call this in place of their own search."""
    if not (found := bundled_files(name)):
        raise FileNotFoundError(f"the library {name} is missing from {BUNDLE}")
    return ctypes.CDLL(str(found[0]))


@functools.cache
def cpu_backend() -> ctypes.CDLL:
    """The bundled build of llama.cpp's CPU code that suits this processor best.

    Each build rates itself, and gives 0 if it needs instructions that the processor lacks.
    """
    builds = [ctypes.CDLL(str(path)) for path in bundled_files("ggml-cpu-*")]
    return max(builds, key=lambda build: int(build.ggml_backend_score()))
