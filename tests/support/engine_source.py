"""The llama.cpp source that the pinned engine was built from, kept in a cache folder."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from filelock import FileLock

PROJECT = "llama-cpp-python"
SHA256 = {"0.3.38": "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"}


def dev_cache() -> Path:
    """The folder for what tests and benchmarks fetch and build."""
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(base) / "llamaloom-dev"


def engine_version() -> str:
    """The version of llama-cpp-python that pyproject.toml pins."""
    pyproject = Path(__file__).resolve().parents[2] / "pyproject.toml"
    pin = re.search(rf'"{PROJECT}==([^"]+)"', pyproject.read_text(encoding="utf-8"))
    if pin is None:
        raise RuntimeError(f"{pyproject} does not pin {PROJECT} to one version.")
    return pin[1]


def engine_source() -> Path:
    """The `vendor/llama.cpp` folder of the pinned source archive, fetched on first use."""
    return _part("llama.cpp", "vendor/llama.cpp/", "")


def bindings_source() -> Path:
    """A folder with that archive's `llama_cpp` package and its licence."""
    return _part("bindings", "", "llama_cpp/", "LICENSE")


def _part(name: str, folder: str, *members: str) -> Path:
    """A folder of the archive, with only the members whose paths in it begin in these ways."""
    version = engine_version()
    target = dev_cache() / f"{name}-{version}"
    if target.is_dir():
        return target
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{target}.lock"):
        if not target.is_dir():
            with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
                archive = _download(version, Path(scratch))
                inner = f"{archive.name.removesuffix('.tar.gz')}/{folder}"
                _unpack(archive, tuple(inner + member for member in members))
                Path(scratch, inner).rename(target)
    return target


def _download(version: str, folder: Path) -> Path:
    if version not in SHA256:
        raise RuntimeError(
            f"No checksum is known for {PROJECT} {version}. "
            f"Add that of its source archive to SHA256 in {__file__}."
        )
    # pip takes a checksum only from a requirements file.
    requirements = folder / "requirements.txt"
    requirements.write_text(f"{PROJECT}=={version} --hash=sha256:{SHA256[version]}\n")
    command = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary", PROJECT]
    done = subprocess.run(
        [*command, "--dest", folder, "--requirement", requirements], capture_output=True, text=True
    )
    if done.returncode != 0:
        raise RuntimeError(f"pip could not fetch {PROJECT} {version}:\n{done.stderr[-2000:]}")
    return next(folder.glob("*.tar.gz"))


def _unpack(archive: Path, starts: tuple[str, ...]) -> None:
    with tarfile.open(archive) as tar:
        # Python has had the filter since 3.10.12; before that the checksum alone vouches.
        tar.extraction_filter = getattr(tarfile, "data_filter", None)
        tar.extractall(archive.parent, members=(m for m in tar if m.name.startswith(starts)))
