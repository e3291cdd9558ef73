"""Finds a GPU's driver without llama.cpp, which sees only the GPUs that it was built for."""

from __future__ import annotations

import os
import shutil
from typing import NamedTuple

_NVIDIA, _AMD = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"


class Driver(NamedTuple):
    """Its maker, and the CMake option that builds llama.cpp for it."""

    maker: str
    option: str


def installed_driver() -> Driver | None:
    """The driver on this machine, unless the environment hides every GPU of its maker."""
    if shutil.which("nvidia-smi") and _named(_NVIDIA) != 0:
        return Driver("NVIDIA", "GGML_CUDA")
    if os.path.exists("/dev/kfd") and _named(_AMD) != 0:
        return Driver("AMD", "GGML_VULKAN")
    return None


def allowed_gpus() -> int | None:
    """How many GPUs the environment gives this process, as Ray and Slurm do; None if all."""
    return max((count for count in map(_named, (_NVIDIA, _AMD)) if count is not None), default=None)


def _named(variable: str) -> int | None:
    if (value := os.environ.get(variable)) is None:
        return None
    return 0 if value in ("", "-1") else len(value.split(","))
