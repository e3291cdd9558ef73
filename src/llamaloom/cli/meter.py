"""A job's progress on stderr: rows done, their rate and the time left, then a summary."""

from __future__ import annotations

import sys
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import click

from llamaloom.cli.escapes import printable

_TERMINAL_SECONDS = 0.2
_LOG_SECONDS = 10.0
_RATE_SAMPLES = 150


class Meter:
    """Redraws one line on a terminal, and elsewhere adds a line every ten seconds."""

    def __init__(
        self,
        total: int | None,
        *,
        done: int = 0,
        failed: int = 0,
        quiet: bool = False,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._total = total
        self._earlier = self._done = done
        self._failed = failed
        self._cut_off = 0
        self._first_error = ""
        self._quiet = quiet
        self._clock = clock
        self._terminal = sys.stderr.isatty()
        self._began = clock()
        self._samples = deque([(self._began, done)], maxlen=_RATE_SAMPLES)
        self._width = 0

    def __enter__(self) -> Meter:
        if self._terminal:
            self._show(self._began)
        return self

    def __exit__(self, *_: object) -> None:
        if self._width:
            click.echo("\r" + " " * self._width + "\r", err=True, nl=False)

    @property
    def all_failed(self) -> bool:
        """Whether there are rows, this run's or earlier ones, and each has an error."""
        return 0 < self._failed == self._done

    def count(self, record: Mapping[str, Any]) -> None:
        """Count one finished row."""
        self._done += 1
        self._cut_off += record.get("finish_reason") == "length"
        if "error" in record:
            self._failed += 1
            self._first_error = self._first_error or f"Row {record['index']}: {record['error']}"
        now = self._clock()
        if now - self._samples[-1][0] >= (_TERMINAL_SECONDS if self._terminal else _LOG_SECONDS):
            self._samples.append((now, self._done))
            self._show(now)

    def summarise(self) -> None:
        """Say how the job ended. Failed rows are reported even when quiet."""
        seconds, fresh = self._clock() - self._began, self._done - self._earlier
        parts = [f"Finished {_rows(fresh)} in {_duration(seconds)}"]
        parts[0] += f" ({fresh / seconds:,.1f} rows/s)." if fresh and seconds else "."
        if self._earlier:
            parts.append(f"Kept {_rows(self._earlier)} from before.")
        if self._cut_off:
            parts.append(f"{_rows(self._cut_off)} reached the token limit.")
        if self._quiet:
            parts.clear()
        if self._failed:
            parts.append(f"{_rows(self._failed)} failed. {self._first_error}")
        if parts:
            click.echo(printable(" ".join(" ".join(parts).split())), err=True)

    def _show(self, now: float) -> None:
        if self._quiet:
            return
        parts = [
            _rows(self._done) if self._total is None else f"{self._done:,}/{self._total:,} rows"
        ]
        since, done_then = self._samples[0]
        if now > since:
            rate = (self._done - done_then) / (now - since)
            parts.append(f"{rate:,.1f} rows/s")
            if self._total is not None:
                parts.append(f"{_duration(max(0, self._total - self._done) / rate)} left")
        if self._failed:
            parts.append(f"{self._failed:,} failed")
        line = ", ".join(parts)
        if self._terminal:
            self._width = max(self._width, len(line))
            line = "\r" + line.ljust(self._width)
        click.echo(line, err=True, nl=not self._terminal)


def _rows(count: int) -> str:
    return f"{count:,} row{'' if count == 1 else 's'}"


def _duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f}s"
    hours, rest = divmod(round(seconds), 3600)
    return f"{hours}h {rest // 60:02}m" if hours else f"{rest // 60}m {rest % 60:02}s"
