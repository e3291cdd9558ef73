"""A model that the server opens and closes itself, and what its header says that it takes."""

from __future__ import annotations

import asyncio
import logging
import math
import os
import threading
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import llamaloom as ll
from llamaloom import checks
from llamaloom.api.model import LoadOptions, Source
from llamaloom.models.inspection import GGUFInfo, read_gguf
from llamaloom.models.layers import memory_kind
from llamaloom.models.memory import estimate
from llamaloom.models.progress import OnProgress
from llamaloom.models.projectors import find_projector
from llamaloom.runtime.config import ContextConfig
from llamaloom.runtime.planning import USEFUL_CONTEXT, Placement
from llamaloom.runtime.sources import resolve
from llamaloom.server.http.limits import Limits
from llamaloom.server.models.model import ENGINES, Kind, Served, still_loading

_FOR_EVERY_KIND = (*LoadOptions.__optional_keys__, "threads", "check_memory")
_SIZES = ("context_size", "pool_size", "sequences", "batch_size", "key_type", "value_type")
_ENCODER_CELLS = 512
# llama.cpp's codes for mean, first-token and last-token pooling, and for a classifier.
_POOLINGS, _RANK = (1, 2, 3), 4

_logger = logging.getLogger("llamaloom")


@dataclass(frozen=True)
class Facts:
    """What is known of a model without loading it. `need` is its bytes of memory."""

    path: Path
    need: int
    max_length: int


class Loadable(Served[Any]):
    """`Residency` decides when it is opened and closed. One that is `starting` comes first."""

    def __init__(
        self,
        kind: Kind,
        source: Source,
        name: str | None,
        options: Mapping[str, Any],
        limits: Limits,
        *,
        starting: bool = False,
    ) -> None:
        super().__init__(kind, None, name, limits)
        generates = kind is Kind.GENERATOR
        self.options = {k: v for k, v in options.items() if generates or k in _FOR_EVERY_KIND}
        self.starting = starting
        self.facts: Facts | None = None
        self.loads = 0
        self._source = source
        self._past: Counter[str] = Counter()

    @property
    def path(self) -> Path | None:
        return self.facts.path if self.facts else None

    @property
    def need(self) -> int:
        """The bytes that it is taken to hold while it is loaded."""
        return self.facts.need if self.facts else 0

    @property
    def max_length(self) -> int:
        return self.facts.max_length if self.facts and not self.loaded else super().max_length

    def check_ready(self) -> None:
        if self.starting:
            raise still_loading(self.kind)

    def counts(self) -> Counter[str]:
        counts = super().counts()
        counts.update(self._past)
        return counts

    def fetch(self, on_progress: OnProgress | None, info: GGUFInfo | None = None) -> None:
        """Download all that it may need. From then on it is opened by paths, which cannot."""
        info = info or read_gguf(resolve(self._source, on_progress=on_progress))
        facts, options = self._facts(info), self.options
        if isinstance(draft := options.get("draft"), str | os.PathLike):
            options["draft"] = resolve(draft, on_progress=on_progress)
        if self.kind is Kind.GENERATOR and (projector := self._projector(facts, on_progress)):
            facts = replace(facts, need=facts.need + projector.stat().st_size)
        self.facts = facts

    async def open(self) -> None:
        """Load it."""
        if self.facts is None:
            await self._fetch_until_cancelled()
        assert self.path
        self.held = engine = ENGINES[self.kind](self.path, **self.options)
        try:
            await engine
        except BaseException:
            self.held = None
            raise
        self.loads, self.starting = self.loads + 1, False
        # Progress is for the terminal, while the server starts.
        self.options.pop("on_progress", None)

    async def close(self) -> None:
        """Free it, or cancel its load."""
        # The next request gets a new engine, so only one that has stopped still counts against it.
        if self.opened:
            self.suspect = self.dead
        engine, self._past, self.held = self.held, self.counts(), None
        if engine is not None:
            await engine.close()

    async def _fetch_until_cancelled(self) -> None:
        over, on_progress = threading.Event(), self.options.get("on_progress")

        def report(progress: ll.Progress) -> None:
            if over.is_set():
                raise ll.ClosedError("Loading was cancelled.")
            if on_progress:
                on_progress(progress)

        try:
            await asyncio.to_thread(self.fetch, report)
        finally:
            over.set()

    def _projector(self, facts: Facts, on_progress: OnProgress | None) -> Path | None:
        named = self.options.get("projector")
        try:
            found = find_projector(self._source, projector=named, on_progress=on_progress)
            # One that is named loads at once, so it is named only if the path does not lead to it.
            if found and (named or find_projector(facts.path) != found):
                self.options["projector"] = found
        except ll.ModelError as error:
            if named:
                raise
            _logger.warning("%s may not read images: %s", self.name, error)
            return None
        return found

    def _facts(self, info: GGUFInfo) -> Facts:
        trained = info.get("context_length") or USEFUL_CONTEXT
        if self.kind is not Kind.GENERATOR:
            need = estimate(info, context_size=min(trained, _ENCODER_CELLS), outputs=1)
            return Facts(info.paths[0], need.ram, trained)
        sizes = {name: self.options[name] for name in _SIZES if self.options.get(name) is not None}
        config = checks.parse(ContextConfig(sequences=0, caches_prefixes=True), sizes)
        least, most = config.context_size or (min(trained, USEFUL_CONTEXT), trained)
        placement = Placement(info, uses_gpu=False)
        need = placement.need(placement.params(config), config.pool_size or least)
        return Facts(info.paths[0], need.ram, min(most, config.pool_size or most))


def kind_of(info: GGUFInfo) -> Kind:
    """What the model is for, by its head and its pooling."""
    if info.metadata.get("general.type") == "adapter" or info.architecture == "clip":
        raise ll.ModelError(f"{info.paths[0].name} is an adapter or a projector, not a model.")
    pooler = info.tensor("cls.weight")
    ranks = info.tensor("cls.output.weight") or (pooler and math.prod(pooler.shape[:-1]) == 1)
    if ranks or info.get("pooling_type") == _RANK:
        return Kind.RERANKER
    embeds = info.get("pooling_type") in _POOLINGS or memory_kind(info) == "none"
    return Kind.EMBEDDER if embeds else Kind.GENERATOR
