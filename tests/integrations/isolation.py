"""Runs a command where the only network is loopback, and where none of its processes outlive it.

Ray probes outside addresses when it starts. To run anything else this way:

    python -m tests.integrations.isolation COMMAND...
"""

import functools
import os
import socket
import struct
import subprocess
import sys

import psutil

INSIDE = "LLAMALOOM_TEST_ISOLATED"
_UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
_SET_FLAGS, _UP = 0x8914, 1


def isolated(*command):
    """The arguments that run `command` in new namespaces."""
    return [*_UNSHARE, sys.executable, __file__, "--enter", *map(str, command)]


@functools.cache
def obstacle():
    """Why this machine cannot isolate a command, or None if it can."""
    try:
        done = subprocess.run(isolated("true"), capture_output=True, text=True, check=False)
    except OSError as error:
        return str(error)
    return (
        (done.stderr.strip().rpartition("\n")[2] or "unshare failed") if done.returncode else None
    )


def is_isolated():
    """Whether this process is in such a namespace."""
    up = [name for name, stats in psutil.net_if_stats().items() if stats.isup]
    return INSIDE in os.environ and up == ["lo"]


def _enter(command):
    import fcntl

    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    os.environ.update({INSIDE: "1", "RAY_USAGE_STATS_ENABLED": "0", "HF_HUB_OFFLINE": "1"})
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    os.environ.pop("RAY_ADDRESS", None)
    assert is_isolated(), "The new namespace has more than loopback."
    child = os.spawnvp(os.P_NOWAIT, command[0], command)
    # As process 1 it inherits the orphans, and the kernel ends all the rest when it exits.
    while (ended := os.wait())[0] != child:
        pass
    sys.exit(os.waitstatus_to_exitcode(ended[1]))


if __name__ == "__main__":
    if sys.argv[1] == "--enter":
        _enter(sys.argv[2:])
    os.execvp(_UNSHARE[0], isolated(*sys.argv[1:]))
