"""The text that comes on standard input."""

from __future__ import annotations

import errno
import io
import os
import select
import stat
import sys
import threading
from collections.abc import Iterator
from typing import cast

from llamaloom.bulk.readers.text_lines import read_pieces, read_text, whole_lines
from llamaloom.cli.notes import Notes
from llamaloom.errors import InputError

PATIENCE_SECONDS = 2.0
"""How long stdin may take before the user is told what the wait is for."""


def piped_text(encoding: str | None, *, needed: bool) -> str:
    """All of stdin. A pipe or a file is always waited for, and a socket only if it is `needed`."""
    # Node and ssh give their children a socket, which stays open even if nothing is to come.
    is_optional = not needed and stat.S_ISSOCK(_mode())
    if is_optional and not select.select([sys.stdin], [], [], PATIENCE_SECONDS)[0]:
        Notes()("Nothing has come on stdin, so it is left out. Pass --stdin to wait for it.")
        return ""
    waiting = "Waiting for stdin to end. Pass --no-stdin to leave it out."
    timer = threading.Timer(PATIENCE_SECONDS, Notes(), [waiting])
    try:
        timer.start()
        data = sys.stdin.buffer.read()
    except OSError as error:
        # nohup leaves a stdin that cannot be read.
        if error.errno != errno.EBADF:
            raise
        return ""
    finally:
        timer.cancel()
    return read_text(io.BytesIO(data), name="stdin", encoding=encoding, note=Notes())


def piped_lines(encoding: str | None) -> Iterator[str]:
    """The lines of stdin, each as soon as it has come."""
    stream = cast(io.BufferedIOBase, sys.stdin.buffer)
    for line in whole_lines(read_pieces(stream, name="stdin", encoding=encoding, note=Notes())):
        if line.fault:
            raise InputError(line.fault)
        yield line.text


def is_redirected() -> bool:
    """Whether stdin is something other than a terminal."""
    return sys.stdin is not None and not sys.stdin.isatty()


def is_partly_read() -> bool:
    """Whether stdin is a file that another program is reading, as a shell's loop does."""
    return stat.S_ISREG(_mode()) and sys.stdin.buffer.tell() > 0


def _mode() -> int:
    try:
        return os.fstat(sys.stdin.fileno()).st_mode
    except OSError:
        return 0
