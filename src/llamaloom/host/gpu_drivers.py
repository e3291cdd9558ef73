"""Finds a GPU's driver without llama.cpp, which sees only the GPUs that it was built for."""

from __future__ import annotations

import os
import shutil
from typing import NamedTuple


class Driver(NamedTuple):
    """Its maker, and the CMake option that builds llama.cpp for it."""

    maker: str
    option: str


def installed_driver() -> Driver | None:
    """The driver on this machine, unless the environment hides every GPU of its maker."""
    if shutil.which("nvidia-smi") and _visible("CUDA_VISIBLE_DEVICES"):
        return Driver("NVIDIA", "GGML_CUDA")
    if os.path.exists("/dev/kfd") and _visible("HIP_VISIBLE_DEVICES"):
        return Driver("AMD", "GGML_VULKAN")
    return None


def _visible(variable: str) -> bool:
    return os.environ.get(variable) not in ("", "-1")
