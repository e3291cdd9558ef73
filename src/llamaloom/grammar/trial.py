"""Checks a grammar in a child process, which unlike a thread can be stopped.

The child runs this file alone, so it imports nothing of llamaloom's.
"""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

# Work that has taken this long yields the processor to the models.
SLOW_SECONDS = 0.5
_NICE = 10
_READY = b"ready\n"
_POLL_SECONDS = 0.1


def faults_in(source: str, limits: Mapping[str, Any]) -> list[str]:
    """What llguidance has against `source`, found in this process."""
    from llguidance import LLMatcher, LLParserLimits

    return LLMatcher.validate_grammar_with_warnings(source, limits=LLParserLimits(**limits))[1]


def faults_in_child(
    source: str, limits: Mapping[str, Any], stack: int, seconds: float, check: Callable[[], None]
) -> list[str]:
    """`faults_in`, in a child that lives for `seconds` at most, or until `check` raises.

    Where Python is embedded or frozen there is none to start, and this process does the work.
    """
    job = json.dumps([source, limits, stack, seconds]).encode()
    output = b""
    if sys.executable and not hasattr(sys, "frozen"):
        with suppress(OSError):
            output = _run(job, check)
    if not output.startswith(_READY):
        return faults_in(source, limits)
    try:
        return list(json.loads(output.removeprefix(_READY)))
    except ValueError:
        return ["panic: the compiler ran out of memory or time"]


def give_way(thread: threading.Thread) -> None:
    """Lower the thread's priority. Only on Linux has it one of its own."""
    if sys.platform == "linux" and thread.native_id and thread.is_alive():
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, thread.native_id, _NICE)


def _run(job: bytes, check: Callable[[], None]) -> bytes:
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, __file__], **pipes, stderr=subprocess.DEVNULL) as child:
        try:
            assert child.stdin
            child.stdin.write(job)
            while True:
                with suppress(subprocess.TimeoutExpired):
                    return bytes(child.communicate(timeout=_POLL_SECONDS)[0])
                check()
        finally:
            child.kill()


def _main() -> None:
    import llguidance  # noqa: F401

    # The terminal's Ctrl-C is for the server, which lets its requests finish.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    source, limits, stack, seconds = json.load(sys.stdin.buffer)
    os.write(sys.stdout.fileno(), _READY)
    threading.stack_size(stack)
    thread = threading.Thread(
        target=lambda: print(json.dumps(faults_in(source, limits)), flush=True), daemon=True
    )
    thread.start()
    thread.join(SLOW_SECONDS)
    give_way(thread)
    thread.join(seconds)
    os._exit(0)


if __name__ == "__main__":
    _main()
