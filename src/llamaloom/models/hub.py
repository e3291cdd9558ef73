"""List a hub repository and download its files, resuming where an earlier try stopped.

`huggingface_hub` supplies addresses, tokens, proxies and offline mode. Its own downloader drops a
partial file when the process ends, so the transfer is done here wherever plain HTTP serves.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import time
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from llamaloom.errors import ModelError
from llamaloom.host.files import require_space
from llamaloom.models.hub_transfer import transfer
from llamaloom.models.other_caches import copy_of
from llamaloom.models.progress import OnProgress, Progress
from llamaloom.models.sources import is_plain_path

# Seconds to wait before each further try. A try that brings new bytes starts the count again.
RETRY_WAITS = (0.5, 2.0, 5.0)
_SHA256 = re.compile(r"[0-9a-f]{64}")
# The limit of the safetensors format.
_LONGEST_HEADER = 100_000_000


@dataclass(frozen=True)
class _Remote:
    name: str
    url: str
    size: int
    etag: str
    commit: str | None


class _Interrupted(Exception):
    """A transfer failed in a way that another try may get past."""


def list_files(repo: str) -> list[str]:
    """The names of the repository's files."""
    try:
        api = huggingface_hub.HfApi(endpoint=_endpoint())
        info = api.model_info(repo, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except Exception as error:
        raise _explain(repo, error) from error
    return [file.rfilename for file in info.siblings or [] if is_plain_path(file.rfilename)]


def download(
    repo: str, names: Iterable[str], folder: Path, on_progress: OnProgress, *, borrow: bool = False
) -> dict[str, Path]:
    """Bring the named files into `folder`, whole and checked, and say where each one lies.

    With `borrow`, one that another tool's cache has is left there.
    """
    remotes = [_describe(repo, name) for name in names]
    if len({remote.commit for remote in remotes}) > 1:
        raise ModelError(f"{repo} changed while it was being read.", remedy="Try again.")
    borrowed = {remote.name: path for remote in remotes if borrow and (path := _copy(repo, remote))}
    remotes = [remote for remote in remotes if remote.name not in borrowed]
    folder.mkdir(parents=True, exist_ok=True)
    paths = {remote.name: _place(folder, remote) for remote in remotes}
    total = sum(remote.size for remote in remotes)
    held = {name: path.stat().st_size for name, path in paths.items()}
    require_space(folder, total - sum(held.values()), f"Downloading {repo}")
    for remote in remotes:

        def report(size: int, name: str = remote.name) -> None:
            held[name] = size
            on_progress(Progress("download", repo, sum(held.values()), total))

        if remote.size > max(constants.MAX_HTTP_DOWNLOAD_SIZE, held[remote.name]):
            where = {"revision": remote.commit, "endpoint": _endpoint()}
            transfer(repo, remote.name, paths[remote.name], report, **where)
        _fetch(repo, remote, paths[remote.name], report)
    return paths | borrowed


def tensor_names(repo: str, name: str) -> list[str]:
    """Those in a safetensors file, of which only the header is fetched."""
    start = bytearray()
    try:
        with closing(_transfer(repo, _describe(repo, name), 0)) as blocks:
            for block in blocks:
                start += block
                end = 8 + min(int.from_bytes(start[:8], "little"), _LONGEST_HEADER)
                if len(start) >= end:
                    return list(json.loads(start[8:end]))
        raise _Interrupted("the server sent too little")
    except (_Interrupted, ValueError, TypeError) as error:
        raise ModelError(f"The header of {repo}/{name} could not be read: {error}.") from error


def _copy(repo: str, remote: _Remote) -> Path | None:
    return copy_of(repo, remote.name, commit=remote.commit, etag=remote.etag, size=remote.size)


def _endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or constants.ENDPOINT).rstrip("/")


def _describe(repo: str, name: str) -> _Remote:
    url = huggingface_hub.hf_hub_url(repo, name, endpoint=_endpoint())
    try:
        found = huggingface_hub.get_hf_file_metadata(
            url, timeout=constants.HF_HUB_ETAG_TIMEOUT, endpoint=_endpoint()
        )
    except Exception as error:
        raise _explain(f"{repo}/{name}", error) from error
    if found.size is None or not found.etag:
        raise ModelError(
            f"{_endpoint()} gave no size or ETag for {repo}/{name}.", remedy="Check HF_ENDPOINT."
        )
    return _Remote(name, url, found.size, found.etag, found.commit_hash)


def _place(folder: Path, remote: _Remote) -> Path:
    """The partial file for this version of `remote`. Those of other versions are dropped."""
    name, version = (
        hashlib.sha256(t.encode()).hexdigest()[:16] for t in (remote.name, remote.etag)
    )
    path = folder / f"{name}-{version}"
    for other in folder.glob(f"{name}-*"):
        if other != path or other.stat().st_size > remote.size:
            other.unlink()
    path.touch()
    return path


def _fetch(repo: str, remote: _Remote, path: Path, report: Callable[[int], None]) -> None:
    digest, waits = hashlib.sha256(), iter(RETRY_WAITS)
    with path.open("rb+") as file:
        while block := file.read(1 << 20):
            digest.update(block)
        report(file.tell())
        while (start := file.tell()) < remote.size:
            try:
                with closing(_transfer(repo, remote, start)) as blocks:
                    for block in blocks:
                        file.write(block)
                        digest.update(block)
                        report(min(file.tell(), remote.size))
                        if file.tell() > remote.size:
                            break
                if file.tell() < remote.size:
                    raise _Interrupted("the server sent too little")
            except _Interrupted as error:
                if file.tell() > start:
                    waits = iter(RETRY_WAITS)
                if (wait := next(waits, None)) is None:
                    raise ModelError(
                        f"The download of {repo}/{remote.name} stopped at {file.tell():,} of "
                        f"{remote.size:,} bytes: {error}.",
                        remedy="Try again, and it will resume.",
                    ) from error
                time.sleep(wait)
        size = file.tell()
        file.flush()
        os.fsync(file.fileno())
    # The hub's ETag for a large file is its SHA-256.
    if size != remote.size or (
        _SHA256.fullmatch(remote.etag) and digest.hexdigest() != remote.etag
    ):
        path.unlink()
        raise ModelError(
            f"{repo}/{remote.name} arrived damaged: its size or SHA-256 is not what the hub "
            "states. It was discarded; try again."
        )


def _transfer(repo: str, remote: _Remote, start: int) -> Generator[bytes, None, None]:
    """The file's bytes from `start` on."""
    headers = {**build_hf_headers(library_name="llamaloom"), "Accept-Encoding": "identity"}
    if start:
        headers["Range"] = f"bytes={start}-"
    try:
        with huggingface_hub.get_session().stream(
            "GET",
            remote.url,
            headers=headers,
            follow_redirects=True,
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
        ) as response:
            hf_raise_for_status(response)
            # A server that ignores the range sends the whole file.
            skip = 0 if response.status_code == 206 else start
            for block in response.iter_bytes():
                if len(block) > skip:
                    yield block[skip:]
                skip = max(skip - len(block), 0)
    # The HTTP library, and so the tree of its errors, differs between versions of the client.
    except Exception as error:
        if _status(error) in (401, 403, 404):
            raise _explain(f"{repo}/{remote.name}", error) from error
        raise _Interrupted(_summary(error)) from error


def _explain(what: str, error: Exception) -> ModelError:
    status = _status(error)
    if status in (401, 403, 404):
        return ModelError(
            f"{what} is not on disk, and the hub does not have it or will not give it "
            f"(HTTP {status}).",
            remedy="Check the name. For a private or gated model, accept its terms "
            "and set HF_TOKEN.",
        )
    return ModelError(
        f"{what} is not in the cache, and {_endpoint()} did not provide it: {_summary(error)}.",
        remedy="Check the network, or use a model that `llamaloom list` shows.",
    )


def _status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _summary(error: Exception) -> str:
    if status := _status(error):
        return f"HTTP {status}"
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
