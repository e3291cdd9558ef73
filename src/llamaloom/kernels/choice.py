"""Decides whether our kernels or the stock ones run a model, and says why."""

from __future__ import annotations

import functools
import logging
import os
import threading
from ctypes import c_char_p
from dataclasses import dataclass

from llamaloom.errors import InputError
from llamaloom.kernels import bindings
from llamaloom.kernels.device import LIBRARY, Device, Kernels
from llamaloom.kernels.ggml import ggml
from llamaloom.kernels.selftest import first_failure

# The build whose private structs plug/engine.h declares. Built without git, it knows no commit.
_VERSIONS = (bindings.PINNED, "1.0.0")
_COMMITS = ("f5e6915", "unknown")
_VARIABLE = "LLAMALOOM_KERNELS"
_SWITCH = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}

_logger = logging.getLogger("llamaloom")
_lock = threading.Lock()


@dataclass(frozen=True)
class Choice:
    """Our kernels with the name of an instruction set, or else why the stock ones are used."""

    kernels: Kernels | None = None
    name: str = ""
    reason: str = ""

    def __str__(self) -> str:
        return f"llamaloom's, for {self.name}" if self.kernels else f"llama.cpp's: {self.reason}"


def choose(wanted: bool = True) -> Choice:
    """The kernels that a model loaded now would get."""
    if not wanted:
        return Choice(reason="ours were turned off")
    if not (found := installed()).kernels:
        return found
    with _lock:
        return _checked(found.kernels, found.name)


def installed() -> Choice:
    """As much of the choice as can be made without loading llama.cpp."""
    switch = os.environ.get(_VARIABLE, "").strip().lower() or "1"
    if switch not in _SWITCH:
        raise InputError(f"{_VARIABLE} must be 0 or 1, not {switch!r:.80}.")
    if not _SWITCH[switch]:
        return Choice(reason=f"{_VARIABLE} turns ours off")
    with _lock:
        return _opened()


@functools.cache
def _opened() -> Choice:
    if not LIBRARY.exists():
        return Choice(reason="ours were not built, which takes a C compiler and x86-64 or ARM")
    try:
        kernels = Kernels(LIBRARY)
    except (OSError, AttributeError) as error:
        return _mismatch(f"ours do not load ({error})")
    if not kernels.sets:
        return Choice(reason="this processor has neither AVX2 nor ARM's dot products")
    return Choice(kernels, kernels.sets[0])


@functools.cache
def _checked(kernels: Kernels, name: str) -> Choice:
    if problem := _other_build():
        return _mismatch(problem)
    if not kernels.bind():
        return _mismatch("this build of llama.cpp is not laid out as ours expect")
    if failure := first_failure(Device(kernels, name)):
        return _mismatch(f"ours, for {name}, failed their self-test on {failure}")
    return Choice(kernels, name)


def _other_build() -> str | None:
    version, commit = (ggml(name, result=c_char_p).decode() for name in ("version", "commit"))
    if (bindings.version(), version) == _VERSIONS and commit.startswith(_COMMITS):
        return None
    return (
        f"ours are for llama-cpp-python {_VERSIONS[0]} with ggml {_VERSIONS[1]} ({_COMMITS[0]}), "
        f"and this is {bindings.version()} with {version} ({commit})"
    )


def _mismatch(reason: str) -> Choice:
    _logger.warning("Using llama.cpp's kernels, which are slower: %s.", reason)
    return Choice(reason=reason)
