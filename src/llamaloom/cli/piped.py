"""The text that comes on standard input, which may be open and silent for ever."""

from __future__ import annotations

import io
import sys
import threading
import time

from llamaloom.bulk.decoding import read_text
from llamaloom.cli.notes import Notes

PATIENCE_SECONDS = 2.0
"""How long a pipe may stay silent, the model's load included, before it is taken to be unused."""


class PipedText:
    """Starts to listen when it is made, so that other work can go on meanwhile."""

    def __init__(self) -> None:
        self._deadline = time.monotonic() + PATIENCE_SECONDS
        self._first = b""
        self._listener = threading.Thread(target=self._listen, name="llamaloom-stdin", daemon=True)
        self._listener.start()

    def read(self, *, wait: bool) -> str:
        """All of the text. Without `wait`, nothing if its first byte is overdue."""
        self._listener.join(None if wait else max(0, self._deadline - time.monotonic()))
        if self._listener.is_alive():
            Notes()("Nothing has come on stdin, so it is left out. Pass --stdin to wait for it.")
            return ""
        data = self._first and self._first + sys.stdin.buffer.read()
        return read_text(io.BytesIO(data), name="stdin", note=Notes())

    def _listen(self) -> None:
        # A thread that waits in the buffered stream would hold its lock as Python exits.
        stream = getattr(sys.stdin.buffer, "raw", sys.stdin.buffer)
        try:
            self._first = stream.read(1) or b""
        except OSError:
            # nohup leaves a stdin that cannot be read.
            return


def is_redirected() -> bool:
    """Whether stdin is something other than a terminal."""
    return sys.stdin is not None and not sys.stdin.isatty()


def is_partly_read() -> bool:
    """Whether stdin is a file that another program is reading, as a shell's loop does."""
    return sys.stdin.buffer.seekable() and sys.stdin.buffer.tell() > 0
