"""Fills a cache entry with the import of a checkpoint, wherever the checkpoint's files are.

The importer proper is loaded only when there is work for it, because it is slow to load.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from llamaloom.errors import ModelError
from llamaloom.host.lazy import cached_property
from llamaloom.models import renewal
from llamaloom.models.cache import Entry
from llamaloom.models.importer.checkpoint import Checkpoint, describing_files
from llamaloom.models.importer.types import Quantize
from llamaloom.models.inspection import read_gguf
from llamaloom.models.progress import OnProgress

if TYPE_CHECKING:
    from llamaloom.models.importer.plan import Plan

_LONG_WAIT_SECONDS = 2.0
_RETRY_SECONDS = 24 * 3600

_logger = logging.getLogger("llamaloom")


class Origin:
    """A checkpoint whose `files` are on disk, by their names."""

    def __init__(self, name: str, files: Mapping[str, Path]) -> None:
        self._name, self._files = name, dict(files)
        self._names: Collection[str] = list(files)

    @cached_property
    def checkpoint(self) -> Checkpoint:
        """Its small files."""
        return Checkpoint(self._name, self._get(describing_files(self._names)))

    @cached_property
    def plan(self) -> Plan:
        """What its GGUF is to hold."""
        from llamaloom.models.importer.plan import plan_import

        return plan_import(self.checkpoint)

    def weights(self) -> dict[str, Path]:
        """The files that hold its tensors."""
        return self._get(self.checkpoint.weight_files(self._names))

    def tensor_names(self) -> Collection[str]:
        """The names of those tensors."""
        from llamaloom.models.importer.weights import list_weights

        return list_weights(self._name, self.weights())

    def drop_weights(self) -> None:
        """Delete those that were downloaded, now that the import is made."""

    def close(self) -> None:
        """Delete the small files that were downloaded. After a failure the weights stay."""

    def _get(self, names: list[str]) -> dict[str, Path]:
        return {name: self._files[name] for name in names}


class HubOrigin(Origin):
    """A repository with these file `names`. Each is downloaded when it is first needed."""

    def __init__(
        self, repo: str, names: Collection[str], entry: Entry, on_progress: OnProgress
    ) -> None:
        super().__init__(repo, {})
        self._names, self._folder, self._on_progress = names, entry.partial, on_progress

    @classmethod
    def reach(cls, repo: str, entry: Entry, on_progress: OnProgress) -> HubOrigin | None:
        """The repository, if the hub gives it. A hub that hangs is left alone for a day."""
        from llamaloom.models import hub

        start = time.time()
        if 0 <= start - entry.record().get("unreachable", 0) < _RETRY_SECONDS:
            return None
        try:
            return cls(repo, hub.list_files(repo), entry, on_progress)
        except ModelError:
            if time.time() - start >= _LONG_WAIT_SECONDS:
                with suppress(OSError, ModelError), entry.locked(repo, on_progress):
                    entry.update(unreachable=start)
            return None

    def tensor_names(self) -> Collection[str]:
        from llamaloom.models import hub

        first, *others = self.checkpoint.weight_files(self._names)
        if others:
            return self.checkpoint.indexed_tensors(self._names)
        if first.endswith(".safetensors"):
            return hub.tensor_names(self._name, first)
        return super().tensor_names()

    def drop_weights(self) -> None:
        self._drop(list(self._files))

    def close(self) -> None:
        self._drop(describing_files(self._names))

    def _get(self, names: list[str]) -> dict[str, Path]:
        from llamaloom.models import hub

        if new := [name for name in names if name not in self._files]:
            fetched = hub.download(self._name, new, self._folder, self._on_progress, borrow=True)
            self._files |= fetched
        return super()._get(names)

    def _drop(self, names: list[str]) -> None:
        for name in names:
            # A file anywhere else is another tool's.
            if (path := self._files.pop(name, None)) and path.parent == self._folder:
                path.unlink()


@dataclass(frozen=True)
class Importer:
    """Makes imports, and makes faulty ones again."""

    quantize: Quantize
    on_progress: OnProgress

    def make(self, entry: Entry, origin: Origin, kind: str | None, *, checked: bool = True) -> Path:
        """The import of that type, or of the default one. The caller holds the lock."""
        default = origin.plan.default_type
        target = entry.imported(kind or default)
        if not target.is_file():
            renewal.note_replaced(entry, target, self._write(origin, target))
            renewal.note_checked(entry, target, default, checked)
        if kind is None or "default_type" not in entry.record():
            entry.update(default_type=default)
        origin.drop_weights()
        return target

    def renewed(
        self, entry: Entry, path: Path, kind: str | None, reach: Callable[[], Origin | None]
    ) -> Path:
        """`path`, the model that was found for `kind`, or what corrects it if it is faulty."""
        if not renewal.in_doubt(entry, path, kind) or (origin := reach()) is None:
            return path
        try:
            with entry.locked(path.name, self.on_progress), closing(origin):
                if renewal.in_doubt(entry, path, kind):
                    self._renew(entry, path, kind, origin)
        except (ModelError, OSError) as error:
            _logger.warning("%s may be a faulty import, and cannot be made again: %s", path, error)
        return entry.find(None, kind) or path

    def _renew(self, entry: Entry, path: Path, kind: str | None, origin: Origin) -> None:
        default = origin.plan.default_type
        target = entry.imported(kind or default)
        if target.is_file() and _is_faulty(target, origin):
            # The old import stays in its place until the new one is whole.
            new = entry.partial / target.name
            renewal.note_replaced(entry, target, self._write(origin, new))
            renewal.note_kept(entry, target, renewal.swap(target, new))
        self.make(entry, origin, kind)
        if target != path:
            renewal.note_kept(entry, target, path)
        renewal.note_checked(entry, target, default, True)

    def _write(self, origin: Origin, target: Path) -> list[str]:
        from llamaloom.models.importer.writer import write_model

        return write_model(
            origin.plan,
            origin.weights(),
            target,
            target.stem,
            quantize=self.quantize,
            on_progress=self.on_progress,
        )


def _is_faulty(path: Path, origin: Origin) -> bool:
    from llamaloom.models.importer.heads import HEAD, leaves_out_head, with_own_head
    from llamaloom.models.importer.weights import list_weights

    plan = origin.plan
    # Each step costs more than the one before it, and the last downloads the weights.
    if leaves_out_head(plan, [HEAD]) and leaves_out_head(plan, origin.tensor_names()):
        plan = with_own_head(plan, list_weights(plan.checkpoint.name, origin.weights()))
    return not plan.is_met_by(read_gguf(path))
