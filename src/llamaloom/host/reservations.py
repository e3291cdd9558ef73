"""The memory that is free, less what loads in progress in this process are about to take."""

from __future__ import annotations

import os
import threading
from pathlib import Path

from llamaloom.errors import InsufficientMemoryError
from llamaloom.host import cgroups
from llamaloom.host.interrupts import held_interrupts
from llamaloom.host.sizes import format_bytes

# Reentrant, because the garbage collector can release a reservation inside the lock.
_lock = threading.RLock()
_held: set[Reservation] = set()


class Reservation:
    """Memory that is promised but that the system does not yet count as used."""

    def __init__(self, ram: int, vram: int) -> None:
        self.ram = ram
        self.vram = vram

    def release(self) -> None:
        """End the promise. It is safe to call this twice."""
        _held.discard(self)

    def __enter__(self) -> Reservation:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


def available_ram(*, root: Path = Path("/")) -> int:
    """The bytes that can be taken without swapping or passing a cgroup's limit.

    Mapped weights count as available, as all cached files do. `root` is where /proc and /sys are.
    """
    import psutil

    free = min(psutil.virtual_memory().available, cgroups.memory_headroom(root))
    return max(int(free) - sum(each.ram for each in _held.copy()), 0)


def available_vram(free: int) -> int:
    """What reservations leave of the `free` bytes that the GPUs report."""
    return max(free - sum(each.vram for each in _held.copy()), 0)


def reserve(
    what: str, *, ram: int, vram: int = 0, free_vram: int = 0, check: bool = True, remedy: str = ""
) -> Reservation:
    """Check that `what` fits and promise it the memory, in one step, until it is released."""
    with held_interrupts(), _lock:
        if check:
            _require(what, "RAM", ram, available_ram(), remedy)
            _require(what, "VRAM", vram, available_vram(free_vram), remedy)
        reservation = Reservation(ram, vram)
        _held.add(reservation)
    return reservation


def _require(what: str, kind: str, needed: int, available: int, remedy: str) -> None:
    if needed > available:
        raise InsufficientMemoryError(
            f"{what} needs about {format_bytes(needed)} of {kind}, but "
            f"{format_bytes(available)} is available.",
            remedy=remedy,
        )


def _start_afresh() -> None:
    global _lock
    _lock = threading.RLock()
    _held.clear()


# The threads that hold the lock or a reservation do not exist in a forked child.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
