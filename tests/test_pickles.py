"""Values that were pickled by an earlier release still load."""

import dataclasses
import pickle
import subprocess
import sys
from pathlib import Path

import llamaloom as ll

# `pickle.dumps(values(), 4)` at commit c202cb2.
SAMPLE = Path(__file__).with_name("version-1.pickle")


def values():
    call, logprob = ll.ToolCall("1", "look", {"at": "sky"}), ll.TokenLogprob(5, -0.5, ((5, -0.5),))
    result = ll.Result(text="Hi", tool_calls=(call,), logprobs=[logprob], usage=ll.Usage(3, 1, 2))
    return [
        result,
        ll.IncompleteError("Cut. Raise max_tokens.", result),
        ll.Request("Hello", max_tokens=4, dry=ll.Dry(), xtc=ll.Xtc(), overflow=ll.Shift(size=2)),
        ll.Output(token=True, temperature=0.5),
        ll.Prediction(1, token=5),
        ll.Score([5], [-0.5], -0.5, True),
        ll.Ranked(0, 0.5, 0.0, 7),
        ll.Token(5, "a"),
        ll.TextEvent("a", (logprob,)),
        ll.ReasoningEvent("b"),
        ll.ToolCallEvent(0, "1", "look", "{}"),
        ll.ToolResultEvent(call, "blue"),
        ll.ShiftEvent(3),
        ll.Checkpoints(max_count=2),
        ll.Demand(1, 2),
        ll.Stats(steps=2, drafts=ll.DraftStats(proposed=1)),
        ll.Meter(input_tokens=2),
        ll.Timings(1, 0.5, 2, 0.25),
        ll.EncoderStats(1, 2, 3),
        ll.SpecialTokens(1, 2, None, frozenset({2}), None, None, None, True),
        ll.Progress("load", "model.gguf", 1, 2),
    ]


def contents(value):
    if isinstance(value, Exception):
        return type(value), str(value), value.result
    return value if dataclasses.is_dataclass(value) else (type(value), vars(value))


def test_each_value_comes_back_equal():
    loaded = pickle.loads(SAMPLE.read_bytes())
    assert list(map(contents, loaded)) == list(map(contents, values()))


def test_a_process_that_has_not_imported_the_package_loads_one():
    data = b"cllamaloom.core.events\nShiftEvent\n(I3\ntR."
    code = f"import pickle; print(pickle.loads({data!r}))"
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.strip() == "ShiftEvent(tokens=3, messages=0)"
