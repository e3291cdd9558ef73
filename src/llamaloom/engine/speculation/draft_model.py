"""A smaller model that drafts for many generations at once, in batches of its own."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping, Sequence

from llamaloom.engine.backend import Backend
from llamaloom.engine.kv.checkpoints import Checkpoints
from llamaloom.engine.kv.memory import Memory
from llamaloom.engine.kv.tape import CacheKey, Tape
from llamaloom.engine.kv.trie import common_length
from llamaloom.engine.runner import ModelRunner
from llamaloom.engine.sampling.batched import Sampler
from llamaloom.engine.speculation.proposer import Offer, Proposer, Request, Room
from llamaloom.engine.speculation.throttle import HitRates, StepCosts
from llamaloom.native.batch import Span
from llamaloom.vocabulary import Logits

_LONGEST_DRAFT = 12
# The chance that a token is accepted, until it has been observed.
_PRIOR = 0.7
_CHECKPOINTS = Checkpoints(max_count=2)
_logger = logging.getLogger("llamaloom")


class DraftModel(Proposer):
    """Drafts greedily while it is at least `confidence` sure.

    `weight` is its size as a share of the target's, which stands in for its cost until measured.
    """

    eager = True

    def __init__(
        self,
        backend: Backend,
        runner: ModelRunner,
        *,
        context_size: int,
        vocabulary_size: int,
        target_size: int,
        confidence: float,
        weight: float,
    ) -> None:
        self.memory = Memory(backend)
        self.context_size = context_size
        self._runner = runner
        self._weight = weight
        self._costs = StepCosts()
        self._measured = False
        self._rates = HitRates()
        self._vocabulary_size = vocabulary_size
        self._target_size = target_size
        self._floor = math.log(confidence) if confidence else -math.inf
        self._sampler = Sampler()
        self._tapes: dict[Request, Tape] = {}
        # The part of each request's last draft that is not yet accepted or refuted.
        self._unverified: dict[Request, list[int]] = {}

    def reset(self, request: Request) -> None:
        self._unverified.pop(request, None)

    def offer(self, request: Request, room: Room) -> Offer | None:
        if request.has_images or len(request.tape.tokens) > self.context_size:
            return None
        chance = self._rates.rate(request.style, _PRIOR)
        return Offer([chance**n for n in range(1, min(room.most, _LONGEST_DRAFT) + 1)])

    def seconds(self, lengths: Sequence[int], target: StepCosts) -> float:
        rows = len(lengths)
        step = self._costs.seconds(rows) if self._measured else target.seconds(rows) * self._weight
        return step * max(lengths)

    def propose(self, offers: Mapping[Request, Offer]) -> dict[Request, list[int]]:
        try:
            drafts = self._draft(offers)
        except Exception as error:
            _logger.warning("The draft model failed, and drafts nothing in this step: %r.", error)
            # A failed batch leaves some of its rows in memory.
            for tape in list(self.memory.residents.values()):
                self.memory.release(tape)
            drafts = {request: [] for request in offers}
        for request in offers:
            drafts[request] = request.usable(drafts[request])
            self._unverified[request] = list(drafts[request])
            # Time spent on an empty draft counts as a miss.
            if not drafts[request]:
                self._rates.observe(request.style, False)
        return drafts

    def observe(self, request: Request, token: int, forced: bool) -> None:
        if draft := self._unverified.get(request):
            hit = draft.pop(0) == token
            self._rates.observe(request.style, hit)
            if not hit:
                draft.clear()

    def forget(self, request: Request) -> None:
        # Its KV cache stays, for a later request with the same prefix.
        self._tapes.pop(request, None)
        self._unverified.pop(request, None)
        self.memory.ceiling = self.memory.backend.pool_size

    def close(self) -> None:
        self.memory.backend.close()

    def _draft(self, offers: Mapping[Request, Offer]) -> dict[Request, list[int]]:
        drafts: dict[Request, list[int]] = {request: [] for request in offers}
        active: dict[Request, Tape] = {}
        for request in offers:
            in_vocabulary = max(request.tape.tokens) < self._vocabulary_size
            if in_vocabulary and (tape := self._aligned(request, active)):
                active[request] = tape
        while active and (rows := self._step(active)) is not None:
            for request, row in rows.items():
                token = int(row[: self._target_size].argmax())
                sure = math.isfinite(best := row[token]) and (
                    best - self._sampler.likeliest(row, 0)[0] >= self._floor
                )
                tape, draft = active.pop(request), drafts[request]
                if sure:
                    if not draft:
                        self.memory.checkpoint(tape)
                    draft.append(token)
                    tape.tokens.append(token)
                    wanted = len(offers[request].chances)
                    if len(draft) < wanted and len(tape.tokens) <= self.context_size:
                        active[request] = tape
        return drafts

    def _aligned(self, request: Request, busy: Mapping[Request, Tape]) -> Tape | None:
        """A resident tape with the request's tokens, as many of them computed as can be."""
        memory, tokens = self.memory, request.tape.tokens
        tape = self._tapes.get(request)
        if tape is None or tape.slot is None:
            if not (memory.has_slot or self._evict(busy)):
                return None
            key = CacheKey(salt=request.tape.key.salt)
            tape = self._tapes[request] = Tape(key=key, limits=_CHECKPOINTS)
            peers = [peer for peer in memory.residents.values() if peer.key == key]
            if peers:
                peer = max(peers, key=lambda peer: common_length(peer.tokens, tokens))
                memory.share(peer, tape, min(common_length(peer.tokens, tokens), len(tokens) - 1))
        else:
            memory.rewind(tape, min(common_length(tape.tokens, tokens), len(tokens) - 1))
        memory.attach(tape)
        tape.tokens = list(tokens)
        return tape

    def _step(self, active: Mapping[Request, Tape]) -> dict[Request, Logits] | None:
        memory, room = self.memory, self.memory.backend.batch_size
        while not memory.reserve(min(room, sum(tape.pending for tape in active.values()))):
            if not self._evict(active):
                return None
        spans, requests = [], []
        for request, tape in sorted(active.items(), key=lambda item: item[1].slot or 0):
            if tape.slot is not None and (count := min(tape.pending, room)):
                start, end = tape.computed, tape.computed + count
                outputs = [end - 1] if count == tape.pending else []
                spans.append(Span(tape.slot, start, tape.tokens[start:end], outputs))
                requests += [request] * len(outputs)
                room -= count
        memory.sweep()
        rows, seconds = self._runner.run_draft(memory.backend, spans)
        if rows is None:
            self._evict(active)
            return None
        for span in spans:
            memory.advance(memory.residents[span.slot], len(span.tokens))
        self._costs.observe(memory.backend.batch_size - room, seconds)
        self._measured = True
        return dict(zip(requests, rows, strict=True))

    def _evict(self, busy: Mapping[Request, Tape]) -> bool:
        owned = set(self._tapes.values())
        idle = set(self.memory.residents.values()).difference(busy.values())
        if idle:
            self.memory.release(min(idle, key=lambda tape: (tape in owned, tape.used_at)))
        return bool(idle)
