"""From the sources that a server is given to its named models. All downloads happen here."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import llamaloom as ll
from llamaloom import checks
from llamaloom.api.llm.llm import LLMOptions
from llamaloom.api.model import Source
from llamaloom.api.options import check_keywords
from llamaloom.models.inspection import read_gguf
from llamaloom.models.names import cached_names, find_source, spelled
from llamaloom.models.sources import HubSource, parse_hub
from llamaloom.runtime.sources import resolve
from llamaloom.server.http.limits import Limits
from llamaloom.server.models.loadable import Loadable, kind_of
from llamaloom.server.models.model import ENGINES, Adapted, Engine, Kind, Served, printable
from llamaloom.server.models.pool import Registry

Also: TypeAlias = "Iterable[Source | Engine] | Mapping[str, Source | Engine]"

_logger = logging.getLogger("llamaloom")


class Catalog:
    """Gathers models after `defaults`. Those from a source are opened with `options`."""

    def __init__(
        self, defaults: Sequence[Served[Any]], options: Mapping[str, Any], limits: Limits
    ) -> None:
        self._defaults = defaults
        self._options = check_keywords(options, LLMOptions)
        self._on_progress = self._options.pop("on_progress", None)
        self._limits = limits
        self._others: list[Served[Any]] = []
        self._aliases: dict[str, Served[Any]] = {}
        self._files = {one.path.resolve(): one for one in defaults if one.path}

    def add(self, given: Source | Engine, name: str | None = None) -> None:
        """Serve an engine, or a source, which is downloaded now and loaded on request."""
        for kind, engine in ENGINES.items():
            if isinstance(given, engine):
                return self._add(Served(kind, given, name, self._limits))
        assert not isinstance(given, Engine)
        return self._add_source(given, name or public_name(given), [])

    def add_cached(self) -> None:
        """Serve every whole model in the cache, under the source that opens it."""
        # They are opened by their paths, and only a source's name gets a faulty import made again.
        for cached in cached_names():
            if cached.in_doubt:
                with suppress(ll.ModelError):
                    resolve(cached.shortest, on_progress=self._on_progress)
        for cached in cached_names():
            name, longer = map(printable, map(cached.public, (cached.shortest, cached.source)))
            try:
                self._add_source(cached.path, name, [longer])
            except (ll.ModelError, ll.InputError) as error:
                _logger.warning("%s is left out: %s", name, error.cause)

    def add_adapter(self, name: str, file: Source) -> None:
        """Serve an adapter on the first generator."""
        base = next((one for one in self._models if one.kind is Kind.GENERATOR), None)
        if base is None:
            raise ll.InputError(f"The adapter {name} needs a generating model to go on.")
        if not isinstance(file, str | os.PathLike):
            raise ll.InputError(f"An adapter is the path of a GGUF file, not {file!r:.80}.")
        checks.path(file)
        info = read_gguf(os.path.expanduser(file))
        if info.metadata.get("general.type") != "adapter":
            raise ll.ModelError(f"{info.paths[0]} is not a LoRA adapter.")
        self._add(Adapted(base, name, info.paths[0], self._limits))

    def registry(self, idle_seconds: float | None) -> Registry:
        """What has been gathered."""
        if not self._models:
            raise ll.InputError("There is nothing to serve. Pass llm, embedder, reranker or also.")
        if idle_seconds is not None:
            idle_seconds = checks.number("idle_seconds", idle_seconds, 0)
        return Registry(self._defaults, self._others, self._aliases, self._limits, idle_seconds)

    @property
    def _models(self) -> list[Served[Any]]:
        return [*self._defaults, *self._others]

    def _add_source(self, source: Source, name: str, aliases: list[str]) -> None:
        path = resolve(source, on_progress=self._on_progress)
        if (served := self._files.get(path.resolve())) is None:
            info = read_gguf(path)
            served = added = Loadable(kind_of(info), source, name, self._options, self._limits)
            added.fetch(self._on_progress, info)
            self._add(added)
            self._files[path.resolve()] = added
        elif name != served.name:
            self._check_free(name, served)
        for alias in (name, *aliases):
            self._aliases.setdefault(alias, served)

    def _add(self, served: Served[Any]) -> None:
        if served.name:
            self._check_free(served.name, served)
        self._others.append(served)

    def _check_free(self, name: str, served: Served[Any]) -> None:
        holder = next((one for one in self._models if one.name == name), self._aliases.get(name))
        if holder not in (None, served):
            raise ll.InputError(
                f"Two models are named {name!r}.", remedy="Give one of them another name."
            )


def named_items(keyword: str, given: object) -> list[tuple[str | None, Any]]:
    """The items of a mapping from names, or of a list, which have none."""
    if isinstance(given, Mapping):
        for name in given:
            if not checks.text(f"A name in {keyword}", name).strip():
                raise ll.InputError(f"A name in {keyword} is empty.")
        return [(printable(name), item) for name, item in given.items()]
    alone = isinstance(given, str | bytes) or not isinstance(given, Iterable)
    return [(None, item) for item in ([given] if alone else given)]  # type: ignore[attr-defined]


def public_name(source: Source) -> str:
    """A repository goes by its name, and a file by its stem. Clients never see a path."""
    found = find_source(source)
    if isinstance(found, HubSource):
        return source if isinstance(source, str) and parse_hub(source) else spelled(found)
    return printable(os.path.basename(spelled(found)) if found.path.is_dir() else found.path.stem)
