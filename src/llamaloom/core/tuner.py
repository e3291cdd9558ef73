"""Finds out whether fewer threads would be faster.

The engine's threads wait for each other hundreds of times a step, so one that has to share its
core with other work holds up all the rest.
"""

from __future__ import annotations

_EVIDENCE = 3
_FIRST_PAUSE = 4
_LONGEST_PAUSE = 128
_GAIN = 0.9


class ThreadTuner:
    """Tries one thread fewer while the cores are contended, and one more while it runs short."""

    def __init__(self) -> None:
        self._withheld = 0
        self._trial = 0
        self._baseline: tuple[int, float] | None = None
        self._contended = 0
        self._pause = _FIRST_PAUSE
        self._steps = 0
        self._upward = False

    def threads(self, granted: int, minimum: int) -> int:
        """The threads for the next step, of those `granted`."""
        spare = max(0, granted - minimum)
        self._withheld = min(self._withheld, spare)
        if self._withheld + self._trial > spare:
            self._trial = 0
        return granted - self._withheld - self._trial

    def observe(self, rows: int, seconds: float, contended: bool) -> None:
        """Count a step, and whether other work took a core during it."""
        self._contended = self._contended + 1 if contended else 0
        self._steps += 1
        if self._trial:
            self._judge(rows, seconds)
        elif self._steps >= self._pause:
            down = self._contended >= _EVIDENCE
            self._upward = self._withheld > 0 and not (down and self._upward)
            self._trial = -1 if self._upward else int(down)
        self._baseline = (rows, seconds)

    def _judge(self, rows: int, seconds: float) -> None:
        trial, self._trial = self._trial, 0
        if self._baseline is None or not 0.8 <= rows / self._baseline[0] <= 1.25:
            return
        ratio = seconds / rows / (self._baseline[1] / self._baseline[0])
        # A tie goes to more threads, since contention passes.
        if ratio < (_GAIN if trial > 0 else 1.0):
            self._withheld += trial
            self._pause = _FIRST_PAUSE
        else:
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        self._steps = 0
