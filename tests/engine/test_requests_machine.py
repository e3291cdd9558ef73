"""Whatever the batching, caching, drafting, pausing and cancelling, output equals a solo run."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from llamaloom.engine.jobs import completion
from llamaloom.engine.jobs.completion import Completion
from llamaloom.engine.jobs.evaluation import Evaluation
from llamaloom.engine.jobs.generation import GenerationConfig
from llamaloom.engine.jobs.job import JobConfig
from llamaloom.engine.kv.shift import Shift
from llamaloom.engine.kv.tape import CacheKey
from llamaloom.engine.sampling.sampler import Sampling, log_normaliser
from llamaloom.engine.scheduling.policies import fair, fifo
from llamaloom.engine.speculation.draft_model import DraftModel
from llamaloom.engine.speculation.predictor import UserProposer
from llamaloom.errors import ClosedError
from llamaloom.events import TextEvent
from tests.engine.fake import (
    BOS,
    KINDS,
    SIZE,
    FakeBackend,
    drain,
    logits_for,
    make_core,
    make_runner,
)
from tests.engine.solo import Oracle, Pattern, solo

CONTEXT = 56
STEMS = ([], [BOS, 1, 2, 3, 4, 5, 6, 7], [BOS, 1, 2, 3, 4, 5, *[9, 8] * 9])
KEYS = (CacheKey(), CacheKey(), CacheKey(), CacheKey(salt="tenant"), CacheKey((("adapter", 1.0),)))
tails = st.lists(st.integers(0, 3), min_size=1, max_size=14)
generations = st.fixed_dictionaries(
    {
        "sampling": st.builds(
            Sampling,
            seed=st.integers(0, 2),
            temperature=st.sampled_from([0, 0, 0.7]),
            repeat_penalty=st.sampled_from([1.0, 1.0, 1.3]),
        ),
        "max_tokens": st.sampled_from([0, 1, 3, 12, 30, 50]),
        "stops": st.sampled_from([(), (), ("12", "303")]),
        "force_tokens": st.booleans(),
        "logprobs": st.sampled_from([None, None, 2]),
    }
)
patterns = st.sampled_from([None, None, (1, 3, None, None, 5, 7, 7, None, 1) * 3, (None, 3, 3, 3)])
speculations = st.sampled_from([None, "auto", "auto", Oracle(4), Oracle(5, 2), Oracle(3, 0)])


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    monkeypatch.setattr(completion, "WINDOW", 4)


class Requests(RuleBasedStateMachine):
    core = None

    @initialize(
        kind=st.sampled_from(KINDS),
        max_running=st.sampled_from([3, 1, 2]),
        pool=st.sampled_from([CONTEXT, 90, 400]),
        batch=st.sampled_from([16, 2, 7, 64]),
        cache=st.sampled_from([1 << 20, 0, 900]),
        policy=st.sampled_from([fair, fifo]),
        draft=st.sampled_from([None, *KINDS]),
        overlaps=st.booleans(),
    )
    def open(self, kind, max_running, pool, batch, cache, policy, draft, overlaps):
        self.backend = FakeBackend(
            kind, slots=max_running + 2, cells=20, pool_size=pool, batch_size=batch
        )
        self.backend.overlaps = overlaps
        model = draft and DraftModel(
            FakeBackend(draft, slots=max_running + 1, cells=70, batch_size=8),
            make_runner(),
            context_size=30,
            vocabulary_size=SIZE,
            target_size=SIZE,
            confidence=0.2,
            weight=0.01,
        )
        self.core = make_core(
            self.backend,
            context_size=CONTEXT,
            max_running=max_running,
            cache_bytes=cache,
            policy=policy,
            draft=model,
        )
        # The fake's times mean nothing, so the throttle is told that rows are nearly free.
        self.core.scheduler.speculator.throttle.costs.seconds = lambda rows: 1 + rows / 100
        self.expected, self.streamed, self.cancelled, self.stems = {}, {}, set(), list(STEMS)

    @rule(
        stem=st.integers(0, 9),
        tail=tails,
        generation=generations,
        pattern=patterns,
        speculate=speculations,
        key=st.sampled_from(KEYS),
        priority=st.sampled_from([0, 0, 1]),
        shift=st.sampled_from([None, None, Shift(size=9)]),
        streaming=st.booleans(),
    )
    def submit(self, stem, tail, generation, pattern, speculate, key, priority, shift, streaming):
        prompt = (self.stems[-stem % len(self.stems)] + tail)[: CONTEXT - 1]
        constraint = pattern and Pattern(pattern)
        generation = GenerationConfig(
            **generation, constraint=(lambda: constraint) if pattern else None
        )
        config = JobConfig(priority, None, shift, key)
        if speculate == "auto":
            proposers = self.core.scheduler.speculator.proposers
        else:
            proposers = [UserProposer(speculate, SIZE)] if speculate else []
        workspace = self.core.workspace
        job = Completion(
            workspace, prompt, config, generation, proposers=proposers, streaming=streaming
        )
        self.expected[job], self.streamed[job] = (
            solo(prompt, generation, config, CONTEXT, pattern),
            "",
        )
        self.stems.append(prompt + self.expected[job][0])
        self.core.add(job)

    @rule(stem=st.integers(0, 9), tail=tails, key=st.sampled_from(KEYS))
    def score(self, stem, tail, key):
        tokens = (self.stems[-stem % len(self.stems)] + tail)[:CONTEXT]
        indexes = range(max(0, len(tokens) - len(tail)), len(tokens))

        def read(index, row, *_):
            return log_normaliser(row)

        job = Evaluation(
            self.core.workspace, tokens, JobConfig(key=key), indexes=indexes, read=read
        )
        rows = (logits_for(tokens[: index + 1], key.adapters) for index in indexes)
        self.expected[job] = list(map(log_normaliser, rows))
        self.core.add(job)

    @rule(count=st.sampled_from([1, 2, 5, 20]), batches=st.sampled_from([4, 1, 60]))
    def step(self, count, batches):
        for _ in range(count):
            if ready := self.core.ready():
                self.core.step(ready, batches)

    @rule()
    def read(self):
        for job in self.streamed:
            while job.mailbox.items:
                event = job.mailbox.items.popleft()
                self.streamed[job] += event.text if isinstance(event, TextEvent) else ""

    @precondition(lambda self: self.core and self.core.jobs)
    @rule(index=st.integers(0, 5))
    def cancel(self, index):
        job = self.core.jobs[index % len(self.core.jobs)]
        self.cancelled.add(job)
        self.core.fail([job], ClosedError)

    @rule()
    def evict(self):
        self.core.scheduler.cache.evict()

    @rule()
    def refuse_a_batch(self):
        self.backend.refusals = int(not self.core.scheduler._refusals)

    @invariant()
    def cells_are_conserved(self):
        memory = self.core.workspace.memory
        assert memory.ledger.used == self.backend.used
        for slot in range(self.backend.slots):
            tape = memory.residents.get(slot)
            assert self.backend.tokens(slot) == (tape.tokens[: tape.computed] if tape else [])
        owners = {
            job.tape for job in self.core.scheduler.admission.running
        } | self.core.scheduler.cache.entries
        assert set(memory.residents.values()) <= owners

    def teardown(self):
        if not self.core:
            return
        for _ in range(200):
            self.read()
            drain(self.core)
        assert not self.core.jobs
        for job, expected in self.expected.items():
            if job in self.cancelled:
                assert isinstance(job.mailbox.outcome.exception(0), ClosedError)
                continue
            outcome = job.mailbox.outcome.result(0)
            if isinstance(job, Evaluation):
                assert list(job.mailbox.items) == expected
                continue
            assert (outcome.tokens, outcome.text, outcome.reason) == expected
            assert not job.streaming or self.streamed[job] == outcome.text
            assert (
                job.generation.logprobs is None
                or [p.id for p in outcome.logprobs] == outcome.tokens
            )
        suffix, *models = self.core.scheduler.speculator.proposers
        assert not suffix._searches
        assert not any(model._tapes or model._unverified for model in models)
        drafts = self.core.workspace.stats.drafts
        assert drafts.proposed == drafts.accepted + drafts.refuted + drafts.unused
        self.core.scheduler.cache.clear()
        assert self.backend.used == self.core.workspace.memory.ledger.used == 0


TestRequests = Requests.TestCase
TestRequests.settings = settings(stateful_step_count=40)
