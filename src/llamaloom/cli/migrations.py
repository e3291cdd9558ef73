"""The outputs and settings of jobs that release 0.1 began, so that those jobs still resume."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from llamaloom.bulk.writers.table import journal_path
from llamaloom.models.inspection import GGUFInfo


def holds_json_lines(path: Path) -> bool:
    """Whether an output with a table's name is JSON Lines, which 0.1 wrote under any name."""
    if not path.exists() or journal_path(path).exists():
        return False
    with path.open("rb") as file:
        return file.read(1) in (b"{", b"\0")


def is_old_embed_job(settings: Mapping[str, Any]) -> bool:
    """Whether 0.1 saved these settings. It recorded no width."""
    return bool(settings) and "width" not in settings


def old_embed_defaults(options: Mapping[str, Any], info: GGUFInfo) -> dict[str, Any]:
    """What 0.1 took for the options that are left out, so that a job's vectors agree."""
    defaults = {
        "prefix": info.metadata.get(f"llamaloom.{options['role']}_prefix", ""),
        "max_length": info.get("context_length"),
    }
    if "llamaloom.dimensions" in info.metadata:
        defaults["dimensions"] = info.get("embedding_length")
    return {name: value for name, value in defaults.items() if options[name] is None}
