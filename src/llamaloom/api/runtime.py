"""A running engine, and what the fronts need to make jobs for it."""

from __future__ import annotations

import copy
import importlib.metadata
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from llamaloom import checks
from llamaloom.api import sizing
from llamaloom.api.drafting import open_draft
from llamaloom.api.options import Speculate, read_speculate
from llamaloom.engine.batcher import Batcher
from llamaloom.engine.cpu.threads import Claim
from llamaloom.engine.decoder import Decoder
from llamaloom.engine.dispatch import checked_dispatch
from llamaloom.engine.engine import Engine
from llamaloom.engine.jobs.generation import Generation
from llamaloom.engine.jobs.job import Job, Setting, Terms
from llamaloom.engine.kv.memory import Memory
from llamaloom.engine.kv.shift import shift_policy
from llamaloom.engine.kv.statefile import Identity
from llamaloom.engine.kv.tape import Key
from llamaloom.engine.scheduler import Policy, fair, fifo
from llamaloom.engine.speculation.drafters import UserDrafter
from llamaloom.engine.speculation.speculator import Speculator
from llamaloom.errors import InputError
from llamaloom.models.inspection import fingerprint
from llamaloom.stats import Stats

if TYPE_CHECKING:
    from llamaloom.api.model import Model


class Runtime:
    """`options` are a context's. Slots beyond `sequences` hold cached prefixes."""

    def __init__(
        self,
        model: Model,
        options: Mapping[str, Any],
        *,
        sequences: int,
        slots: int,
        max_queue: int,
        cache_bytes: int = 0,
    ) -> None:
        model._check_open()
        self.model = model
        self.vocabulary = model._native.vocabulary
        self.sequences = sequences
        claim = Claim(options.get("threads"))
        policy = _policy(options.get("batching", "fair"))
        dispatch = checked_dispatch(options.get("dispatch", "immediate"))
        checks.function("on_close", options.get("on_close"))
        with ExitStack() as undo:
            sized = sizing.create(model, options, sequences, slots)
            undo.callback(sized.backend.close)
            self.backend, self._params = sized.backend, sized.params
            self.context_size = sized.context_size
            self.adapters = model._adapters.resolve(options.get("lora", ()))
            memory = Memory(sized.backend)
            draft = None
            if "draft" in options:
                draft = open_draft(model, options, self.context_size, sequences)
            undo.pop_all()
        self.setting = Setting(memory, self.vocabulary, self.context_size)
        self.batcher = Batcher(
            self.setting,
            Decoder(claim, self.setting.stats),
            Speculator(memory, draft),
            seats=sequences,
            cache_bytes=cache_bytes,
            policy=policy,
        )
        self.batcher.report()
        self.engine = Engine(self.batcher, sequences + max_queue, dispatch)

    def stats(self) -> Stats:
        """A copy of the counts."""
        return copy.deepcopy(self.setting.stats)

    def key(self, options: Mapping[str, Any]) -> Key:
        """The adapters and the cache salt of a call. It may load an adapter."""
        salt = options.get("cache_salt", "")
        if not isinstance(salt, str):
            raise InputError(f"cache_salt must be text, not {salt!r:.80}.")
        given = "lora" in options
        return Key(self.model._adapters.resolve(options["lora"]) if given else self.adapters, salt)

    def terms(self, options: Mapping[str, Any]) -> Terms:
        """The keywords that every job has. It may load an adapter."""
        timeout = options.get("timeout")
        return Terms(
            checks.integer("priority", options.get("priority", 0)),
            None if timeout is None else checks.number("timeout", timeout, 0),
            shift_policy(options.get("overflow", "raise")),
            self.key(options),
        )

    def generate(
        self, job: Generation, speculate: Speculate, check: Callable[[], object] | None = None
    ) -> None:
        """Queue a generation, with the drafter that `speculate` asks for. `check` runs first."""
        speculator, speculate = self.batcher.speculator, read_speculate(speculate)

        def prepare() -> None:
            if check:
                check()
            if speculate == "auto":
                job.drafter = speculator.drafter(job)
            elif not isinstance(speculate, bool | str):
                job.drafter = UserDrafter(speculate, self.vocabulary.size)

        self.engine.submit(job, prepare)

    def abandon(self, job: Job[Any]) -> None:
        """Stop a job that nobody waits for any more. It is safe in a finalizer."""
        if not job.done:
            self.engine.cancel(job)

    def identity(self, key: Key) -> Identity:
        """What saved state must match. The first call reads all the weights."""
        params = self._params
        model = {
            "weights": fingerprint(self.model._gguf),
            "adapters": sorted([fingerprint(one._info), scale] for one, scale in key.adapters),
            "key_type": params.key_type,
            "value_type": params.value_type,
        }
        engine = {
            "version": f"{self.backend.version} {importlib.metadata.version('llama-cpp-python')}",
            "flash_attention": params.flash_attention,
            "byte_order": sys.byteorder,
        }
        return Identity(model, engine, self.vocabulary.size, self.context_size)


def _policy(batching: Any) -> Policy:
    if callable(batching):
        policy: Policy = batching
        return policy
    return fair if checks.one_of("batching", batching, ("fair", "fifo")) == "fair" else fifo
