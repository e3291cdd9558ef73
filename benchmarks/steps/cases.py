"""The steps, and the least work that each takes."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from benchmarks.steps.runners import BATCH
from llamaloom.models.inspection import GGUFInfo
from llamaloom.models.layers import read_layers, setting
from llamaloom.native.batch import Span


@dataclass(frozen=True)
class Step:
    """`rows` for each of `sequences`, which hold `shared` cells together and `own` cells each."""

    rows: int = 1
    sequences: int = 1
    shared: int = 0
    own: int = 64

    def prepare(self, runner: Any, repeats: int) -> None:
        """Fill a new context, with room to take the step so many times without undoing it.

        Sequences take their cells in turn, as they do when they generate.
        """
        cells = self.shared + self.sequences * (self.own + self.rows * repeats)
        runner.open(cells + -cells % 256 + BATCH, self.sequences)
        for start in range(0, self.shared, BATCH):
            runner.decode([_span(0, start, min(BATCH, self.shared - start), 1)])
        for slot in range(1, self.sequences if self.shared else 0):
            runner.copy(0, slot)
        size = BATCH if self.sequences == 1 else 4
        for done in range(0, self.own, size):
            count = min(size, self.own - done)
            runner.decode([_span(s, self.shared + done, count, 1) for s in range(self.sequences)])

    def spans(self, taken: int) -> list[Span]:
        """The step itself, after so many that were not undone."""
        start, outputs = self.shared + self.own + taken * self.rows, self._outputs
        return [_span(slot, start, self.rows, outputs) for slot in range(self.sequences)]

    def least_bytes(self, info: GGUFInfo) -> float:
        """Each weight and cell read once, and each recurrent state read and written once.

        Rows are taken to pick their experts at random.
        """
        layers = read_layers(info)
        cell = 2 * sum(layer.keys + layer.values for layer in layers)
        states = 2 * 4 * self.sequences * sum(layer.state for layer in layers)
        unread = info.tensor("token_embd.weight").bytes if info.tensor("output.weight") else 0
        idle = (1 - _share_of_experts(info)) ** (self.rows * self.sequences)
        unread += idle * sum(t.bytes for t in info.tensors if "_exps" in t.name)
        return info.size - unread + states + cell * (self.shared + self.sequences * self.own)

    def least_products(self, info: GGUFInfo) -> float:
        """Those of the matrices alone. Only rows with logits go through the last feed-forward."""
        last = f"blk.{setting(info, 'block_count') - 1}.ffn"
        layers = sum(
            math.prod(t.shape)
            * (_share_of_experts(info) if "_exps" in t.name else 1)
            * (self._outputs if t.name.startswith(last) else self.rows)
            for t in info.tensors
            if t.name.startswith("blk.")
        )
        head = math.prod(info.tensor("token_embd.weight").shape)
        return self.sequences * (layers + self._outputs * head)

    @property
    def _outputs(self) -> int:
        return self.rows if self.own else 1


STEPS = {
    "1 row": Step(),
    "2 rows": Step(2),
    "4 rows": Step(4),
    "16 rows": Step(16),
    "prompt of 512": Step(512, own=0),
    "16 sequences": Step(sequences=16, own=16),
    "16 behind 500 cells": Step(sequences=16, shared=500, own=16),
    "1 row at 4,000 cells": Step(own=4000),
}


def _share_of_experts(info: GGUFInfo) -> float:
    return setting(info, "expert_used_count") / max(setting(info, "expert_count"), 1)


def _span(slot: int, start: int, count: int, outputs: int) -> Span:
    tokens = [100 + (slot * 131 + at * 7919) % 20_000 for at in range(start, start + count)]
    return Span(slot, start, tokens, range(start + count - outputs, start + count))
