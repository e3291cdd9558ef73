"""The cache of downloaded and imported models. docs/models.md describes its layout."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llamaloom.errors import ModelError
from llamaloom.host.files import cache_root, written_atomically
from llamaloom.models.other_caches import snapshots
from llamaloom.models.progress import OnProgress, Progress
from llamaloom.models.shards import shard_names
from llamaloom.models.sources import (
    HubSource,
    choose_gguf,
    gguf_models,
    imported_projector,
    parse_hub,
    source_text,
    split_type,
    type_in_name,
    usual_gguf,
)

# Version 1 has none of "checked", "replaces" and "unreachable".
_VERSION = 2
_FIELDS: dict[str, type] = {"source": str, "gguf_files": list, "default_type": str, "stamp": str}
_FIELDS |= {"checked": dict, "replaces": dict, "unreachable": float}


@dataclass(frozen=True)
class CachedModel:
    """A model in the cache, with a source that opens it. A partial download has no `type`."""

    source: str
    type: str | None
    paths: tuple[Path, ...]

    @property
    def size(self) -> int:
        """The bytes that it takes on disk."""
        return sum(path.stat().st_size for path in self.paths)


@dataclass(frozen=True)
class Entry:
    """The folder for all that came from one hub repository or one local folder."""

    folder: Path

    @classmethod
    def for_repo(cls, repo: str) -> Entry:
        """The entry of a repository. The hub ignores case in names, and so does the cache."""
        return cls(cache_root() / "hub" / repo.lower())

    @classmethod
    def for_folder(cls, path: Path) -> Entry:
        """The entry of a local folder of safetensors."""
        key = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:16]
        return cls(cache_root() / "local" / key)

    @property
    def partial(self) -> Path:
        """The folder of downloads that are not yet part of a model."""
        return self.folder / "partial"

    def downloaded(self, name: str) -> Path:
        """Where the repository's GGUF of that name belongs."""
        return self.folder / "files" / name

    def imported(self, kind: str) -> Path:
        """Where the import of that type belongs."""
        return self.folder / "imported" / f"{kind}.gguf"

    def record(self) -> dict[str, Any]:
        """The contents of entry.json; `{}` if that is absent or unreadable."""
        try:
            record = json.loads((self.folder / "entry.json").read_bytes())
        except (OSError, ValueError):
            return {}
        if not isinstance(record, dict) or record.get("version") not in (1, _VERSION):
            return {}
        return {key: value for key, value in record.items() if type(value) is _FIELDS.get(key)}

    def update(self, **values: Any) -> None:
        """Change entry.json. The caller holds the lock."""
        with written_atomically(self.folder / "entry.json") as temporary:
            temporary.write_text(json.dumps({"version": _VERSION, **self.record(), **values}))

    def find(self, file: str | None, kind: str | None) -> Path | None:
        """The first shard of the model that is asked for, if all of it is here."""
        record = self.record()
        choice = kind or record.get("default_type")
        if file is None and choice and self.imported(choice).is_file():
            return self.imported(choice)
        source = HubSource(record.get("source", ""), file, kind)
        return find_gguf(self.downloaded(""), source, record.get("gguf_files", []))

    def models(self) -> list[CachedModel]:
        """What the entry holds."""
        source = self.record().get("source")
        if source is None and self.folder.parent.parent == cache_root() / "hub":
            source = f"{self.folder.parent.name}/{self.folder.name}"
        if source is None:
            return []
        models = [
            CachedModel(
                f"{source}:{path.stem}",
                path.stem,
                (path, *filter(os.path.isfile, [imported_projector(path)])),
            )
            for path in sorted(self.folder.glob("imported/*.gguf"))
            if gguf_models([path.name])
        ]
        files = self.downloaded("")
        names = [path.relative_to(files).as_posix() for path in files.rglob("*") if path.is_file()]
        for first in sorted({shard_names(name)[0] for name in names}):
            paths = tuple(self.downloaded(name) for name in shard_names(first) if name in names)
            models.append(CachedModel(f"{source}/{first}", type_in_name(first) or "GGUF", paths))
        left = ("partial/*", "imported/*.tmp", "transfer/**/*.incomplete")
        partial = tuple(path for pattern in left for path in self.folder.glob(pattern))
        return [*models, CachedModel(source, None, partial)] if partial else models

    @contextmanager
    def locked(self, name: str, on_progress: OnProgress) -> Iterator[None]:
        """Hold the entry against other threads and processes. The wait can be cancelled."""
        import filelock

        # The lock lies outside the entry, so that removing the entry does not remove it.
        key = hashlib.sha256(self.folder.relative_to(cache_root()).as_posix().encode())
        path = cache_root() / "locks" / key.hexdigest()[:16]
        lock = filelock.FileLock(path)
        while not lock.is_locked:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                lock.acquire(timeout=0.25)
            except filelock.Timeout:
                on_progress(Progress("download", name, 0, 0))
            except OSError as error:
                raise ModelError(
                    f"The cache at {cache_root()} cannot be written: {error.strerror or error}.",
                    remedy="Set LLAMALOOM_CACHE to a folder that can.",
                ) from error
        try:
            # Only a killed process leaves these behind.
            for leftover in [*self.folder.glob("*.tmp"), *self.folder.glob("imported/*.tmp")]:
                leftover.unlink()
            yield
        finally:
            lock.release()


def find_gguf(folder: Path, source: HubSource, names: Collection[str]) -> Path | None:
    """The first shard of the one of `names` that `source` stands for, if `folder` has all of it."""

    def whole(file: str | None) -> Path | None:
        paths = [folder / name for name in shard_names(file)] if file else []
        return paths[0] if paths and all(map(os.path.isfile, paths)) else None

    if source.file:
        return whole(source.file)
    # Early builds chose among the usual types only, and what they fetched still opens.
    usual = None if source.type else whole(usual_gguf(names))
    return usual or whole(choose_gguf(source.repo, names, source.type))


def cached_models() -> list[CachedModel]:
    """Everything in the cache."""
    root = cache_root()
    folders = [*sorted(root.glob("hub/*/*")), *sorted(root.glob("local/*"))]
    return [model for folder in folders for model in Entry(folder).models()]


def remove(source: str, on_progress: OnProgress) -> list[tuple[str, int]]:
    """Delete one cached model, or all that came from a repository or folder.

    Returns the source and size of each. Files outside the cache are never touched.
    """
    entry, file, kind = _entry_of(source_text(source))
    if not entry.folder.is_dir():
        raise _not_cached(source)
    with entry.locked(source, on_progress):
        models = doomed = entry.models()
        if file or kind:
            first = entry.downloaded(shard_names(file)[0]) if file else entry.find(None, kind)
            doomed = [model for model in models if first in model.paths]
        if not doomed and (file or kind or _held_by_others(source)):
            raise _not_cached(source)
        removed = [(model.source, model.size) for model in doomed]
        if doomed == models:
            shutil.rmtree(entry.folder)
        else:
            for path in (path for model in doomed for path in model.paths):
                path.unlink()
    return removed


def _entry_of(source: str) -> tuple[Entry, str | None, str | None]:
    # Unlike opening, this must work for a local folder that no longer exists.
    if not source.startswith("hf:"):
        for folder, kind in ((source, None), split_type(source)):
            entry = Entry.for_folder(Path(os.path.expanduser(folder)))
            if entry.folder.is_dir():
                return entry, None, kind
    hub = parse_hub(source)
    if hub is None:
        raise _not_cached(source)
    return Entry.for_repo(hub.repo), hub.file, hub.type


def _held_by_others(source: str) -> list[Path]:
    hub = parse_hub(source)
    return snapshots(hub.repo) if hub else []


def _not_cached(source: str) -> ModelError:
    if held := _held_by_others(source):
        return ModelError(
            f"{source} is not in the cache. The files in {held[0]} were fetched by another tool.",
            remedy="Remove those with `hf cache rm`.",
        )
    return ModelError(f"{source} is not in the cache. `llamaloom list` shows what is.")
