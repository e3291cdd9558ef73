"""Progress bars for downloads, imports and loads."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

from llamaloom.host.sizes import format_bytes
from llamaloom.models.progress import OnProgress, Progress

if TYPE_CHECKING:
    import rich.progress

_VERBS = {"download": "Downloading", "import": "Importing", "load": "Loading", "adapter": "Loading"}


@contextmanager
def progress_bars(*, delay: float = 0.7) -> Iterator[OnProgress]:
    """Yield an `on_progress` callback that draws on stderr.

    A step that ends within `delay` seconds shows nothing. A terminal gets a bar, which is erased
    when its step ends; anything else gets one line for each download or import.
    """
    display = _Display(delay)
    try:
        yield display.update
    finally:
        display.erase()


class _Display:
    def __init__(self, delay: float) -> None:
        self._delay = delay
        self._label = ""
        self._began = 0.0
        self._announced: set[str] = set()
        self._bar: rich.progress.Progress | None = None

    def update(self, progress: Progress) -> None:
        counts_bytes = progress.stage in ("download", "import")
        label = f"{_VERBS[progress.stage]} {progress.name}"
        if counts_bytes and not progress.total:
            label = f"Waiting for another process to fetch {progress.name}"
        if label != self._label:
            self.erase()
            self._label, self._began = label, time.monotonic()
        if progress.fraction == 1:
            self.erase()
        elif time.monotonic() - self._began < self._delay:
            return
        elif sys.stderr.isatty():
            self._draw(progress, format_bytes(progress.total) if counts_bytes else "")
        elif counts_bytes and label not in self._announced:
            self._announced.add(label)
            click.echo(label, err=True)

    def erase(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def _draw(self, progress: Progress, size: str) -> None:
        if self._bar is None:
            self._bar = _new_bar()
            self._bar.add_task(self._label, total=None, completed=progress.done, size="")
            self._bar.start()
        (task,) = self._bar.task_ids
        size = size if progress.total else ""
        self._bar.update(task, completed=progress.done, total=progress.total or None, size=size)


def _new_bar() -> rich.progress.Progress:
    from rich import console, progress

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.fields[size]}"),
        progress.TimeRemainingColumn(compact=True),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
