"""Finds llama.cpp's symbols, and calls ggml, whose functions the bindings do not declare."""

from __future__ import annotations

import ctypes
import functools
import sys
from contextlib import suppress
from ctypes import c_float, c_int64, c_void_p
from typing import Any

from llamaloom.kernels.bindings import bindings, bundled_library, cpu_backend, is_bundled

# Windows looks for a name in one library only, so those that llama.cpp depends on are listed.
_DLLS = ("ggml.dll", "ggml-base.dll", "ggml-cpu.dll", "libstdc++-6.dll", "libc++.dll")


def address(symbol: str) -> int | None:
    """Where a function of llama.cpp or its libraries is, or None if it is not exported."""
    found = (getattr(each, symbol) for each in _libraries() if hasattr(each, symbol))
    return ctypes.cast(next(found, 0), c_void_p).value


@functools.cache
def function(symbol: str, result: Any, *arguments: Any) -> Any:
    """The function at `address(symbol)`, with these types. It takes more arguments unchecked."""
    if (found := address(symbol)) is None:
        raise AttributeError(f"llama.cpp has no function {symbol}")
    return ctypes.CFUNCTYPE(result, *arguments)(found)


def ggml(name: str, *arguments: Any, result: Any = c_void_p) -> Any:
    """Call a function. A Python int is passed in 64 bits, as a pointer or a size is."""
    given = (
        c_float(a) if isinstance(a, float) else c_int64(a) if isinstance(a, int) else a
        for a in arguments
    )
    return function(name if name.startswith("dequantize") else f"ggml_{name}", result)(*given)


def start_backend(library: ctypes.CDLL) -> c_void_p:
    """The backend in a bundled library, ready to be registered. It is null if it cannot start."""
    library.ggml_backend_init.restype = c_void_p
    return c_void_p(library.ggml_backend_init())


@functools.cache
def _libraries() -> list[ctypes.CDLL]:
    libraries = [bindings()._lib]
    if is_bundled():
        registry, cpu = bundled_library("ggml"), cpu_backend()
        # With no backend registered, llama.cpp would load any that lies in the working directory.
        registry.ggml_backend_register(start_backend(cpu))
        return [*libraries, registry, bundled_library("ggml-base"), cpu]
    for name in _DLLS if sys.platform == "win32" else ():
        # A bare name gives the DLL that is loaded already.
        with suppress(FileNotFoundError):
            libraries.append(ctypes.CDLL(name))
    return libraries
