"""The server's models by name: gathered and downloaded at the start, then looked up."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeAlias

import llamaloom as ll
from llamaloom.api.llm.llm import LLMOptions
from llamaloom.api.model import Source
from llamaloom.api.options import check_keywords
from llamaloom.host import checks
from llamaloom.models import ollama_store
from llamaloom.models.inspection import read_gguf
from llamaloom.models.names import cached_names, find_source, spelled
from llamaloom.models.sources import HubSource, OllamaSource, parse_hub, type_in_name
from llamaloom.runtime.sources import resolve
from llamaloom.server.http.errors import Refusal
from llamaloom.server.http.limits import Limits
from llamaloom.server.http.queue import Queue
from llamaloom.server.models.adapter import ServedAdapter
from llamaloom.server.models.config import ConfiguredModel
from llamaloom.server.models.kinds import ENGINES, Engine, Kind, kind_of
from llamaloom.server.models.model import ServedModel, State, printable
from llamaloom.server.models.presets import stored_presets
from llamaloom.server.models.source import ModelSource
from llamaloom.server.models.spelling import meant
from llamaloom.server.models.variant import ServedVariant

Also: TypeAlias = "Iterable[Source | Engine] | Mapping[str, Source | Engine]"

_logger = logging.getLogger("llamaloom")


class Catalog:
    """`defaults` are at most one model of each kind. Sources added later get `options`."""

    def __init__(
        self, defaults: Sequence[ServedModel], options: Mapping[str, Any], limits: Limits
    ) -> None:
        self.defaults = defaults
        self.models = list(defaults)
        self._options = check_keywords(options, LLMOptions)
        self._on_progress = self._options.pop("on_progress", None)
        self._limits = limits
        self._aliases: dict[str, ServedModel] = {}
        # By its file and by the options that are its own.
        self._engines = {
            _key(one.path, one.source.own if one.source else {}): one
            for one in defaults
            if one.path
        }

    @property
    def several(self) -> bool:
        """Whether the route alone no longer says which model is meant."""
        return len(self.models) > max(1, len(self.defaults))

    @property
    def listed(self) -> list[ServedModel]:
        """The models to show to clients, the defaults first."""
        return [m for m in self.models if m in self.defaults or m.base.state is not State.FAILED]

    def named(self, name: str) -> ServedModel:
        """The model of that name, however it is typed."""
        fitting = self._meant(name, self.models)
        if len(fitting) == 1:
            return fitting[0]
        if fitting:
            raise _not_found(f"{name!r:.80} could mean several models:", fitting)
        for model in self.models:
            if not model.name:
                model.check_ready()
        raise _not_found(f"There is no model {name!r:.80}. This server has", self.models)

    def find(self, kind: Kind | None, name: str) -> ServedModel:
        """The model for a request that needs one of `kind`, or of any kind."""
        fitting = [one for one in self.models if kind in (None, one.kind)]
        if kind and not fitting:
            raise Refusal(f"This server has no {kind.value}.", status=404, code="model_not_found")
        if not (name and self.several):
            return (self._meant(name, fitting) or fitting)[0]
        if kind is Kind.GENERATOR and len(fitting) == 1 and not self._meant(name, self.models):
            # Agents ask for their maker's models by name, whatever they are told.
            return fitting[0]
        if found := self._lookup(name, fitting):
            candidates = [found]
        else:
            candidates = [one for one in self._meant(name, self.models) if one in fitting]
        if (found := candidates[0] if len(candidates) == 1 else self.named(name)) not in fitting:
            assert kind
            raise _not_found(f"{name} is no {kind.value}. This route has", fitting)
        return found

    def add(self, given: Source | Engine, name: str | None = None) -> None:
        """Serve an engine, or a source, which is downloaded now and loaded on request."""
        for kind, engine in ENGINES.items():
            if isinstance(given, engine):
                return self._add(ServedModel(kind, given, name, Queue(self._limits.max_queue)))
        assert not isinstance(given, Engine)
        return self._add_source(given, name or public_name(given), [])

    def add_configured(self, entry: ConfiguredModel) -> None:
        """Serve a model of a config file."""
        with entry.at("source"):
            kind = kind_of(read_gguf(resolve(entry.source, on_progress=self._on_progress)))
        entry.check(kind)
        with entry.at():
            self._add_source(entry.source, entry.name, [], entry)

    def add_ollama(self) -> None:
        """Serve every model that Ollama has downloaded, under its name there."""
        for name in ollama_store.stored_names():
            with _left_out_on_error(name):
                self._add_source(ollama_store.PREFIX + name, printable(name), [])

    def add_cached(self) -> None:
        """Serve every whole model in the cache, under the source that opens it."""
        # They are opened by their paths, and only a source's name gets a faulty import made again.
        for cached in cached_names():
            if cached.in_doubt:
                with suppress(ll.ModelError):
                    resolve(cached.shortest, on_progress=self._on_progress)
        for cached in cached_names():
            name, longer = map(printable, map(cached.public, (cached.shortest, cached.source)))
            with _left_out_on_error(name):
                self._add_source(cached.path, name, [longer])

    def add_adapter(self, name: str, file: Source) -> None:
        """Serve an adapter on the first generator."""
        base = next((one for one in self.models if one.kind is Kind.GENERATOR), None)
        if base is None:
            raise ll.InputError(f"The adapter {name} needs a generating model to go on.")
        if not isinstance(file, str | os.PathLike):
            raise ll.InputError(f"An adapter is the path of a GGUF file, not {file!r:.80}.")
        checks.path(file)
        info = read_gguf(os.path.expanduser(file))
        if not info.is_adapter:
            raise ll.ModelError(f"{info.paths[0]} is not a LoRA adapter.")
        self._add(ServedAdapter(base, name, info.paths[0]))

    def _lookup(self, name: str, among: Sequence[ServedModel]) -> ServedModel | None:
        return next((one for one in among if name and one.name == name), self._aliases.get(name))

    def _meant(self, name: str, among: Sequence[ServedModel]) -> list[ServedModel]:
        if (found := self._lookup(name, among)) and found in among:
            return [found]
        names = [(alias, one) for alias, one in self._aliases.items() if one in among]
        for one in among:
            names.append((one.name, one))
            if ":" not in one.name and one.path and (kind := type_in_name(one.path.name)):
                names.append((f"{one.name}:{kind}", one))
        return meant(name, names)

    def _add_source(
        self, source: Source, name: str, aliases: list[str], entry: ConfiguredModel | None = None
    ) -> None:
        """Names for one file share an engine, unless their options differ."""
        path = resolve(source, on_progress=self._on_progress)
        own, presets = entry.options if entry else {}, stored_presets(source)
        presets = entry.presets.over(presets) if entry else presets
        # Clients look for these names in the list of models, so they cannot be mere aliases.
        given_name = entry or isinstance(find_source(source), OllamaSource)
        if (served := self._engines.get(_key(path, own))) is None:
            info = read_gguf(path)
            kind = kind_of(info)
            files = ModelSource(kind, source, self._options, own)
            files.fetch(self._on_progress, info)
            served = ServedModel(kind, files, name, Queue(self._limits.max_queue), presets=presets)
            self._add(served)
            self._engines[_key(path, own)] = served
        elif presets != served.presets or (given_name and name != served.name):
            self._add(served := ServedVariant(served, name, presets))
        elif name != served.name:
            self._check_free(name, served)
        for alias in (name, *aliases):
            self._aliases.setdefault(alias, served)

    def _add(self, served: ServedModel) -> None:
        if served.name:
            self._check_free(served.name, served)
        self.models.append(served)

    def _check_free(self, name: str, served: ServedModel) -> None:
        if self._lookup(name, self.models) not in (None, served):
            raise ll.InputError(
                f"Two models are named {name!r}.", remedy="Give one of them another name."
            )


def _key(path: Path, own_options: Mapping[str, Any]) -> tuple[Path, str]:
    return path.resolve(), repr(sorted(own_options.items()))


@contextmanager
def _left_out_on_error(name: str) -> Iterator[None]:
    try:
        yield
    except (ll.ModelError, ll.InputError) as error:
        _logger.warning("%s is left out: %s", name, error.cause)


def _not_found(start: str, models: Sequence[ServedModel]) -> Refusal:
    names = ", ".join(dict.fromkeys(one.name for one in models))
    return Refusal(f"{start} {names}.", "model", status=404, code="model_not_found")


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
    if isinstance(found, OllamaSource):
        return printable(found.stored.name)
    if isinstance(found, HubSource):
        return source if isinstance(source, str) and parse_hub(source) else spelled(found)
    return printable(os.path.basename(spelled(found)) if found.path.is_dir() else found.path.stem)
