"""Gives the bundled llama.cpp its backend for a GPU, if that works on this machine."""

from __future__ import annotations

import ctypes
import os

from llamaloom.host.gpu_drivers import allowed_gpus
from llamaloom.kernels.bindings import bundled_files, bundled_library
from llamaloom.kernels.ggml import ggml, start_backend

_VULKAN_DEVICES = "GGML_VK_VISIBLE_DEVICES"


def register_gpu_backend() -> str | None:
    """Register it, or else return why no GPU is used."""
    if bundled_files("ggml-vulkan"):
        return _register_vulkan()
    if bundled_files("ggml-metal"):
        return _register("Metal")
    return "this wheel has no backend for a GPU"


def _register_vulkan() -> str | None:
    """Vulkan numbers GPUs in its own way, so it cannot tell which ones a scheduler assigned."""
    named = os.environ.get(_VULKAN_DEVICES)
    allowed = allowed_gpus() if named is None else None
    if named == "" or allowed == 0:
        return "the environment hides every GPU"
    return _register("Vulkan", allowed)


def _register(name: str, allowed: int | None = None) -> str | None:
    try:
        backend = start_backend(bundled_library(f"ggml-{name.lower()}"))
    except OSError as error:
        return f"the {name} backend does not load ({error})"
    if not backend:
        return f"{name} has no driver that works"
    count = ggml("backend_reg_dev_count", backend, result=ctypes.c_size_t)
    if not count:
        return f"{name} finds no GPU"
    if allowed and count > allowed:
        return (
            f"the environment allows {allowed} of the {count} GPUs that {name} finds, "
            f"and {_VULKAN_DEVICES} does not say which"
        )
    ggml("backend_register", backend, result=None)
    return None
