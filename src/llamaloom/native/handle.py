"""A native pointer that is never freed while it is in use."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from llamaloom.errors import ClosedError, StateError


def check_process(pid: int, what: str) -> None:
    """Refuse to use, in a forked child, what process `pid` opened."""
    if pid != os.getpid():
        raise StateError(
            f"This {what} was opened before fork(), and its threads did not survive it.",
            remedy='Start workers with the "spawn" method and open the model in each.',
        )


def refuse_pickling(what: str) -> NoReturn:
    """Say why native memory cannot be sent to another process."""
    raise StateError(
        f"This {what} holds native memory and cannot be pickled or copied.",
        remedy='Start workers with the "spawn" method and open the model in each.',
    )


class Handle:
    """Counts the users of a pointer. `with handle as pointer:` is one use.

    `close` never waits: the last user frees the pointer. It takes no lock, which an interrupted
    user could leave held: a user signs in and then looks at `closed`, and `close` does the reverse.
    """

    def __init__(self, pointer: int, free: Callable[[int], object], what: str) -> None:
        self.pointer = pointer
        self.closed = False
        self._free = [free]
        self._what = what
        self._pid = os.getpid()
        self._users: list[None] = []

    def retain(self) -> int:
        """Keep the pointer valid until the matching `release`."""
        check_process(self._pid, self._what)
        self._users.append(None)
        if self.closed:
            self.release()
            raise ClosedError(f"The {self._what} is closed.")
        return self.pointer

    def release(self) -> None:
        """End one use."""
        self._users.pop()
        if self.closed:
            self.close()

    def close(self) -> None:
        """Refuse new users, and free the pointer once the present ones are done."""
        if self._pid != os.getpid():
            return
        self.closed = True
        if not self._users:
            # Of those who get here, one takes the function.
            with suppress(IndexError):
                self._free.pop()(self.pointer)

    def __enter__(self) -> int:
        return self.retain()

    def __exit__(self, *_: object) -> None:
        self.release()

    def __reduce__(self) -> NoReturn:
        refuse_pickling(self._what)
