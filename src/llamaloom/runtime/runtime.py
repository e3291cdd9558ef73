"""Assembles an engine from weights and a `ContextConfig`."""

from __future__ import annotations

import copy
import sys
from contextlib import ExitStack

from llamaloom.engine.core import EngineCore
from llamaloom.engine.cpu.threads import Claim
from llamaloom.engine.engine import Engine
from llamaloom.engine.jobs.job import Workspace
from llamaloom.engine.kv.memory import Memory
from llamaloom.engine.kv.statefile import Identity
from llamaloom.engine.kv.tape import CacheKey
from llamaloom.engine.runner import ModelRunner
from llamaloom.engine.scheduling.scheduler import Scheduler
from llamaloom.engine.speculation.proposer import Proposer
from llamaloom.engine.speculation.speculator import Speculator
from llamaloom.engine.speculation.suffix import SuffixProposer
from llamaloom.engine.speculation.throttle import HOPEFUL_SLOPE, PACKED_SLOPE, Throttle
from llamaloom.host.promise import Promise
from llamaloom.kernels import bindings
from llamaloom.models.inspection import fingerprint
from llamaloom.models.renewal import earlier_fingerprints
from llamaloom.runtime import sizing
from llamaloom.runtime.config import ContextConfig
from llamaloom.runtime.disk_cache import open_disk_cache
from llamaloom.runtime.drafting import open_drafter
from llamaloom.runtime.vision import Vision
from llamaloom.runtime.weights import Weights
from llamaloom.stats import Stats


class Runtime:
    """A running engine, and what is needed to make jobs for it.

    Slots beyond `config.sequences` hold cached prefixes. `key` has the context's own adapters.
    """

    def __init__(
        self, weights: Weights, config: ContextConfig, max_queue: int, cache_bytes: int
    ) -> None:
        config = sizing.with_defaults(weights, config)
        self.weights = weights
        self.vocabulary = weights.vocabulary
        self.sequences = config.sequences
        with ExitStack() as undo:
            sized = sizing.create(weights, config)
            undo.callback(sized.backend.close)
            self.backend, self.params = sized.backend, sized.params
            self.context_size = size = sized.context_size
            self.key = CacheKey(weights.adapters.resolve(config.lora))
            self.workspace = Workspace(Memory(sized.backend), self.vocabulary, size)
            runner = ModelRunner(Claim(config.threads), self.workspace.stats)
            proposers: list[Proposer] = [SuffixProposer()]
            if drafter := open_drafter(weights, config, sized, runner):
                proposers.append(drafter)
                undo.callback(drafter.close)
            self.vision = Vision(
                weights, config, sized.backend.batch_size, cache_bytes // 4, self.workspace.stats
            )
            undo.callback(self.vision.close)
            if config.projector is not None:
                self.vision.available()
            disk = None
            if config.cache_dir:
                disk = open_disk_cache(weights, config, self.identity(CacheKey()), self.workspace)
            undo.pop_all()
        weights.log_stock_work(config.flash_attention)
        slope = (
            PACKED_SLOPE if weights.native.packed_bytes > weights.info.size / 2 else HOPEFUL_SLOPE
        )
        profile = weights.placement.profile
        throttle = Throttle(slope, profile.fixed_rows)
        scheduler = Scheduler(
            self.workspace,
            Speculator(self.workspace.memory, runner, proposers, throttle),
            max_running=config.sequences,
            cache_bytes=cache_bytes,
            disk=disk,
            policy=config.batching,
            profile=profile,
        )
        core = EngineCore(self.workspace, scheduler, runner)
        core.report()
        self.engine = Engine(core, config.sequences + max_queue, config.dispatch)

    def close(self) -> None:
        """Stop the engine and the encoding of images."""
        self.engine.close()
        self.vision.close()

    def join(self) -> None:
        """Wait for `close` to take effect."""
        self.engine.join()
        self.vision.join()

    def clear_cache(self) -> Promise[None]:
        """Drop what is kept of finished requests."""
        self.vision.forget()
        return self.engine.clear_cache()

    def stats(self) -> Stats:
        """A copy of the counts."""
        return copy.deepcopy(self.workspace.stats)

    def identity(self, key: CacheKey) -> Identity:
        """What saved state must match. The first call reads all the weights."""
        params = self.params
        model = {
            "weights": fingerprint(self.weights.gguf),
            "adapters": sorted([fingerprint(one._info), scale] for one, scale in key.adapters),
            "key_type": params.key_type,
            "value_type": params.value_type,
        }
        engine = {
            "version": f"{self.backend.version} {bindings.version()}",
            "flash_attention": params.flash_attention,
            "byte_order": sys.byteorder,
        }
        if original := sizing.original_length(self.weights):
            engine["long_rope"] = self.backend.cells > original
        earlier = earlier_fingerprints(self.weights.info.path)
        return Identity(model, engine, self.vocabulary.size, self.context_size, earlier)
