"""Fetch a file that is too large for plain HTTP, with `huggingface_hub`'s own transfer.

That transfer cannot be stopped from a callback, so it runs in a child process, which can.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from llamaloom.errors import ModelError

_CHILD = "import huggingface_hub as h, json, sys; h.hf_hub_download(**json.loads(sys.argv[1]))"
_REPORT_EVERY = 0.25


def transfer(
    repo: str, name: str, target: Path, report: Callable[[int], None], **options: Any
) -> None:
    """Make `target` the whole file. `options` are those of `hf_hub_download`."""
    folder = target.parent.with_name("transfer")
    # Only a killed process leaves one behind.
    shutil.rmtree(folder, ignore_errors=True)
    arguments = json.dumps({"repo_id": repo, "filename": name, "local_dir": str(folder), **options})
    quiet = {**os.environ, "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    folder.mkdir()
    try:
        with tempfile.TemporaryFile() as log:
            # In its own folder, so that it imports nothing from the user's.
            command = [sys.executable, "-c", _CHILD, arguments]
            child = subprocess.Popen(command, cwd=folder, env=quiet, stdout=log, stderr=log)
            try:
                while child.poll() is None:
                    report(_bytes_in(folder))
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        child.wait(_REPORT_EVERY)
            finally:
                child.kill()
                child.wait()
            if child.returncode:
                log.seek(0)
                said = log.read().decode(errors="replace").strip().rpartition("\n")[2]
                raise ModelError(
                    f"{repo}/{name} is too large for plain HTTP, and the hub library's own "
                    f"transfer failed: {said.rstrip('.') or f'exit code {child.returncode}'}.",
                    remedy="It needs hf_xet installed, and HF_HUB_DISABLE_XET unset. Try again.",
                )
        (folder / name).replace(target)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _bytes_in(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*.incomplete"):
        with contextlib.suppress(OSError):
            total += path.stat().st_size
    return total
