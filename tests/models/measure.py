"""Print the resident memory that a model and a full context take, beside the estimate (Linux).

Run it as `python -m tests.models.measure SOURCE [OPTIONS_AS_JSON]`, with options of `estimate`.
"""

import ctypes
import json
import re
import sys
from pathlib import Path

from llamaloom.kernels.choice import choose
from llamaloom.models.inspection import read_gguf
from llamaloom.models.memory import estimate
from llamaloom.native.batch import Span
from llamaloom.native.context import ContextParams, NativeContext
from llamaloom.native.library import library
from llamaloom.native.model import NativeModel
from llamaloom.runtime.sources import resolve

DEFAULTS = {"pool_size": 1024, "sequences": 1, "batch_size": 512, "outputs": 16}


def resident():
    """The bytes in RAM, apart from the code of libraries and what malloc holds in reserve."""
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    maps = re.findall(
        r"^[0-9a-f]+-[0-9a-f]+ (.*)\n(?:.*\n)*?Rss: +(\d+)",
        Path("/proc/self/smaps").read_text(),
        re.MULTILINE,
    )
    return 1024 * sum(int(size) for name, size in maps if ".so" not in name)


def fill(context, options):
    """Fill the pool with batches of the largest size, spread over all the sequences."""
    sequences = options["sequences"]
    rows, outputs = (options[key] // sequences for key in ("batch_size", "outputs"))
    for start in range(0, options["pool_size"] // sequences - rows + 1, rows):
        wanted = range(start + rows - outputs, start + rows)
        spans = [
            Span(slot=slot, start=start, tokens=[slot + 3] * rows, outputs=wanted)
            for slot in range(sequences)
        ]
        assert context.decode(spans) is not None


def measure(source, options):
    info, options = read_gguf(resolve(source)), DEFAULTS | options
    native = {key: value for key, value in options.items() if key != "sequences"}
    params = ContextParams(cells=options["pool_size"], slots=options["sequences"], **native)
    # The self-test of the kernels, like the library, is loaded once for any number of models.
    library()
    choose()
    start = resident()
    model = NativeModel(info.paths[0], gpu_layers=0)
    context = NativeContext(model, params)
    context.set_threads(1)
    fill(context, options)
    both = resident()
    context.close()
    alone = resident()
    expected = estimate(info, packed=bool(model.device), **options)
    return {
        "model": (alone - start, expected.model_ram + expected.file_cache),
        "context": (both - alone, expected.context_ram),
    }


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], json.loads(sys.argv[2] if sys.argv[2:] else "{}"))))
