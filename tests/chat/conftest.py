from __future__ import annotations

import functools
import re

import pytest

from llamaloom.native.model import NativeModel
from tests.chat.replies import template_source
from tests.support.chats import ChatFormat
from tests.support.engine_source import engine_source
from tests.support.tiny_models import write_model

_MARKER = re.compile(
    r"<[|\uff5c][\w\"▁:|]+[|\uff5c]?>|<\w+\|>|\[/?[A-Z_]{4,}\]|\]<\]minimax\[>\["
    r"|</?(?:\w+[:|])?(?:think|tool_calls?|arg_key|arg_value)>"
)
# What the real vocabularies have as end tokens, where llama.cpp does not know them by their text.
_ENDS = {"<|END_OF_TURN_TOKEN|>", "<|end_of_msg|>", "<|content_model_end_sampling|>", "<|eot|>"}
_ENDS |= {"<\uff5chy_eos:opensource\uff5c>", "<\uff5cend▁of▁sentence\uff5c>"}


@pytest.fixture(scope="session")
def real_vocabulary():
    """Opens one of the engine's vocabulary files by name."""

    @functools.cache
    def model(name):
        return NativeModel(engine_source() / f"models/ggml-vocab-{name}.gguf", vocab_only=True)

    return lambda name: model(name).vocabulary


@pytest.fixture(scope="session")
def byte_vocabulary(tmp_path_factory):
    """Makes a vocabulary of the 256 bytes, four control tokens, and what the keywords add."""

    @functools.cache
    def model(**options):
        path = write_model(tmp_path_factory.mktemp("vocabulary") / "model.gguf", **options)
        return NativeModel(path, vocab_only=True)

    return lambda **options: model(**options).vocabulary


@pytest.fixture(scope="session")
def chat_for(byte_vocabulary):
    """Makes the format of a real template, its markers being tokens of the given kind or none."""

    @functools.cache
    def make(name, kind="control_tokens"):
        source = template_source(name)
        markers = set(_MARKER.findall(source)) - {"<|im_start|>", "<|im_end|>"}
        if "<|channel|>" in markers:
            markers.add("<|constrain|>")
        if "<|begin|>" in markers:
            markers.add("<|flush|>")
        ends = {end for end in _ENDS if end in source or (name == "tencent-Hy3" and "hy_" in end)}
        tokens = {"control_tokens": ends}
        if kind:
            tokens[kind] = tokens.get(kind, set()) | (markers - ends)
        vocabulary = byte_vocabulary(**{key: tuple(sorted(one)) for key, one in tokens.items()})
        vocabulary.end_tokens |= {vocabulary.control_tokens[end] for end in ends}
        return ChatFormat(vocabulary, source), vocabulary

    return make
