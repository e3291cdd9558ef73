"""How long-running work on a model reports how far it has come."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

Stage = Literal["download", "import", "load", "adapter"]


@dataclass(frozen=True)
class Progress:
    """One report to an `on_progress` callback. An exception from the callback cancels the work.

    `total` is 0 while the amount is unknown, as when another process has the model's lock.
    Downloads and imports count bytes.
    """

    stage: Stage
    name: str
    done: int
    total: int

    @property
    def fraction(self) -> float:
        """The share that is done, from 0 to 1."""
        return min(self.done / self.total, 1.0) if self.total > 0 else 0.0


OnProgress = Callable[[Progress], None]
