"""llama.cpp's version, what it was compiled for, and the devices that it can use."""

from __future__ import annotations

import ctypes
import functools
import platform
import re
from dataclasses import dataclass
from typing import Any

from llamaloom.host.gpu_drivers import installed_driver
from llamaloom.host.reservations import Reservation, available_ram, reserve
from llamaloom.kernels.bindings import BUNDLE, PINNED
from llamaloom.kernels.ggml import function
from llamaloom.native.library import gpu_problem, library

_KINDS = {0: "cpu", 1: "gpu", 2: "integrated gpu", 3: "accelerator"}
_CPU_BACKENDS = (b"CPU", b"BLAS")
# These backends take memory for kernels and scratch as they compute, and abort if there is none.
_SCRATCH = dict.fromkeys(("CUDA", "MUSA", "ROCm", "Vulkan"), 512 << 20)
_POINTER, _SIZE = ctypes.c_void_p, ctypes.c_size_t
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "dev_count": (_SIZE,),
    "dev_get": (_POINTER, _SIZE),
    "dev_name": (ctypes.c_char_p, _POINTER),
    "dev_description": (ctypes.c_char_p, _POINTER),
    "dev_type": (ctypes.c_int, _POINTER),
    "dev_memory": (None, _POINTER, ctypes.POINTER(_SIZE), ctypes.POINTER(_SIZE)),
    "dev_backend_reg": (_POINTER, _POINTER),
    "reg_count": (_SIZE,),
    "reg_get": (_POINTER, _SIZE),
    "reg_name": (ctypes.c_char_p, _POINTER),
}


@dataclass(frozen=True)
class Device:
    """A device and its memory in bytes. `backend` is a name such as CPU, CUDA or Vulkan."""

    name: str
    description: str
    kind: str
    backend: str
    free: int
    total: int


def devices() -> list[Device]:
    """Every device that llama.cpp sees, with the memory that is free now."""
    return [_device(_ggml("dev_get")(index)) for index in range(_ggml("dev_count")())]


def gpus() -> list[Device]:
    """The devices that get a model's layers: integrated GPUs only where there is no other."""
    found = [device for device in devices() if not _is_intel_macs(device)]
    discrete = [device for device in found if device.kind == "gpu"]
    return discrete or [device for device in found if device.kind == "integrated gpu"]


def _is_intel_macs(device: Device) -> bool:
    """Metal lists a GPU on every Mac, but has matrix products and attention only for Apple's chips.

    Under Rosetta, such a chip runs x86-64 code too.
    """
    is_apple_chip = platform.machine() != "x86_64" or device.description.startswith("Apple M")
    return device.backend == "MTL" and not is_apple_chip


def free_vram() -> int:
    """The bytes of `gpus()` together that may be planned on; 0 with no GPU."""
    free = sum(max(device.free - _SCRATCH.get(device.backend, 0), 0) for device in gpus())
    return min(free, _set_aside() + available_ram()) if shares_ram() else free


def shares_ram() -> bool:
    """Whether `gpus()` are integrated. llama.cpp then reads weights, and does not map them."""
    return any(device.kind == "integrated gpu" for device in gpus())


def reserve_memory(what: str, *, ram: int, vram: int, check: bool, remedy: str = "") -> Reservation:
    """`reserve`, for what may lie on the GPUs. An integrated GPU's share counts as RAM too."""
    if vram and shares_ram():
        ram += max(vram - _set_aside(), 0)
    return reserve(what, ram=ram, vram=vram, free_vram=free_vram(), check=check, remedy=remedy)


def _set_aside() -> int:
    """What integrated GPUs have free beyond all of the system's RAM. The firmware gave it them."""
    import psutil

    return max(sum(device.free for device in gpus()) - int(psutil.virtual_memory().total), 0)


def uses_vulkan() -> bool:
    """Whether any of `gpus()` is driven through Vulkan."""
    return any(device.backend == "Vulkan" for device in gpus())


def missing_backend() -> str | None:
    """If the machine has a GPU's driver and llama.cpp has no backend for a GPU, what to do."""
    backends = (_ggml("reg_get")(index) for index in range(_ggml("reg_count")()))
    if any(_ggml("reg_name")(backend) not in _CPU_BACKENDS for backend in backends):
        return None
    if not (driver := installed_driver()):
        return None
    problem = gpu_problem()
    remedy = (
        f'CMAKE_ARGS="-D{driver.option}=on" pip install --force-reinstall --no-cache-dir '
        f"llama-cpp-python=={PINNED}"
    )
    if BUNDLE.is_dir() and not problem:
        remedy = "pip uninstall llama-cpp-python"
    return (
        f"This machine has {driver.maker}'s GPU driver, but "
        f"{problem or 'llama.cpp was built for the CPU alone'}. To use the GPU, run: {remedy}"
    )


def engine_version() -> str:
    """The version of llama.cpp."""
    version: bytes = library().llama_version()
    return version.decode()


@functools.cache
def cpu_features() -> tuple[str, ...]:
    """The instruction sets and options that llama.cpp's CPU code was compiled with."""
    return _cpu_features(library().llama_print_system_info().decode(errors="replace"))


def _cpu_features(report: str) -> tuple[str, ...]:
    # The report reads "CUDA : ARCHS = 890 | CPU : AVX2 = 1 | SVE_CNT = 32 | ".
    parts = re.split(r"(\w+) : ", report)
    section = dict(zip(parts[1::2], parts[2::2], strict=True)).get("CPU", "")
    pairs = re.findall(r"(\w+) = (\S+)", section)
    return tuple(key if value == "1" else f"{key}={value}" for key, value in pairs if value != "0")


def _device(pointer: int) -> Device:
    def text(function: str, of: int = pointer) -> str:
        return str((_ggml(function)(of) or b"").decode(errors="replace").strip())

    free, total = _SIZE(), _SIZE()
    _ggml("dev_memory")(pointer, ctypes.byref(free), ctypes.byref(total))
    registry = _ggml("dev_backend_reg")(pointer)
    return Device(
        name=text("dev_name"),
        description=text("dev_description"),
        kind=_KINDS.get(_ggml("dev_type")(pointer), "other"),
        backend=text("reg_name", registry) if registry else "",
        free=free.value,
        total=total.value,
    )


def _ggml(name: str) -> Any:
    library()
    return function(f"ggml_backend_{name}", *_SIGNATURES[name])
