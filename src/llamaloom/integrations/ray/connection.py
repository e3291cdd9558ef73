"""Starts or joins a Ray cluster for a command, which keeps the terminal to itself."""

from __future__ import annotations

import contextlib
import logging
import os
import socket
import sys
from collections.abc import Iterator

from llamaloom.errors import InputError

LOCAL = "local"
_CONNECT_SECONDS = 10
_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_BACKEND_LOG_LEVEL": "fatal"}
# Despite its name, this holds on every system: Ray takes the loopback address, and seeks no other.
_PRIVATE = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@contextlib.contextmanager
def connected(address: str) -> Iterator[None]:
    """Ray, for the length of the block. `address` is "local", "auto" or a head's HOST:PORT."""
    if address not in (LOCAL, "auto"):
        _check_reachable(address)
    for name, value in {**_QUIET, **(_PRIVATE if address == LOCAL else {})}.items():
        os.environ.setdefault(name, value)
    # Ray reads those when it is first imported.
    import ray

    own = {"include_dashboard": False} if address == LOCAL else {}
    # Standard output may be the job's output. Ray reports deaths there, up to its shutdown.
    with contextlib.redirect_stdout(sys.stderr), contextlib.ExitStack() as stack:
        stack.callback(ray.shutdown)
        try:
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **own)
        except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            raise ConnectionError(f"Cannot use Ray at {address!r}: {error}") from error
        yield


def _check_reachable(address: str) -> None:
    """Ray itself tries a dead address for many minutes."""
    host, _, port = address.rpartition(":")
    if "://" in address:
        raise InputError(
            f"Ray Data cannot run through {address}. Run the command on a node of the cluster "
            "with --ray auto, or submit it with `ray job submit`."
        )
    if not host or not (port.isascii() and port.isdigit() and 0 < int(port[:6]) < 1 << 16):
        raise InputError(f"--ray takes local, auto or the head's HOST:PORT, not {address!r:.80}.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise ConnectionError(
            f"No Ray answers at {address} ({error}). Check the address, or use --ray local."
        ) from error
