"""Run as `python -m benchmarks.host [sampling] [busy] [admission]`. It prints a table for each."""

import asyncio
import sys

from benchmarks.host import sampling, serving

PARTS = {
    "sampling": sampling.measure,
    "busy": lambda: asyncio.run(serving.busy()),
    "admission": lambda: asyncio.run(serving.admission()),
}

if unknown := set(sys.argv[1:]) - set(PARTS):
    sys.exit(f"There is no part named {min(unknown)!r}. Choose from {', '.join(PARTS)}.")
for name in sys.argv[1:] or PARTS:
    PARTS[name]()
    print()
