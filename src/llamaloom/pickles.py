"""Keeps old pickles loading. A pickle names the module that its class was in when it was made."""

import sys

# Each held exported classes, so the package itself can answer for it.
_FORMER_MODULES = (
    "api.mapping",
    "api.predictions",
    "api.reranker",
    "api.scoring",
    "api.token_streams",
    "core",
    "core.checkpoints",
    "core.events",
    "core.penalties",
    "core.sampling",
    "core.scheduler",
    "core.shift",
    "core.stats",
    "engine.encoding",
)


def register_former_modules() -> None:
    """Let `pickle` find the exported classes under their former modules' names."""
    for name in _FORMER_MODULES:
        sys.modules[f"llamaloom.{name}"] = sys.modules["llamaloom"]
