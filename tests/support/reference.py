"""Values computed with transformers, from a file that lies beside the checkout."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import pytest

PATH = Path(__file__).resolve().parents[3] / "shared" / "reference-values.json"


def reference_values() -> dict[str, Any]:
    """The sections "score", "embed" and "rerank". Skips the test when the file is absent."""
    if not PATH.is_file():
        pytest.skip(f"{PATH} is absent")
    return json.loads(PATH.read_text(encoding="utf-8"))
