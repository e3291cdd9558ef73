"""`llamaloom doctor`: what this installation can use."""

from __future__ import annotations

import os
import platform
from importlib.metadata import version

import click

from llamaloom.cli.columns import echo_columns
from llamaloom.host.cpus import usable_cpus
from llamaloom.host.files import cache_root
from llamaloom.host.reservations import available_ram
from llamaloom.host.sizes import format_bytes
from llamaloom.kernels import bindings
from llamaloom.kernels.choice import Choice, choose
from llamaloom.kernels.positions import can_find_positions
from llamaloom.models.cache import cached_models
from llamaloom.native import devices
from llamaloom.native.library import gpu_problem


@click.command()
def command() -> None:
    """Show llama.cpp's version, CPU features, kernels, devices, usable threads and memory."""
    sizes = [model.size for model in cached_models()]
    rows = [
        ("llamaloom", version("llamaloom")),
        ("Python", f"{platform.python_version()} on {platform.platform()}"),
        ("Threads", f"{usable_cpus()} usable, of {os.cpu_count()} logical CPUs"),
        ("RAM", f"{format_bytes(available_ram())} available"),
        ("Cache", f"{cache_root()} ({format_bytes(sum(sizes))})"),
    ]
    try:
        rows += _engine_rows()
    finally:
        echo_columns(rows)


def _same_bits(kernels: Choice) -> str:
    if not kernels.kernels:
        return "no: llama.cpp's kernels round differently in each shape of batch"
    if devices.gpus():
        return "no: a GPU rounds differently in each shape of batch"
    if not can_find_positions():
        return "no: this build of llama.cpp does not export the positions of its KV cache"
    return "yes, wherever `llamaloom inspect` leaves nothing to llama.cpp's kernels"


def _engine_rows() -> list[tuple[str, str]]:
    kernels = choose()
    source = "bundled" if bindings.is_bundled() else f"in llama-cpp-python {bindings.version()}"
    rows = [
        ("Engine", f"llama.cpp {devices.engine_version()}, {source}"),
        ("CPU features", " ".join(devices.cpu_features()) or "none"),
        ("Kernels", str(kernels)),
        ("Same bits under load", _same_bits(kernels)),
    ]
    for device in devices.devices():
        # llama.cpp reports all of the host's RAM as free, whatever is in use.
        memory = f", {format_bytes(device.free)} of {format_bytes(device.total)} free"
        detail = memory if device.kind.endswith("gpu") else ""
        rows.append(("Device", f"{device.name}: {device.description}{detail}"))
    if not devices.gpus():
        problem = gpu_problem() or "there is no GPU, or llama.cpp was built without its backend"
        rows.append(("GPU", devices.missing_backend() or f"none: {problem}"))
    return rows
