"""Finds out whether fewer threads would be faster.

llama.cpp's threads wait for each other hundreds of times a step, so one that has to share its
core with other work holds up all the rest.
"""

from __future__ import annotations

_EVIDENCE = 3
_FIRST_PAUSE = 4
_LONGEST_PAUSE = 64
_GAIN = 0.9


class ThreadTuner:
    """Tries one thread fewer while the cores are contended, and one more while it runs short."""

    def __init__(self) -> None:
        self._withheld = 0
        self._wish = 0
        self._trial = 0
        self._last = (0, 0.0)
        self._contended = 0
        self._pause = _FIRST_PAUSE
        self._steps = 0
        self._upward = False

    def threads(self, granted: int, minimum: int, rows: int) -> int:
        """The threads for a step of `rows` rows, of those `granted`."""
        spare = max(0, granted - minimum)
        self._withheld = min(self._withheld, spare)
        # A trial may double a step's time, and says nothing unless the last step was like it.
        comparable = 0.8 * self._last[0] <= rows <= 1.25 * self._last[0]
        self._trial = self._wish if comparable and 0 <= self._withheld + self._wish <= spare else 0
        return granted - self._withheld - self._trial

    def observe(self, rows: int, seconds: float, contended: bool) -> None:
        """Count a step, and whether other work took a core during it."""
        self._contended = self._contended + 1 if contended else 0
        self._steps += 1
        if self._trial:
            self._judge(seconds / rows / (self._last[1] / self._last[0]))
        down = self._contended >= _EVIDENCE
        if self._steps < self._pause:
            self._wish = 0
        elif self._withheld and not (down and self._upward):
            self._wish = -1
        else:
            self._wish = int(down)
        self._last = (rows, max(seconds, 1e-9))

    def _judge(self, ratio: float) -> None:
        self._upward = self._trial < 0
        # A tie goes to more threads, since contention passes.
        if ratio < (1.0 if self._upward else _GAIN):
            self._withheld += self._trial
            self._pause = _FIRST_PAUSE
        else:
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        self._steps = self._trial = 0
