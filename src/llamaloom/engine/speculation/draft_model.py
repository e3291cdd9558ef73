"""A smaller model that drafts for many generations at once, in batches of its own."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Hashable, Mapping, Sequence

from llamaloom.engine.backend import Backend
from llamaloom.engine.kv.checkpoints import Checkpoints
from llamaloom.engine.kv.memory import Memory
from llamaloom.engine.kv.tape import CacheKey, Tape
from llamaloom.engine.kv.trie import common_length
from llamaloom.engine.sampling.batched import Sampler
from llamaloom.engine.speculation.throttle import StepCosts
from llamaloom.native.batch import Span
from llamaloom.vocabulary import Logits

Decode = Callable[[Backend, Sequence[Span]], tuple[Logits | None, float]]
_CHECKPOINTS = Checkpoints(max_count=2)
_logger = logging.getLogger("llamaloom")


class DraftModel:
    """Drafts greedily while it is at least `confidence` sure.

    `weight` is its size as a share of the target's, which stands in for its cost until measured.
    """

    def __init__(
        self,
        backend: Backend,
        *,
        context_size: int,
        vocabulary_size: int,
        target_size: int,
        confidence: float,
        weight: float,
    ) -> None:
        self.memory = Memory(backend)
        self.context_size = context_size
        self.weight = weight
        self.costs = StepCosts()
        self.measured = False
        self._vocabulary_size = vocabulary_size
        self._target_size = target_size
        self._floor = math.log(confidence) if confidence else -math.inf
        self._sampler = Sampler()
        self._tapes: dict[Hashable, Tape] = {}

    def forget(self, owner: Hashable) -> None:
        """The owner has ended. Its state stays, for a later one with the same prefix."""
        self._tapes.pop(owner, None)
        self.memory.ceiling = self.memory.backend.pool_size

    def draft(
        self, wishes: Mapping[Hashable, tuple[Tape, int]], decode: Decode
    ) -> dict[Hashable, list[int]]:
        """For each owner, up to so many tokens that follow its tape; none if the model fails."""
        try:
            return self._draft(wishes, decode)
        except Exception as error:
            _logger.warning("The draft model failed, and drafts nothing in this step: %r.", error)
            # A failed batch leaves some of its rows in memory.
            for tape in list(self.memory.residents.values()):
                self.memory.release(tape)
            return {owner: [] for owner in wishes}

    def _draft(
        self, wishes: Mapping[Hashable, tuple[Tape, int]], decode: Decode
    ) -> dict[Hashable, list[int]]:
        drafts: dict[Hashable, list[int]] = {owner: [] for owner in wishes}
        active: dict[Hashable, Tape] = {}
        for owner, (target, _) in wishes.items():
            if max(target.tokens) < self._vocabulary_size and (
                tape := self._aligned(owner, target, active)
            ):
                active[owner] = tape
        while active and (rows := self._step(active, decode)) is not None:
            for owner, row in rows.items():
                token = int(row[: self._target_size].argmax())
                sure = math.isfinite(best := row[token]) and (
                    best - self._sampler.likeliest(row, 0)[0] >= self._floor
                )
                tape, draft = active.pop(owner), drafts[owner]
                if sure:
                    if not draft:
                        self.memory.checkpoint(tape)
                    draft.append(token)
                    tape.tokens.append(token)
                    if len(draft) < wishes[owner][1] and len(tape.tokens) <= self.context_size:
                        active[owner] = tape
        return drafts

    def _aligned(self, owner: Hashable, target: Tape, busy: Mapping[Hashable, Tape]) -> Tape | None:
        memory, tokens = self.memory, target.tokens
        tape = self._tapes.get(owner)
        if tape is None or tape.slot is None:
            if not (memory.has_slot or self._evict(busy)):
                return None
            key = CacheKey(salt=target.key.salt)
            tape = self._tapes[owner] = Tape(key=key, limits=_CHECKPOINTS)
            peers = [peer for peer in memory.residents.values() if peer.key == key]
            if peers:
                peer = max(peers, key=lambda peer: common_length(peer.tokens, tokens))
                memory.share(peer, tape, min(common_length(peer.tokens, tokens), len(tokens) - 1))
        else:
            memory.rewind(tape, min(common_length(tape.tokens, tokens), len(tokens) - 1))
        memory.attach(tape)
        tape.tokens = list(tokens)
        return tape

    def _step(
        self, active: Mapping[Hashable, Tape], decode: Decode
    ) -> dict[Hashable, Logits] | None:
        memory, room = self.memory, self.memory.backend.batch_size
        while not memory.reserve(min(room, sum(tape.pending for tape in active.values()))):
            if not self._evict(active):
                return None
        spans, owners = [], []
        for owner, tape in sorted(active.items(), key=lambda item: item[1].slot or 0):
            if tape.slot is not None and (count := min(tape.pending, room)):
                start, end = tape.computed, tape.computed + count
                outputs = [end - 1] if count == tape.pending else []
                spans.append(Span(tape.slot, start, tape.tokens[start:end], outputs))
                owners += [owner] * len(outputs)
                room -= count
        memory.sweep()
        rows, seconds = decode(memory.backend, spans)
        if rows is None:
            self._evict(active)
            return None
        for span in spans:
            memory.advance(memory.residents[span.slot], len(span.tokens))
        self.costs.observe(memory.backend.batch_size - room, seconds)
        self.measured = True
        return dict(zip(owners, rows, strict=True))

    def _evict(self, busy: Mapping[Hashable, Tape]) -> bool:
        owned = set(self._tapes.values())
        idle = set(self.memory.residents.values()).difference(busy.values())
        if idle:
            self.memory.release(min(idle, key=lambda tape: (tape in owned, tape.used_at)))
        return bool(idle)
