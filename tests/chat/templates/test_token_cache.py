"""A turn redoes little of the work of the turn before it."""

import pytest

from llamaloom.chat.parsing import call_grammar
from tests.chat.replies import template_source
from tests.support.chats import ChatFormat


def history(turns):
    text = " Message {}: the quick brown fox, über 你好.\n " * 6
    return [
        {"role": ("user", "assistant")[n % 2], "content": text.replace("{}", str(n))}
        for n in range(2 * turns - 1)
    ]


@pytest.mark.parametrize(
    "words, template",
    [
        ("qwen2", "Qwen-Qwen3-0.6B"),
        ("llama-bpe", "meta-llama-Llama-3.1-8B-Instruct"),
        ("phi-3", "microsoft-Phi-3.5-mini-instruct"),
    ],
)
def test_only_the_new_turn_is_tokenized_and_the_tokens_are_the_same(
    real_vocabulary, monkeypatch, words, template
):
    vocabulary, lengths = real_vocabulary(words), []
    chat, tokenize = ChatFormat(vocabulary, template_source(template)), vocabulary.tokenize
    monkeypatch.setattr(
        vocabulary, "tokenize", lambda text, **o: lengths.append(len(text)) or tokenize(text, **o)
    )
    chat.prepare(history(10))
    for turns in range(11, 15):
        lengths.clear()
        tokens = chat.prepare(history(turns)).tokens
        assert max(lengths) < 1000
        assert tokens == chat.prepare(history(turns), salt=f"tenant {turns}").tokens
        assert max(lengths) > 4000
    edited = [{"role": "user", "content": "Another start."}, *history(14)[1:]]
    assert chat.tokenize(edited) == chat.tokenize(edited, salt="fresh")


def test_the_grammar_of_the_same_tools_is_written_once(byte_vocabulary, monkeypatch):
    written, write = [], call_grammar._write
    monkeypatch.setattr(call_grammar, "_write", lambda *a: written.append(write(*a)) or written[-1])
    chat = ChatFormat(byte_vocabulary(), None)
    for kind in ("string", "string", "integer", "string"):
        schema = {"properties": {"a": {"type": kind}}}
        chat.prepare("Hello", tools=[{"name": "f", "parameters": schema}])
    assert len(written) == len(set(written)) == 2
