"""Runs a tokenizer.json, for the vocabularies that llama.cpp tokenizes in a way of its own."""

from __future__ import annotations

import json
import re
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from llamaloom.errors import Error, ModelError
from llamaloom.host.interrupts import held_interrupts

# The library holds the GIL, and hundreds of bytes for each token, so it gets long text in parts.
_PART = 8192
# A part is cut at the end of a word, and is read after this much of the text before it.
_WORD_END = re.compile(r"\S(?= )|\w(?=\n)")
_CONTEXT = 64
_FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)


class JsonTokenizer:
    """Safe to call from any thread. `controls` are the texts that only `parse_special` matches."""

    def __init__(self, described: str, controls: Collection[str], size: int) -> None:
        from tokenizers import Tokenizer

        self._size = size
        self._lock = threading.Lock()
        with _faults():
            parts = json.loads(described)
            added = [
                {**_FLAGS, **token, "special": token["content"] in controls}
                for token in parts.get("added_tokens") or []
            ]
            model = _without_shortcuts(parts["model"], controls)
            steps = {name: parts.get(name) for name in ("normalizer", "pre_tokenizer")}
            whole = {"version": "1.0", "added_tokens": added, **steps, "model": model}
            self._tokenizer = Tokenizer.from_str(json.dumps(whole))
            # The library numbers added tokens afresh, where the model's vocabulary lacks them.
            found = {self._tokenizer.token_to_id(token["content"]): token["id"] for token in added}
            self._renumbered = {own: true for own, true in found.items() if own != true}

    def tokenize(self, text: str, *, parse_special: bool) -> list[int]:
        """The ids for `text`, with nothing added at its ends."""
        tokens: list[int] = []
        start = skipped = 0
        while start < len(text):
            end, before = self._cut(text, start + _PART, parse_special)
            tokens += self._encode(text[max(start - _CONTEXT, 0) : end], parse_special)[skipped:]
            start, skipped = end, before
        if self._renumbered:
            tokens = [self._renumbered.get(token, token) for token in tokens]
        if tokens and not 0 <= min(tokens) <= max(tokens) < self._size:
            raise _damaged(f"it gives an id outside the model's {self._size:,}")
        return tokens

    def _cut(self, text: str, least: int, parse_special: bool) -> tuple[int, int]:
        """A place from `least` on that no token spans, and the tokens in the context before it."""
        while word := _WORD_END.search(text, least):
            start, end, least = max(word.end() - _CONTEXT, 0), word.end(), word.end() + _CONTEXT
            before = self._encode(text[start:end], parse_special)
            if self._encode(text[start:least], parse_special)[: len(before)] == before:
                return end, len(before)
        return len(text), 0

    def _encode(self, text: str, parse_special: bool) -> list[int]:
        with held_interrupts(), self._lock, _faults():
            self._tokenizer.encode_special_tokens = not parse_special
            return list(self._tokenizer.encode(text, add_special_tokens=False).ids)


def describe_word_piece(
    texts: Sequence[str], added: Mapping[str, int], *, unknown: str, lowercase: bool, strip: bool
) -> str:
    """The tokenizer.json of a WordPiece vocabulary that is spelled as in a GGUF."""
    # llama.cpp marks the pieces that begin a word; WordPiece marks those inside one.
    vocab = {text[1:] if text[:1] == "▁" else f"##{text}": id for id, text in enumerate(texts)}
    model = {
        "type": "WordPiece",
        "vocab": vocab | {unknown: texts.index(unknown)},
        "unk_token": unknown,
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
    }
    cleaning = {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True}
    described = {
        "added_tokens": [{"id": id, "content": text} for text, id in added.items() if text],
        "normalizer": {**cleaning, "lowercase": lowercase, "strip_accents": strip},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": model,
    }
    return json.dumps(described)


def _without_shortcuts(model: dict[str, Any], controls: Collection[str]) -> dict[str, Any]:
    """`model`, such that no text reaches a control token through it, and none is left to chance."""
    if model.get("type") == "Unigram":
        # Its pieces are matched anywhere, but never one with a NUL and a space in it.
        pieces = [(f"\0 {t}" if t in controls else t, score) for t, score in model["vocab"]]
        return {**model, "vocab": pieces}
    return {**model, "dropout": None} if "dropout" in model else model


@contextmanager
def _faults() -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        # The library raises plain exceptions, and for some damage a panic, which is none.
        ordinary = isinstance(error, Exception) and not isinstance(error, Error | MemoryError)
        if not ordinary and type(error).__name__ != "PanicException":
            raise
        raise _damaged(f"{error!s:.200}") from error


def _damaged(cause: str) -> ModelError:
    return ModelError(f"The model's tokenizer is damaged: {cause}.", remedy="Download it again.")
