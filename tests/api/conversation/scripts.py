"""Fixes what a tiny model writes, while the real engine and grammar do their work."""

from __future__ import annotations

import json

from tests.support.tiny_models import IM_END, IM_START

LETTERS = {"logit_bias": dict.fromkeys(range(ord("a"), ord("z") + 1), 100)}
"""Keywords under which the model writes letters of its own choice."""

_HEADER = len(b"assistant\n") + 1


class Script:
    """A logits processor that favours each of `replies` in turn, and notes the prompts."""

    def __init__(self, *replies):
        self.prompts = []
        self._replies = [reply.encode() for reply in replies]

    def __call__(self, tokens, logits):
        start = len(tokens) - 1 - tokens[::-1].index(IM_START) + _HEADER
        prompt = bytes(token for token in tokens[:start] if token < 256).decode()
        if self.prompts[-1:] != [prompt]:
            self.prompts.append(prompt)
        reply, written = self._replies[len(self.prompts) - 1], bytes(tokens[start:])
        logits[IM_END] = 500
        if reply.startswith(written) and reply != written:
            logits[reply[len(written)]] = 1000


def saying(*replies):
    return {"logits_processor": Script(*replies), "parallel_tool_calls": True}


def call(name, /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def contents(talk):
    return [message["content"] for message in talk.messages]


def roles(talk):
    return "".join(message["role"][0] for message in talk.messages)
