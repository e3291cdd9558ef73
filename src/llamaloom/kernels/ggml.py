"""Calls into ggml, llama.cpp's tensor library, whose functions the bindings do not declare."""

from __future__ import annotations

import functools
from ctypes import c_float, c_int64, c_void_p
from typing import Any


def library() -> Any:
    """llama.cpp's library, through which ggml's symbols are found too."""
    from llama_cpp import llama_cpp as bindings

    return bindings._lib


def ggml(name: str, *arguments: Any, result: Any = c_void_p) -> Any:
    """Call a function. A Python int is passed in 64 bits, as a pointer or a size is."""
    given = (
        c_float(a) if isinstance(a, float) else c_int64(a) if isinstance(a, int) else a
        for a in arguments
    )
    return _function(name, result)(*given)


@functools.cache
def _function(name: str, result: Any) -> Any:
    function = library()[name if name.startswith("dequantize") else f"ggml_{name}"]
    function.restype = result
    return function
