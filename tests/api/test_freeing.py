"""Dropping the last reference frees a model, with no help from the cycle collector."""

import asyncio
import gc
from contextlib import suppress

import pytest

import llamaloom as ll
from tests.support.tiny_encoders import write_bert
from tests.support.tiny_vision import picture, write_pair

SHORT, LONG = {"max_tokens": 2}, "a " * 2000


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("freeing")
    return {
        "LLM": write_pair(folder, "tiles"),
        "Model": folder / "tiny.gguf",
        "Embedder": write_bert(tmp_path_factory.mktemp("encoder") / "embedder.gguf"),
    }


@pytest.fixture(autouse=True)
def _no_collector():
    gc.disable()
    yield
    gc.enable()


def broken(up: bool):
    """A tool that fails."""
    raise RuntimeError


def call_broken(llm):
    return llm.conversation(tools=[broken], max_rounds=1, max_tokens=99).send(
        "a", tool_choice="broken"
    )


def overfill(model):
    sequence = model.context(threads=1, context_size=64).sequence()
    sequence.feed([1, 2])
    sequence.feed([1] * 99)


def open_one(prefix, kind, paths, closed):
    sizes = {"context_size": 1024, "threads": 1} if kind == "LLM" else {}
    return getattr(ll, prefix + kind)(paths[kind], on_close=lambda: closed.append(1), **sizes)


CALLS = {
    "chat": ("LLM", lambda llm: llm.chat("a", **SHORT)),
    "image": ("LLM", lambda llm: llm.chat([picture(), "a"], **SHORT)),
    "overflow": ("LLM", lambda llm: llm.chat(LONG)),
    "timeout": ("LLM", lambda llm: llm.chat("a", timeout=0)),
    "cut off": ("LLM", lambda llm: llm.chat("a", schema=str, max_tokens=1)),
    "conversation": ("LLM", lambda llm: llm.conversation().send("a", **SHORT)),
    "failed tool": ("LLM", call_broken),
    "embed": ("Embedder", lambda embedder: embedder.embed("a")),
    "embed too much": ("Embedder", lambda embedder: embedder.embed(LONG)),
}
SYNC_CALLS = {
    "half a stream": ("LLM", lambda llm: next(llm.stream_chat("a"))),
    "failed stream": ("LLM", lambda llm: list(llm.stream_chat("a", timeout=0))),
    "map": ("LLM", lambda llm: list(llm.map(["a", LONG], **SHORT))),
    "sequence": ("Model", overfill),
}


@pytest.mark.parametrize("name", [*CALLS, *SYNC_CALLS])
def test_del_frees_at_once(paths, name):
    (kind, call), closed = (CALLS | SYNC_CALLS)[name], []
    resource = open_one("", kind, paths, closed)
    with suppress(ll.Error):
        call(resource)
    assert not closed
    del resource
    assert closed


@pytest.mark.parametrize("name", CALLS)
def test_del_frees_an_async_one(paths, name):
    (kind, call), closed = CALLS[name], []

    async def main():
        resource = await open_one("Async", kind, paths, closed)
        with suppress(ll.Error):
            await call(resource)
        assert not closed

    # It joins the loop's threads, which hold their last call for a moment after its result.
    asyncio.run(main())
    assert closed
