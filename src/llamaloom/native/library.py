"""Loads llama.cpp once, and sends its log to `logging`."""

from __future__ import annotations

import atexit
import ctypes
import functools
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from llamaloom.host.interrupts import held_interrupts
from llamaloom.kernels.bindings import bindings, is_bundled
from llamaloom.kernels.ggml import address, function
from llamaloom.native.gpu_backend import register_gpu_backend

_ERROR, _CONTINUED = 4, 5
# llama.cpp's warnings are routine (a full pool, a padded size), and its errors come back as
# exceptions, so neither is worth a line on the user's terminal by default.
_LEVELS = {3: logging.INFO, _ERROR: logging.INFO}
_SOFT_PAUSE = 1

_logger = logging.getLogger("llamaloom.native")
_lock = threading.Lock()
_thread = threading.local()
_callbacks: list[object] = []


def library() -> Any:
    """llama.cpp's C bindings, ready for use."""
    if _load.cache_info().currsize:
        return _load().api
    with held_interrupts(), _lock:
        return _load().api


def gpu_problem() -> str | None:
    """Why the bundled llama.cpp uses no GPU. None if it does, or if another build is in use."""
    library()
    return _load().gpu_problem


class _Loaded(NamedTuple):
    api: Any
    gpu_problem: str | None


@functools.cache
def _load() -> _Loaded:
    api = bindings()
    _route_log(api, api.llama_log_set)
    problem = register_gpu_backend() if is_bundled() else None
    api.llama_backend_init()
    return _Loaded(api, problem)


def log_through(set_log: Callable[..., object]) -> None:
    """Send the log of another of llama.cpp's libraries the same way."""
    _route_log(library(), set_log)


def _route_log(api: Any, set_log: Callable[..., object]) -> None:
    callback = api.llama_log_callback(_log)
    _callbacks.append(callback)
    set_log(callback, None)
    # Native destructors may log after the interpreter has gone. With no callback llama.cpp would
    # print to stderr, so it gets a function of its own that ignores its arguments.
    silence = api.llama_log_callback(address("llama_max_devices"))
    atexit.register(set_log, silence, None)


@functools.cache
def quick(name: str) -> Any:
    """A binding that keeps the GIL, for calls of a few microseconds.

    Beside a busy Python thread, each release of the GIL costs a wait of 5 ms to get it back.
    """
    binding = getattr(library(), name)
    return ctypes.PYFUNCTYPE(binding.restype, *binding.argtypes)(address(name) or 0)


def release_helpers() -> None:
    """End the OpenMP threads that this thread's batches ran on. The next batch starts new ones.

    While GNU OpenMP counts more threads than CPUs, even idle ones, those at work sleep at every
    barrier instead of spinning. Other runtimes pause the whole process, so they are left alone.
    """
    is_loaded = _load.cache_info().currsize
    if is_loaded and address("omp_pause_resource_all") and not address("__kmpc_fork_call"):
        function("omp_pause_resource_all", None, ctypes.c_int)(_SOFT_PAUSE)


@contextmanager
def captured_errors() -> Iterator[list[str]]:
    """Collect the errors that llama.cpp logs on this thread: its calls return no reason."""
    outer = getattr(_thread, "errors", None)
    errors: list[str] = []
    _thread.errors = errors
    try:
        with held_interrupts():
            yield errors
    finally:
        _thread.errors = outer


def _log(level: int, text: bytes | None, _: object) -> None:
    if level == _CONTINUED:
        level = getattr(_thread, "level", 0)
    _thread.level = level
    line = (text or b"").decode(errors="replace").strip()
    if not line:
        return
    if level == _ERROR and (errors := getattr(_thread, "errors", None)) is not None:
        errors.append(line)
    _logger.log(_LEVELS.get(level, logging.DEBUG), "%s", line)
