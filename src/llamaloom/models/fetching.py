"""From a source to a GGUF on disk: pick, download and import, each only if it is needed."""

from __future__ import annotations

import errno
import hashlib
import json
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from llamaloom.errors import ModelError
from llamaloom.host.files import cache_root, stamp
from llamaloom.models.cache import Entry
from llamaloom.models.header import read_header
from llamaloom.models.importer.checkpoint import Checkpoint, describing_files, has_weights
from llamaloom.models.importer.types import Quantize, check_import_type
from llamaloom.models.progress import OnProgress
from llamaloom.models.shards import shard_names
from llamaloom.models.sources import (
    HubSource,
    LocalSource,
    choose_gguf,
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
    with _disk_errors():
        if isinstance(source, HubSource):
            return _from_hub(source, quantize, on_progress)
        if source.path.is_dir():
            return _from_folder(source, quantize, on_progress)
    first = source.path.with_name(shard_names(source.path.name)[0])
    return first if os.path.exists(first) else source.path


def gguf_names(repo: str, on_progress: OnProgress) -> list[str]:
    """The repository's GGUF files, as the cache remembers them if it does."""
    entry = Entry.for_repo(repo)
    if "gguf_files" not in entry.record():
        with _disk_errors(), entry.locked(repo, on_progress):
            _list(entry, repo)
    names = entry.record()["gguf_files"]
    return [name for name in names if isinstance(name, str) and is_plain_path(name)]


def fetch_file(repo: str, file: str, on_progress: OnProgress) -> Path:
    """One GGUF of a repository."""
    entry = Entry.for_repo(repo)
    if path := entry.find(file, None):
        return path
    with _disk_errors(), entry.locked(repo, on_progress):
        return entry.find(file, None) or _download_gguf(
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


def _from_hub(source: HubSource, quantize: Quantize, on_progress: OnProgress) -> Path:
    entry = Entry.for_repo(source.repo)
    if path := entry.find(source.file, source.type):
        return path
    with entry.locked(source.repo, on_progress):
        # Whoever held the lock may have done the work.
        if path := entry.find(source.file, source.type):
            return path
        names = _list(entry, source.repo)
        if path := entry.find(source.file, source.type):
            return path
        file = source.file or choose_gguf(source.repo, names, source.type)
        if file:
            return _download_gguf(entry, source.repo, shard_names(file), names, on_progress)
        _require_weights(source.repo, names, source.type)
        return _import_from_hub(entry, source, names, quantize, on_progress)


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


def _import_from_hub(
    entry: Entry, source: HubSource, names: list[str], quantize: Quantize, on_progress: OnProgress
) -> Path:
    from llamaloom.models import hub
    from llamaloom.models.importer.plan import plan_import
    from llamaloom.models.importer.writer import write_model

    files = hub.download(source.repo, describing_files(names), entry.partial, on_progress)
    try:
        plan = plan_import(Checkpoint(source.repo, files))
        entry.update(default_type=plan.default_type)
        kind = source.type or plan.default_type
        if not entry.imported(kind).is_file():
            shards = plan.checkpoint.weight_files(names)
            weights = hub.download(source.repo, shards, entry.partial, on_progress)
            target = entry.imported(kind)
            write_model(plan, weights, target, kind, quantize=quantize, on_progress=on_progress)
            files |= weights
    finally:
        # After a failure the weights stay, so that the next try need not download them.
        for path in files.values():
            path.unlink()
    return entry.imported(kind)


def _from_folder(source: LocalSource, quantize: Quantize, on_progress: OnProgress) -> Path:
    folder = source.path.resolve()
    names = folder_names(folder)
    if file := choose_gguf(str(source.path), names, source.type):
        return source.path / file
    _require_weights(str(source.path), names, source.type)
    checkpoint = Checkpoint(str(folder), {name: folder / name for name in describing_files(names)})
    weights = {name: folder / name for name in checkpoint.weight_files(names)}
    stamps = {name: stamp(path) for name, path in {**checkpoint.files, **weights}.items()}
    with checkpoint.reading("config.json"):
        if checkpoint.json("config.json").get("is_causal") is False:
            # The first release imported these as causal, and such a file must not be taken again.
            stamps["is_causal"] = "false"
    version = hashlib.sha256(json.dumps(stamps, sort_keys=True).encode()).hexdigest()
    entry = Entry.for_folder(folder)

    def current() -> Path | None:
        return entry.find(None, source.type) if entry.record().get("stamp") == version else None

    if path := current():
        return path
    from llamaloom.models.importer.plan import plan_import
    from llamaloom.models.importer.writer import write_model

    with entry.locked(checkpoint.name, on_progress):
        if path := current():
            return path
        plan = plan_import(checkpoint)
        kind = source.type or plan.default_type
        target = entry.imported(kind)
        if entry.record().get("stamp") != version and target.parent.exists():
            shutil.rmtree(target.parent)
        entry.update(source=checkpoint.name, default_type=plan.default_type, stamp=version)
        write_model(plan, weights, target, kind, quantize=quantize, on_progress=on_progress)
        return target


def _require_weights(owner: str, names: Collection[str], kind: str | None) -> None:
    if not has_weights(names):
        raise no_model_error(owner, names, kind)
    check_import_type(owner, kind)
