"""What `hf download`, transformers and llama.cpp have fetched. It is read and never changed.

They share one layout: `snapshots/COMMIT/` has a repository's files under their own names, as
links into `blobs/` where the system has links, and `refs/main` names the commit.
"""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path


def snapshots(repo: str) -> list[Path]:
    """The folders that hold some of the files of the repository's main branch."""
    found = []
    for folder in _folders(repo):
        with suppress(OSError, ValueError):
            if (commit := (folder / "refs" / "main").read_text().strip()).isalnum():
                found.append(folder / "snapshots" / commit)
    return found


def files_in(snapshot: Path) -> dict[str, Path]:
    """The files that have arrived whole, by their names in the repository."""
    paths = filter(os.path.isfile, snapshot.rglob("*"))
    return {path.relative_to(snapshot).as_posix(): path for path in paths}


def copy_of(repo: str, name: str, *, commit: str | None, etag: str, size: int) -> Path | None:
    """That very version of a file, if one of the caches has it."""
    for folder in _folders(repo):
        for path in (folder / "blobs" / etag, folder / "snapshots" / str(commit) / name):
            if os.path.isfile(path) and path.stat().st_size == size:
                return path
    return None


def _folders(repo: str) -> list[Path]:
    from huggingface_hub import constants

    wanted, found = f"models--{repo.replace('/', '--')}".lower(), []
    for root in filter(None, (os.environ.get("LLAMA_CACHE"), constants.HF_HUB_CACHE)):
        with suppress(OSError):
            # The hub ignores case in names, and these caches keep it as it was typed.
            found += [path for path in Path(root).iterdir() if path.name.lower() == wanted]
    return [path.absolute() for path in found]
