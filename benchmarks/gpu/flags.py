"""The flags that llama-server is tried with on a GPU. For each job, the fastest are kept."""

from __future__ import annotations

from llamaloom.models.inspection import GGUFInfo
from llamaloom.models.layers import setting

# Large prompt batches, and no copies of state to the host.
_LEAN = "-ub 2048 -cram 0 -ctxcp 0"
_MTP = "--spec-type draft-mtp --spec-draft-n-max"


def candidates(model: GGUFInfo) -> dict[str, int]:
    """Each set of flags, with the most streams that it serves at once."""
    found = {
        f"-np 64 -c 32768 -kvu {_LEAN}": 64,
        f"-np 64 -c 32768 -kvu {_LEAN} -bs": 64,
        "-np 64 -c 49152 -no-kvu -cram 0": 64,
    }
    if setting(model, "nextn_predict_layers"):
        found[f"-np 64 -c 32768 -kvu {_LEAN} {_MTP} 3"] = 64
        found |= {f"-np 1 -bs {_LEAN} {_MTP} {length}": 1 for length in (3, 6)}
    return found
