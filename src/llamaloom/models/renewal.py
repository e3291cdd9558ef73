"""Imports that a fault of release 0.1 may have touched, and what was saved with them.

A faulty import is made again, and the old file is kept. The entry remembers the fingerprints that
each import replaces, so jobs and state files outlive the old file too.
"""

from __future__ import annotations

import logging
from contextlib import suppress
from pathlib import Path

from llamaloom.errors import ModelError
from llamaloom.models.cache import Entry
from llamaloom.models.inspection import fingerprint, read_gguf
from llamaloom.models.sources import gguf_models, imported_projector

_OLD = "-OLD"
# Stands for the type of a source that names none.
_DEFAULT = "default"

_logger = logging.getLogger("llamaloom")


def in_doubt(entry: Entry, path: Path, kind: str | None) -> bool:
    """Whether `path`, found for the type `kind`, is an import to compare with its source."""
    if path != entry.imported(path.stem) or path.stem.endswith(_OLD):
        return False
    if (checked := entry.record().get("checked", {}).get(kind or _DEFAULT)) is not None:
        return not checked
    with suppress(ModelError):
        info = read_gguf(path)
        # The faults were in encoders' settings, tied heads, and SmolVLM's default type.
        return not info.tensor("output.weight") or imported_projector(path).is_file()
    return False


def note_checked(entry: Entry, path: Path, default_type: str, checked: bool) -> None:
    """Record whether the import is known to agree with its source. The caller holds the lock."""
    kinds = [path.stem, _DEFAULT] if path.stem == default_type else [path.stem]
    entry.update(checked=entry.record().get("checked", {}) | dict.fromkeys(kinds, checked))


def note_replaced(entry: Entry, path: Path, fingerprints: list[str]) -> None:
    """Record that the import stands for those earlier ones. The caller holds the lock."""
    if fingerprints:
        known = sorted({*earlier_fingerprints(path), *fingerprints})
        entry.update(replaces=entry.record().get("replaces", {}) | {path.stem: known})


def note_kept(entry: Entry, path: Path, old: Path) -> None:
    """`note_replaced`, for an earlier import that is still there. The user is told of it."""
    note_replaced(entry, path, [fingerprint(read_gguf(old))])
    source = entry.record().get("source")
    _logger.warning(
        "%s was imported again, to correct it. The old import is kept for the jobs that began "
        "with it; `llamaloom rm %s` removes it.",
        source,
        f"{source}:{old.stem}",
    )


def swap(path: Path, new: Path) -> Path:
    """Move the import `new` to `path`, with its projector. Returns where the old one went."""
    old = path.replace(path.with_stem(path.stem + _OLD))
    for source, target in ((path, old), (new, path)):
        if imported_projector(source).is_file():
            imported_projector(source).replace(imported_projector(target))
    new.replace(path)
    return old


def earlier_fingerprints(path: Path) -> list[str]:
    """Those of the imports that the model at `path` replaces."""
    entry = Entry(path.parent.parent)
    record = entry.record() if path == entry.imported(path.stem) else {}
    found = record.get("replaces", {}).get(path.stem)
    return list(map(str, found)) if isinstance(found, list) else []


def model_of_job(path: Path, begun: object) -> tuple[Path, str]:
    """The file for a job that names `path`, and the fingerprint that the job knows it by.

    `begun` is the fingerprint with which a resumed job began.
    """
    if begun not in earlier_fingerprints(path):
        return path, fingerprint(read_gguf(path))
    imports = map(path.with_name, gguf_models([each.name for each in path.parent.iterdir()]))
    kept = next((each for each in imports if fingerprint(read_gguf(each)) == begun), None)
    _logger.warning(
        "The job began with an earlier import of this model, and goes on with %s. To do every "
        "row with the corrected one, pass --overwrite in place of --resume.",
        "it" if kept else "the corrected one",
    )
    return kept or path, str(begun)
