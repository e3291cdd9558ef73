"""From a source to a GGUF on disk: pick, download and import, each only if it is needed."""

from __future__ import annotations

import errno
import hashlib
import json
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from llamaloom.errors import ModelError
from llamaloom.host.files import cache_root, stamp
from llamaloom.models.cache import Entry, find_gguf
from llamaloom.models.header import read_header
from llamaloom.models.importer.checkpoint import has_weights
from llamaloom.models.importer.types import Quantize, check_import_type
from llamaloom.models.importing import HubOrigin, Importer, Origin
from llamaloom.models.other_caches import files_in, snapshots
from llamaloom.models.progress import OnProgress
from llamaloom.models.shards import shard_names
from llamaloom.models.sources import (
    HubSource,
    LocalSource,
    choose_gguf,
    gguf_projectors,
    is_plain_path,
    no_model_error,
)

_DISK_REMEDIES = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), "Make room"),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "Check the permissions"),
    errno.ENAMETOOLONG: "Check the name",
}


def fetch(source: LocalSource | HubSource, *, quantize: Quantize, on_progress: OnProgress) -> Path:
    """The first shard of the source's GGUF."""
    importer = Importer(quantize, on_progress)
    with _disk_errors():
        if isinstance(source, HubSource):
            return _from_hub(source, importer)
        if source.path.is_dir():
            return _from_folder(source, importer)
    first = source.path.with_name(shard_names(source.path.name)[0])
    return first if os.path.exists(first) else source.path


def gguf_names(repo: str, on_progress: OnProgress) -> list[str]:
    """The repository's GGUF files, as the cache remembers them if it does."""
    entry = Entry.for_repo(repo)
    if "gguf_files" not in entry.record():
        try:
            with _disk_errors(), entry.locked(repo, on_progress):
                _list(entry, repo)
        except ModelError:
            held = [name for snapshot in snapshots(repo) for name in files_in(snapshot)]
            if not gguf_projectors(held):
                raise
            return held
    names = entry.record()["gguf_files"]
    return [name for name in names if isinstance(name, str) and is_plain_path(name)]


def fetch_file(repo: str, file: str, on_progress: OnProgress) -> Path:
    """One GGUF of a repository."""
    entry, source = Entry.for_repo(repo), HubSource(repo, file)
    if path := _on_disk(entry, source):
        return path
    with _disk_errors(), entry.locked(repo, on_progress):
        return _on_disk(entry, source) or _download_gguf(
            entry, repo, shard_names(file), _list(entry, repo), on_progress
        )


def folder_names(folder: Path) -> list[str]:
    """The files in a folder and in those just below it, named as in a repository."""
    files = [*folder.glob("*"), *folder.glob("*/*")]
    return [path.relative_to(folder).as_posix() for path in files if os.path.isfile(path)]


@contextmanager
def _disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _DISK_REMEDIES:
            raise
        raise ModelError(
            f"The model could not be brought into the cache at {cache_root()}: {error}.",
            remedy=f"{_DISK_REMEDIES[error.errno]}, or set LLAMALOOM_CACHE to another folder.",
        ) from error


def _list(entry: Entry, repo: str) -> list[str]:
    from llamaloom.models import hub

    names = hub.list_files(repo)
    entry.update(source=repo, gguf_files=[n for n in names if n.lower().endswith(".gguf")])
    return names


def _on_disk(entry: Entry, source: HubSource) -> Path | None:
    """The model in our cache, or else where another tool has put it."""
    if path := entry.find(source.file, source.type):
        return path
    for snapshot in snapshots(source.repo):
        # Only the repository's whole list can tell which file a name with no type stands for.
        names = entry.record().get("gguf_files", files_in(snapshot) if source.type else [])
        if path := find_gguf(snapshot, source, names):
            return path
    return None


def _from_hub(source: HubSource, importer: Importer) -> Path:
    entry, repo, on_progress = Entry.for_repo(source.repo), source.repo, importer.on_progress
    if path := _on_disk(entry, source):
        reach = partial(HubOrigin.reach, repo, entry, on_progress)
        return importer.renewed(entry, path, source.type, reach)
    with entry.locked(repo, on_progress):
        # Whoever held the lock may have done the work.
        if path := _on_disk(entry, source):
            return path
        try:
            names = _list(entry, repo)
        except ModelError:
            if path := _without_hub(entry, source, importer):
                return path
            raise
        if path := _on_disk(entry, source):
            return path
        file = source.file or choose_gguf(repo, names, source.type)
        if file:
            return _download_gguf(entry, repo, shard_names(file), names, on_progress)
        _require_weights(repo, names, source.type)
        with closing(HubOrigin(repo, names, entry, on_progress)) as origin:
            return importer.make(entry, origin, source.type)


def _without_hub(entry: Entry, source: HubSource, importer: Importer) -> Path | None:
    """The best that can be had from what other tools have fetched."""
    for snapshot in snapshots(source.repo):
        files = files_in(snapshot)
        if path := find_gguf(snapshot, source, files):
            return path
        if not source.file and has_weights(files):
            check_import_type(source.repo, source.type)
            entry.update(source=source.repo)
            # A tool may have fetched only the files that it reads, so the hub has the last word.
            return importer.make(entry, Origin(source.repo, files), source.type, checked=False)
    return None


def _download_gguf(
    entry: Entry, repo: str, shards: list[str], names: list[str], on_progress: OnProgress
) -> Path:
    from llamaloom.models import hub

    missing = [shard for shard in shards if shard not in names]
    if missing:
        offered = [name for name in names if name.lower().endswith(".gguf")]
        raise ModelError(
            f"{repo} has no file {missing[0]}. Its GGUF files: {', '.join(offered[:20]) or 'none'}."
        )
    for name, path in hub.download(repo, shards, entry.partial, on_progress).items():
        try:
            read_header(path)
        except ModelError as error:
            path.unlink()
            cause = error.cause.replace(str(path), f"{repo}/{name}")
            raise ModelError(cause, remedy=error.remedy) from None
        entry.downloaded(name).parent.mkdir(parents=True, exist_ok=True)
        path.replace(entry.downloaded(name))
    return entry.downloaded(shards[0])


def _from_folder(source: LocalSource, importer: Importer) -> Path:
    folder = source.path.resolve()
    names = folder_names(folder)
    if file := choose_gguf(str(source.path), names, source.type):
        return source.path / file
    entry = Entry.for_folder(folder)
    kept = source.type and entry.find(None, source.type)
    _require_weights(str(source.path), names, None if kept else source.type)
    origin = Origin(str(folder), {name: folder / name for name in names})
    checkpoint = origin.checkpoint
    stamps = {name: stamp(path) for name, path in {**checkpoint.files, **origin.weights()}.items()}
    with checkpoint.reading("config.json"):
        if checkpoint.json("config.json").get("is_causal") is False:
            # Early builds imported these as causal, and such a file must not be taken again.
            stamps["is_causal"] = "false"
    version = hashlib.sha256(json.dumps(stamps, sort_keys=True).encode()).hexdigest()

    def current() -> Path | None:
        return entry.find(None, source.type) if entry.record().get("stamp") == version else None

    if path := current():
        return importer.renewed(entry, path, source.type, lambda: origin)
    check_import_type(str(source.path), source.type)
    with entry.locked(checkpoint.name, importer.on_progress):
        if path := current():
            return path
        # A folder that is refused keeps its last import.
        default = origin.plan.default_type
        if entry.record().get("stamp") != version:
            if (imports := entry.imported(default).parent).exists():
                shutil.rmtree(imports)
            fresh: dict[str, object] = {"default_type": default, "checked": {}, "replaces": {}}
            entry.update(source=checkpoint.name, stamp=version, **fresh)
        return importer.make(entry, origin, source.type)


def _require_weights(owner: str, names: Collection[str], kind: str | None) -> None:
    if not has_weights(names):
        raise no_model_error(owner, names, kind)
    check_import_type(owner, kind)
