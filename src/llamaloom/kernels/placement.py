"""Puts a model that is about to load on our kernels."""

from __future__ import annotations

import ctypes
from contextlib import ExitStack
from typing import Any

from llamaloom.errors import InsufficientMemoryError
from llamaloom.host.cpus import usable_cpus
from llamaloom.host.reservations import reserve
from llamaloom.kernels.device import Device, Kernels, is_packed
from llamaloom.models.inspection import GGUFInfo

# Mapped weights need not fit in memory, but a packed copy must.
_PACKED_SHARE = 0.85
_MAPPED, _LOCKED = 1, 2
_SPLIT_BY_LAYER = 1


def place(params: Any, kernels: Kernels, name: str, info: GGUFInfo, load: ExitStack) -> Device:
    """Change llama.cpp's parameters for the model to use a new device, and return that.

    The memory for a packed copy of mapped weights stays reserved until `load` ends.
    """
    lock = bool(params.load_mode & _LOCKED)
    if lock:
        # A lock on the mapping would hold the file's pages beside their packed copy.
        params.load_mode = _LOCKED
    mapped = params.load_mode == _MAPPED
    pack = True
    if mapped:
        try:
            load.enter_context(reserve("A packed copy", ram=room_to_pack(info)))
        except InsufficientMemoryError:
            pack = False
    device = Device(
        kernels,
        name,
        threads=usable_cpus(),
        pack=pack,
        mapped=mapped,
        lock=lock,
        fixed_point=_is_encoder(info),
    )
    params.devices = ctypes.addressof(device.as_list)
    params.n_gpu_layers, params.split_mode, params.main_gpu = -1, _SPLIT_BY_LAYER, 0
    return device


def room_to_pack(info: GGUFInfo) -> int:
    """The RAM that must be available for mapped weights to get a packed copy."""
    return int(info.size / _PACKED_SHARE)


def shares_embeddings(info: GGUFInfo, name: str) -> bool:
    """Whether the output multiplies by the embeddings, which can then be held once, packed."""
    table = info.tensor("token_embd.weight")
    apart = _is_encoder(info) or info.tensor("output.weight")
    return bool(table and is_packed(table, name) and not apart)


def _is_encoder(info: GGUFInfo) -> bool:
    return info.get("attention.causal") is False
