"""One step of the engine: plan, decode, sample and verify, commit. It starts no thread."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from llamaloom.engine.backend import Adapters
from llamaloom.engine.decoder import Decoder
from llamaloom.engine.jobs.generation import Generation
from llamaloom.engine.jobs.job import Job, Workspace
from llamaloom.engine.kv.cache import PrefixCache
from llamaloom.engine.kv.checkpoints import Checkpoints
from llamaloom.engine.kv.media import FIRST_ID, chunk_around, edge_after
from llamaloom.engine.profile import CPU, Profile
from llamaloom.engine.relay import Relay
from llamaloom.engine.scheduling.admission import Admission
from llamaloom.engine.scheduling.plan import FirstTokens, Part, demands, first_tokens, rows_of
from llamaloom.engine.scheduling.policies import Policy, checked_plan, fair
from llamaloom.engine.scheduling.quarantine import Quarantine
from llamaloom.engine.speculation.speculator import Speculator
from llamaloom.errors import InsufficientMemoryError, RequestTimeoutError
from llamaloom.host.wakeups import Wakeups
from llamaloom.vocabulary import Logits

_LEAST_CHECKPOINT_BYTES = 256 << 20
# Stands for a row of logits whose token is drawn, and which the next batch is overwriting.
_SPENT_ROW = np.empty((1, 0), np.float32)


class Batcher:
    """All the jobs of one context. An exception in a job's code fails that job alone."""

    def __init__(
        self,
        workspace: Workspace,
        decoder: Decoder,
        speculator: Speculator,
        *,
        max_running: int,
        cache_bytes: int = 0,
        policy: Policy = fair,
        profile: Profile = CPU,
    ) -> None:
        self.workspace = workspace
        self.decoder = decoder
        self.speculator = speculator
        self.cache = PrefixCache(workspace.memory, cache_bytes)
        limits = Checkpoints(max_bytes=max(cache_bytes // 4, _LEAST_CHECKPOINT_BYTES))
        self.admission = Admission(workspace, max_running, self.cache, limits)
        self.deadline = math.inf
        # The jobs that were submitted and have not ended, in order. Any thread may add one.
        self.unfinished: dict[Job[Any], None] = {}
        # Where the device works by itself, a step's readers are woken once the next has begun.
        self.wakeups = Wakeups()
        self._quarantine = Quarantine(workspace.memory, self.cache)
        self._policy = policy
        self._profile = profile
        self._ids = itertools.count()
        self._served: dict[Adapters, int] = {}
        self._refused = 0
        self._showed_images = False

    @property
    def jobs(self) -> list[Job[Any]]:
        """Every job that has not ended."""
        return [*self.admission.running, *self.admission.waiting]

    def add(self, job: Job[Any]) -> None:
        """Take on a job."""
        job.id, job.added = next(self._ids), True
        self.workspace.stats.requests += 1
        self.deadline = min(self.deadline, job.deadline)
        self.admission.add(job)
        self.apply(job, job.begin)

    def apply(self, job: Job[Any], action: Callable[[], object]) -> None:
        """Run one of the job's methods between steps, unless it was refused or has ended."""
        if job.added and not job.done:
            _guarded(job, action)
            self._retire([job])
        else:
            self.unfinished.pop(job, None)

    def fail(self, jobs: Sequence[Job[Any]], error: Callable[[], BaseException]) -> None:
        """End those of `jobs` that have not ended yet."""
        jobs = [job for job in jobs if not job.done]
        for job in jobs:
            job.fail(error())
        self._retire(jobs)

    def ready(self, wake: Callable[[], None] = lambda: None) -> list[Job[Any]]:
        """Expire and admit jobs, and return those that have tokens to compute.

        A job that waits for an image to be encoded is left out until `wake` has been called.
        """
        if (now := time.monotonic()) >= self.deadline:
            self.fail([job for job in self.jobs if job.deadline <= now], _timeout_error)
            self.deadline = min((job.deadline for job in self.jobs), default=math.inf)
        self.admission.admit()
        self.report()
        jobs = [job for job in self.admission.running if job.tape.pending and not job.blocked]
        return [job for job in jobs if not job.images or self._has_embeddings(job, wake)]

    def step(
        self, ready: Sequence[Job[Any]], undisturbed: Callable[[], bool] | None = None
    ) -> None:
        """Compute one batch for some of the `ready` jobs, or make room for one.

        While `undisturbed` says that nothing else is to be done, more batches may follow at once.
        """
        if not (allowed := self._quarantine.select(ready)):
            return
        jobs = self._same_adapters(allowed)
        try:
            self._step(jobs, undisturbed if len(jobs) == len(ready) else None)
        except BaseException as error:
            _fail_running(jobs, error)
        with self.wakeups.held():
            self._retire(jobs)
        if not self.workspace.memory.backend.overlaps:
            self.wakeups.send()

    def forget(self) -> None:
        """Drop what is kept of finished requests."""
        self.cache.clear()
        self.speculator.forget()
        self.workspace.memory.backend.set_adapters(())
        self._served = {}
        self.report()

    def report(self) -> None:
        """Bring the figures of the present load up to date."""
        stats, memory = self.workspace.stats, self.workspace.memory
        stats.running, stats.queued = len(self.admission.running), len(self.admission.waiting)
        stats.used_cells, stats.allocated_cells = memory.ledger.used, memory.backend.cells
        stats.cache_bytes = self.cache.host_bytes

    def _step(self, jobs: Sequence[Job[Any]], undisturbed: Callable[[], bool] | None) -> None:
        memory = self.workspace.memory
        images = self._plan_images(jobs)
        parts = images or self._plan([job for job in jobs if not job.next_chunk])
        rows = sum(part.end - part.start for part in parts)
        if rows > memory.spare_cells():
            if not self.admission.reserve(rows) and not self.admission.pause_newest():
                raise _no_room_error(memory.backend.cells)
            return
        self._showed_images = bool(images)
        self._add_drafts(parts, rows)
        parts = [part for part in parts if not part.job.done]
        if not parts:
            return
        # Recurrent memory splits a batch wherever its slots do not follow one another.
        parts.sort(key=lambda part: part.job.tape.slot or 0)
        relay = self._relay(parts, undisturbed) if len(parts) == len(jobs) else None
        try:
            self._compute(parts, relay)
        except BaseException as error:
            _fail_running([part.job for part in parts], error)

    def _relay(self, parts: list[Part], undisturbed: Callable[[], bool] | None) -> Relay | None:
        plain = self._policy is fair and not (self.speculator.model or self._showed_images)
        if not (undisturbed and plain and self.workspace.memory.backend.overlaps):
            return None
        if any(part.draft or len(part.outputs) != 1 or part.end - part.start > 1 for part in parts):
            return None
        spent = [_SPENT_ROW] * len(parts)
        return Relay(
            self.workspace,
            parts,
            lambda drawn, seconds: self._commit(parts, spent, drawn, seconds),
            lambda: undisturbed() and time.monotonic() < self.deadline,
        )

    def _compute(self, parts: list[Part], relay: Relay | None) -> None:
        memory = self.workspace.memory
        spans = [part.span() for part in parts]
        memory.sweep()
        memory.backend.set_adapters(parts[0].job.tape.key.adapters)
        try:
            try:
                logits, seconds = self.decoder.step(
                    memory.backend,
                    spans,
                    lambda: self._meanwhile(parts, relay),
                    relay.follow if relay else None,
                )
            finally:
                if relay:
                    relay.settle()
        except BaseException:
            # A failed decode leaves part of the batch in memory.
            for part in parts:
                memory.advance(part.job.tape, 1)
                memory.rewind(part.job.tape, 0)
            raise
        if logits is None:
            self._recover(parts)
            return
        self._refused = 0
        if not self._quarantine.passes(logits, self.admission.running):
            return
        # A shift may grow the pool or run a batch of its own, and either overwrites the logits.
        if any(part.job.config.overflow for part in parts):
            logits = logits.copy()
        rows = rows_of(parts, logits)
        drawn = (relay and relay.drawn()) or first_tokens(self.workspace, parts, rows)
        self._commit(parts, rows, drawn, seconds)

    def _has_embeddings(self, job: Job[Any], wake: Callable[[], None]) -> bool:
        if not (job.images and (chunk := job.next_chunk)):
            return True
        try:
            return job.images.encoded(chunk, lambda: not job.done, wake)
        except BaseException as error:
            job.fail(error)
            self._retire([job])
            # Its place is free for another.
            wake()
            return False

    def _meanwhile(self, parts: list[Part], relay: Relay | None) -> None:
        if relay:
            relay.settle()
        self.wakeups.send()
        for part in parts:
            if part.outputs and not part.job.done:
                _guarded(part.job, part.job.meanwhile)
        if relay:
            # A checkpoint must be taken before the next batch begins.
            relay.prepare(possible=all(self._next_mark(part.job) > part.end for part in parts))

    def _same_adapters(self, jobs: Sequence[Job[Any]]) -> Sequence[Job[Any]]:
        """Adapters are set for a whole batch, so the sets in use take turns."""
        served = {job.tape.key.adapters: 0 for job in jobs}
        if len(served) == 1:
            self._served = {}
            return jobs
        self._served = {adapters: self._served.get(adapters, -1) for adapters in served}
        chosen = min(self._served, key=self._served.__getitem__)
        self._served[chosen] = self.workspace.stats.steps
        return [job for job in jobs if job.tape.key.adapters == chosen]

    def _plan(self, jobs: Sequence[Job[Any]]) -> list[Part]:
        backend = self.workspace.memory.backend
        wishes, budget = demands(jobs), backend.batch_size
        if self._policy is not fair:
            plan = checked_plan(self._policy(wishes, budget), wishes, budget)
        elif all(wish.generating for wish in wishes):
            plan = fair(wishes, budget)
        else:
            plan = fair(
                wishes, budget, self._profile.chunk(self.speculator.throttle.costs.seconds, budget)
            )
        planned = [job for job in jobs if plan.get(job.id)]
        parts, spare = [], backend.outputs - len(planned)
        for job in planned:
            start = job.tape.computed
            end = min(start + plan[job.id], self._next_mark(job))
            if job.images:
                end = next((i for i in range(start, end) if job.tape.tokens[i] >= FIRST_ID), end)
            outputs = job.outputs(start, end)
            if len(outputs) > spare + 1:
                outputs = outputs[: spare + 1]
                end = outputs[-1] + 1
            spare -= len(outputs) - 1
            parts.append(Part(job, start, end, outputs))
        return parts

    def _plan_images(self, jobs: Sequence[Job[Any]]) -> list[Part]:
        """A batch holds tokens or embeddings, so the two take turns. Empty if it is the text's."""
        waiting = [(job, chunk.shape) for job in jobs if job.images and (chunk := job.next_chunk)]
        if not waiting or (self._showed_images and len(waiting) < len(jobs)):
            return []
        waiting.sort(key=lambda pair: pair[0].rank)
        backend, causal = self.workspace.memory.backend, waiting[0][1].causal
        room = backend.batch_size
        if causal and any(job.generating and job.streaming for job in jobs):
            room = min(room, self._profile.chunk(self.speculator.throttle.costs.seconds, room))
        parts: list[Part] = []
        for job, shape in waiting[: backend.outputs]:
            start = job.tape.computed
            rows = chunk_around(job.tape.tokens, start)[1] - start
            if shape.causal == causal and (rows <= room or not parts):
                end = start + min(rows, room)
                parts.append(Part(job, start, end, job.outputs(start, end)))
                room -= end - start
        return parts

    def _next_mark(self, job: Job[Any]) -> int:
        """The next position at which the job takes a checkpoint."""
        tape, never = job.tape, self.workspace.context_size + 1
        if self.workspace.memory.rewinds:
            return never
        last = tape.checkpoints[-1].length if tape.checkpoints else 0
        due = max(last, tape.computed - tape.computed % (tape.limits.interval or 1))
        due = max(due + tape.limits.interval, tape.computed + 1) if tape.limits.interval else never
        marks = (edge_after(tape.tokens, mark) for mark in (due, *job.marks))
        return min(mark for mark in marks if mark > tape.computed)

    def _add_drafts(self, parts: list[Part], rows: int) -> None:
        memory = self.workspace.memory
        sampling = {p.job: p for p in parts if isinstance(p.job, Generation) and p.outputs}
        spare_outputs = memory.backend.outputs - sum(len(part.outputs) for part in parts)
        room = min(min(memory.backend.batch_size, memory.spare_cells()) - rows, spare_outputs)
        for part in parts:
            part.job.tape.undo = None
        if room <= 0 or self._refused or self._showed_images:
            return
        jobs = [job for job in sampling if isinstance(job, Generation)]
        for job, draft in self.speculator.propose(jobs, rows, room, self.decoder).items():
            # A checkpoint cannot be taken in the middle of a batch.
            draft = draft[: max(0, self._next_mark(job) - sampling[job].end - 1)]
            if draft:
                sampling[job].draft = draft
                self.speculator.guard(job.tape)

    def _commit(
        self, parts: list[Part], rows: list[Logits], drawn: FirstTokens, seconds: float
    ) -> None:
        memory, stats = self.workspace.memory, self.workspace.stats
        total = sum(part.end - part.start + len(part.draft) for part in parts)
        stats.steps += 1
        stats.computed_tokens += total
        self.speculator.throttle.costs.observe(total, seconds)
        due = [self._next_mark(part.job) == part.end for part in parts]
        for part, marked in zip(parts, due, strict=True):
            tape = part.job.tape
            memory.advance(tape, part.end - part.start + len(part.draft))
            memory.touch(tape)
            replayed = max(0, min(tape.reached, part.end) - part.start)
            tape.meter.replayed_tokens += replayed
            stats.replayed_tokens += replayed
            tape.reached = max(tape.reached, part.end)
            if marked:
                memory.checkpoint(tape)
        with self.wakeups.held():
            for part, own in zip(parts, rows, strict=True):
                if isinstance(first := drawn.get(part.job), BaseException):
                    part.job.fail(first)
                elif not part.job.done:
                    _guarded(part.job, part.job.consume, own, part.draft, first)

    def _recover(self, parts: list[Part]) -> None:
        """The ledger cannot see a window's own pool, in which shared cells are never reused."""
        memory = self.workspace.memory
        self._refused += 1
        if self.admission.free():
            self._refused = 1
        elif self._refused == 2:
            for job in self.admission.running:
                memory.park(job.tape)
            for job in self.admission.running:
                memory.attach(job.tape)
        elif self._refused > 2 and not self.admission.pause_newest():
            self._refused = 0
            raise _no_room_error(memory.backend.cells)

    def _retire(self, jobs: Sequence[Job[Any]]) -> None:
        done = [job for job in jobs if job.done]
        for job in done:
            _guarded(job, job.end)
            _guarded(job, self.admission.remove, job)
            if self.speculator.model:
                self.speculator.model.forget(job)
            self.unfinished.pop(job, None)
        # Whoever hears of the end may ask for the figures at once.
        self.report()
        for job in done:
            job.mailbox.end(None if job.error else job.result(), job.error)


def _guarded(job: Job[Any], action: Callable[..., object], *args: Any) -> None:
    try:
        action(*args)
    except BaseException as error:
        job.fail(error)


def _fail_running(jobs: Sequence[Job[Any]], error: BaseException) -> None:
    for job in jobs:
        if not job.done:
            job.fail(error)


def _timeout_error() -> RequestTimeoutError:
    return RequestTimeoutError(
        "The request ran past its timeout, which includes time in the queue.",
        remedy="Raise timeout, or lower max_tokens or the load.",
    )


def _no_room_error(cells: int) -> InsufficientMemoryError:
    return InsufficientMemoryError(
        f"The pool of {cells:,} cells has no room for this request, and memory ran out when it "
        "tried to grow.",
        remedy="Lower context_size, or free some memory.",
    )
