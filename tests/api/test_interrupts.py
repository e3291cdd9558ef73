"""Ctrl-C at any line of a call leaves the engines at work, and everything able to close."""

import gc
import signal
import sys
import threading

import pytest

import llamaloom as ll
from llamaloom.host.lazy import cached_property
from tests.support.tiny_encoders import write_bert


def interrupt_at_each_line(call, then):
    """Run `call` once for each line that it reaches, with Ctrl-C there, and `then` after each.

    The lines include the standard library's. Returns how many there were.
    """
    struck, runs = set(), -1

    def trace(frame, event, _):
        # A `with` line is reached on the way in and on the way out, so it counts for two.
        place = (frame.f_code, frame.f_lasti)
        if event == "line" and len(struck) == runs and place not in struck:
            struck.add(place)
            signal.raise_signal(signal.SIGINT)
        return trace

    while len(struck) > runs:
        runs, before = len(struck), sys.gettrace()
        try:
            sys.settrace(trace)
            call()
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(before)
        gc.collect(0)
        on_another_thread(then)
    return runs


def on_another_thread(call):
    """A reentrant lock that this thread was left holding would let this thread through."""
    results = []
    thread = threading.Thread(target=lambda: results.append(call()), daemon=True)
    thread.start()
    thread.join(60)
    assert results, "The call hung or failed."


@pytest.fixture(autouse=True)
def ctrl_c(monkeypatch):
    """Python drops an interrupt that lands in a finalizer, and would report each one."""
    monkeypatch.setattr(sys, "unraisablehook", lambda _: None)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def test_a_value_that_is_computed_once_holds_no_lock():
    class Lazy:
        @cached_property
        def value(self):
            return object()

    assert interrupt_at_each_line(lambda: Lazy().value, lambda: Lazy().value) > 2
    lazy = Lazy()
    assert lazy.value is lazy.value


def read_and_leave(llm, streams):
    streams.append(llm.stream_complete("a", max_tokens=3))
    list(streams[-1])


REQUESTS = {
    "complete": lambda llm, _: llm.complete("a", max_tokens=2),
    "long word": lambda llm, _: llm.model.tokenize("a" * 300),
    "stream": read_and_leave,
    "map": lambda llm, _: list(llm.map(["a", "b", "c"], template=False, max_tokens=2)),
    "score": lambda llm, _: llm.score("a", ["b"]),
    "clear_cache": lambda llm, _: llm.clear_cache(),
    "async trim": lambda llm, _: llm.conversation(
        "a" * 70, trim=lambda *_: shortened(), max_tokens=1
    ).send(),
}


async def shortened():
    return [{"role": "user", "content": "a"}]


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("name", REQUESTS)
def test_an_llm_goes_on_and_closes(tiny_paths, name):
    llm = ll.LLM(tiny_paths["attention"], threads=1, sequences=2, context_size=64, max_queue=8)
    expected, streams = llm.complete("a", max_tokens=2).tokens, []
    REQUESTS[name](llm, streams)

    def then():
        while streams:
            streams.pop().close()
        assert llm.complete("a", max_tokens=2).tokens == expected

    assert interrupt_at_each_line(lambda: REQUESTS[name](llm, streams), then) > 20
    on_another_thread(llm.close)
    assert llm.model.closed


OPERATIONS = {
    "feed": lambda sequence: sequence.feed([65, 66]),
    "generate": lambda sequence: list(sequence.generate([65], max_tokens=2)),
    "erase": lambda sequence: sequence.erase([(0, 1)]),
    "fork": lambda sequence: sequence.fork().close(),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_sequence_goes_on_and_closes(tiny_paths, name):
    model = ll.Model(tiny_paths["attention"])
    sequence = model.context(threads=1, sequences=64).sequence()
    expected = sequence.logits([67, 68]).argmax()

    def then():
        sequence.clear()
        assert sequence.logits([67, 68]).argmax() == expected

    assert interrupt_at_each_line(lambda: OPERATIONS[name](sequence), then) > 20
    on_another_thread(model.close)
    assert sequence.closed


def test_an_embedder_goes_on_and_closes(tmp_path):
    embedder = ll.Embedder(write_bert(tmp_path / "encoder.gguf"), threads=1)
    expected = embedder.embed("a")

    def then():
        assert embedder.embed("a") == pytest.approx(expected, abs=3e-3)

    assert interrupt_at_each_line(lambda: embedder.embed(["a", "b"]), then) > 20
    on_another_thread(embedder.close)
    assert embedder.model.closed


def test_a_close_that_was_interrupted_can_be_finished(tiny_models):
    opened = [ll.LLM(tiny_models["attention"], threads=1)]

    def then():
        opened.pop().close()
        opened.append(ll.LLM(tiny_models["attention"], threads=1))

    assert interrupt_at_each_line(lambda: opened[0].close(), then) > 20
    opened[0].close()
