"""Has the device pick each row's best logits, so that whole rows need not cross to the host."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from llamaloom.errors import ModelError
from llamaloom.native.base_context import Floats
from llamaloom.native.batch import Span
from llamaloom.native.library import library, quick

LENGTH = 128
# Copying fewer rows than this costs next to nothing.
_LEAST_ROWS = 8
_FIRST_PATIENCE, _MOST_PATIENCE = 32, 4096


class Shortlists:
    """A top-k sampler on every slot, or on none.

    Each change rebuilds llama.cpp's scheduler. So they go on only after a run of batches that they
    would have suited, and that run must be twice as long each time that they had to come off.
    """

    def __init__(self, slots: int, has_room: Callable[[], bool]) -> None:
        self.attached = False
        self._api = library()
        self._slots = slots
        self._has_room = has_room
        self._chains: list[Any] = []
        self._run = 0
        self._patience = _FIRST_PATIENCE

    def prepare(self, context: int, spans: Sequence[Span]) -> None:
        """Put them on or take them off, for a batch of `spans`."""
        asking = [span for span in spans if span.outputs]
        # llama.cpp builds a sampler for a fixed number of rows a slot, which is one.
        if not all(len(span.outputs) == 1 and 0 < span.best <= LENGTH for span in asking):
            self._run = 0
            if self.attached:
                self._detach(context)
        elif not self.attached and len(asking) >= _LEAST_ROWS:
            self._run += 1
            if self._run >= self._patience:
                self._run = 0
                if self._has_room():
                    self._attach(context)

    def read(self, context: int, spans: Sequence[Span]) -> tuple[list[list[int]], Floats]:
        """For each output of the batch, its best ids in rising order, and their logits."""
        firsts = accumulate((len(span.tokens) for span in spans), initial=0)
        rows = [
            first + position - span.start
            for span, first in zip(spans, firsts, strict=False)
            for position in span.outputs
        ]
        ids = np.empty((len(rows), LENGTH), np.int32)
        logits = np.empty_like(ids, np.float32)
        for index, row in enumerate(rows):
            for name, found in (("candidates", ids), ("logits", logits)):
                if quick(f"llama_get_sampled_{name}_count_ith")(context, row) != LENGTH:
                    raise ModelError("The device did not give the best logits of a row.")
                values = quick(f"llama_get_sampled_{name}_ith")(context, row)
                ctypes.memmove(found[index].ctypes.data, values, found[index].nbytes)
        order = ids.argsort()
        return np.take_along_axis(ids, order, 1).tolist(), np.take_along_axis(logits, order, 1)

    def free(self) -> None:
        """Free the samplers, which no context may use any more."""
        self.attached, self._run = False, 0
        while self._chains:
            self._api.llama_sampler_free(self._chains.pop())

    def _attach(self, context: int) -> None:
        api = self._api
        # A chain that is attached a second time aborts the process.
        self.free()
        self.attached = True
        for slot in range(self._slots):
            chain = api.llama_sampler_chain_init(api.llama_sampler_chain_default_params())
            self._chains.append(chain)
            api.llama_sampler_chain_add(chain, api.llama_sampler_init_top_k(LENGTH))
            if not api.llama_set_sampler(context, slot, chain):
                self._detach(context)
                return

    def _detach(self, context: int) -> None:
        self.attached, self._patience = False, min(2 * self._patience, _MOST_PATIENCE)
        for slot in range(self._slots):
            self._api.llama_set_sampler(context, slot, None)
