"""Fills the spare rows of a batch with drafts, as far as they pay."""

from __future__ import annotations

import time
from collections import OrderedDict
from collections.abc import Hashable, Sequence

from llamaloom.engine.decoder import Decoder
from llamaloom.engine.jobs.generation import Generation, GenerationConfig
from llamaloom.engine.kv.memory import Memory
from llamaloom.engine.kv.tape import Tape
from llamaloom.engine.speculation.draft_model import DraftModel
from llamaloom.engine.speculation.drafters import AutoDrafter, UserDrafter
from llamaloom.engine.speculation.suffix import History
from llamaloom.engine.speculation.throttle import HitRates, Throttle

_HISTORIES = 16
_LONGEST_MODEL_DRAFT = 12
# From so many requests on, asking each for a draft would take a good part of a fast step.
_CROWD = 8


class Speculator:
    """One context's history, hit rates and step costs."""

    def __init__(
        self, memory: Memory, model: DraftModel | None = None, throttle: Throttle | None = None
    ) -> None:
        self.throttle = throttle or Throttle()
        self.model = model
        self._memory = memory
        self._rates = HitRates()
        self._histories: OrderedDict[str, History] = OrderedDict()
        self._undo_seconds = 0.0

    def auto_drafter(self, salt: str, generation: GenerationConfig) -> AutoDrafter:
        """The built-in drafter for a generation. Any thread may ask for one."""
        style = (generation.sampling.temperature > 0, generation.constraint is not None)
        return AutoDrafter(lambda: self._history(salt), self._rates, style)

    def forget(self) -> None:
        """Drop the history of outputs."""
        self._histories.clear()

    def propose(
        self, jobs: Sequence[Generation], rows: int, room: int, decoder: Decoder
    ) -> dict[Generation, list[int]]:
        """Drafts for `jobs`, which each get a token from a batch of `rows` with `room` to spare."""
        drafts: dict[Generation, list[int]] = {}
        offers: dict[Generation, tuple[list[int] | None, list[float]]] = {}
        crowded = len(jobs) >= _CROWD and not self.model
        for index, job in enumerate(jobs):
            if (limit := min(job.draft_limit(), room)) <= 0:
                continue
            try:
                draft = job.forced_draft()[:limit]
                if not draft and isinstance(job.drafter, UserDrafter):
                    share = min(limit, max(1, room // (len(jobs) - index)))
                    draft = job.usable(job.drafter.predict(job.text_tokens, share))
                if draft:
                    drafts[job] = draft
                    room, rows = room - len(draft), rows + len(draft)
                elif isinstance(job.drafter, AutoDrafter) and not (crowded and job.drafter.astray):
                    offers[job] = self._offer(job, job.drafter, limit)
            except BaseException as error:
                job.fail(error)
        offers = {job: offer for job, offer in offers.items() if offer[1]}
        if offers and room:
            drafts.update(self._worthwhile(offers, len(jobs), rows, room, decoder))
        return drafts

    def guard(self, tape: Tape) -> None:
        """Keep the state before a draft, where the memory could not take the draft back."""
        if self._memory.backend.recurrent and tape.computed:
            start = time.perf_counter()
            tape.undo = self._memory.point(tape)
            self._undo_seconds = time.perf_counter() - start

    def _history(self, salt: str) -> History:
        """Each cache salt has a history of its own."""
        history = self._histories.setdefault(salt, History())
        self._histories.move_to_end(salt)
        if len(self._histories) > _HISTORIES:
            self._histories.popitem(last=False)
        return history

    def _offer(
        self, job: Generation, drafter: AutoDrafter, limit: int
    ) -> tuple[list[int] | None, list[float]]:
        """A draft with its chances. None stands for one that the draft model has yet to make."""
        draft, chances = drafter.suffix_draft(limit)
        draft = job.usable(draft) if draft else draft
        chances = chances[: len(draft)]
        if self.model and not job.images and len(job.tape.tokens) <= self.model.context_size:
            chance = drafter.model_chance()
            # A copy costs nothing to make, so it need not be as likely.
            if not chances or chances[0] < min(0.6, chance):
                return None, [chance**n for n in range(1, min(limit, _LONGEST_MODEL_DRAFT) + 1)]
        return draft, chances

    def _worthwhile(
        self,
        offers: dict[Generation, tuple[list[int] | None, list[float]]],
        requests: int,
        rows: int,
        room: int,
        decoder: Decoder,
    ) -> dict[Generation, list[int]]:
        unmade = [draft is None for draft, _ in offers.values()]
        chances = [chances for _, chances in offers.values()]
        costly = self._memory.backend.recurrent or any(unmade)
        reshape = decoder.reshape_seconds

        def extra(lengths: Sequence[int]) -> float:
            return reshape + (self._extra(lengths, chances, unmade) if costly else 0.0)

        lengths = self.throttle.lengths(
            chances,
            requests=requests,
            rows=rows,
            room=room,
            extra=extra,
        )
        drafts: dict[Generation, list[int]] = {}
        wishes: dict[Hashable, tuple[Tape, int]] = {}
        for (job, (draft, _)), length in zip(offers.items(), lengths, strict=True):
            if length and draft:
                drafts[job] = draft[:length]
            elif length:
                wishes[job] = (job.tape, length)
        if self.model and wishes:
            made = self.model.draft(wishes, decoder.decode)
            for job in offers:
                if job in made and isinstance(job.drafter, AutoDrafter):
                    drafts[job] = job.usable(made[job])
                    job.drafter.expect(drafts[job])
        return drafts

    def _extra(
        self, lengths: Sequence[int], chances: Sequence[Sequence[float]], unmade: Sequence[bool]
    ) -> float:
        seconds, costs = 0.0, self.throttle.costs
        if self._memory.backend.recurrent:
            row = max(0.0, costs.seconds(9) - costs.seconds(1)) / 8
            for length, odds in zip(lengths, chances, strict=True):
                if length:
                    replay = self._undo_seconds + row * (1 + length / 2)
                    seconds += self._undo_seconds + (1 - odds[length - 1]) * replay
        wanted = [length for length, later in zip(lengths, unmade, strict=True) if later and length]
        if self.model and wanted:
            model, rows = self.model, len(wanted)
            step = (
                model.costs.seconds(rows) if model.measured else costs.seconds(rows) * model.weight
            )
            seconds += step * max(wanted)
        return seconds
