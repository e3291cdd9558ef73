"""A model's tokenizer. Every id is checked here, because a wrong one aborts the process."""

from __future__ import annotations

import ctypes
import unicodedata
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from llamaloom.errors import InputError, ModelError
from llamaloom.host import checks
from llamaloom.host.lazy import cached_property
from llamaloom.models.header import TOKENIZER_JSON
from llamaloom.models.tokenizer_json import JsonTokenizer, describe_word_piece
from llamaloom.native.handle import Handle
from llamaloom.native.library import library, quick
from llamaloom.native.stack import with_stack_for

MAX_TEXT_BYTES = 256 << 20
_KINDS = ("none", "spm", "bpe", "wpm", "ugm", "rwkv", "plamo2", "test", "plamo3")
_UNKNOWN, _CONTROL, _USER_DEFINED = 1, 8, 16
_BERTS_UNKNOWN = 100
_SPECIAL = ("bos", "eos", "eot", "sep", "nl", "pad", "fim_pre", "fim_suf", "fim_mid")


class NativeVocabulary:
    """Implements `llamaloom.vocabulary.Vocabulary`. Safe to call from any thread."""

    def __init__(self, model: Handle) -> None:
        self._api = api = library()
        self._model = model
        self._pointer = pointer = api.llama_model_get_vocab(model.pointer)
        self.size: int = api.llama_vocab_n_tokens(pointer)
        kind = api.llama_vocab_type(pointer)
        if kind == 0 or self.size == 0:
            raise ModelError("The model has no vocabulary, so it cannot work on text.")
        self.kind = _KINDS[kind]
        ids = {name: getattr(api, f"llama_vocab_{name}")(pointer) for name in _SPECIAL}
        self.special: Mapping[str, int] = {
            name: token for name, token in ids.items() if 0 <= token < self.size
        }
        self.bos = self.special.get("bos")
        self.eos = self.special.get("eos")
        self.sep = self.special.get("sep")
        self.adds_bos: bool = api.llama_vocab_get_add_bos(pointer) and self.bos is not None
        self.adds_eos: bool = api.llama_vocab_get_add_eos(pointer) and self.eos is not None
        self.adds_sep: bool = api.llama_vocab_get_add_sep(pointer) and self.sep is not None
        count = ctypes.c_int32()
        listed = api.llama_vocab_get_suppress_tokens(pointer, ctypes.byref(count))
        self.suppressed = tuple(
            listed[index] for index in range(count.value) if 0 <= listed[index] < self.size
        )
        self._pieces: tuple[dict[int, bytes], dict[int, bytes]] = ({}, {})
        self._composes = self._setting("tokenizer.ggml.normalizer.nfc") == "true"

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        is_end = quick("llama_vocab_is_eog")
        with self._model:
            return frozenset(token for token in range(self.size) if is_end(self._pointer, token))

    @cached_property
    def control_tokens(self) -> Mapping[str, int]:
        return self._having(_CONTROL | _UNKNOWN)

    @cached_property
    def user_tokens(self) -> Mapping[str, int]:
        controls = self.control_tokens
        return {k: v for k, v in self._having(_USER_DEFINED).items() if k not in controls}

    def checked(self, tokens: Iterable[Any]) -> list[int]:
        """Return `tokens` as a new list of valid ids."""
        return checks.token_ids(tokens, self.size)

    def tokenize(
        self, text: str, *, add_bos: bool = False, parse_special: bool = False
    ) -> list[int]:
        encoded = _encode(text)
        if exact := self._exact:
            split = partial(exact.tokenize, text, parse_special=bool(parse_special))
        else:
            # llama.cpp heeds this setting only for Unigram vocabularies.
            if self._composes:
                text = unicodedata.normalize("NFC", text)
                encoded = text.encode()
            split = partial(self._tokenize, encoded, bool(parse_special))
        with self._model:
            tokens = with_stack_for(text, split)
        if add_bos and self.bos is not None and tokens[:1] != [self.bos]:
            tokens.insert(0, self.bos)
        return tokens

    def detokenize(self, tokens: Iterable[int], *, special: bool = False) -> bytes:
        """The inverse of `tokenize`: it takes off the space that some vocabularies add."""
        ids = self.checked(tokens)
        array = (ctypes.c_int32 * len(ids))(*ids)
        with self._model:
            return _filled(
                lambda out, size: self._api.llama_detokenize(
                    self._pointer, array, len(ids), out, size, False, bool(special)
                ),
                8 * len(ids) + 8,
            )

    def piece(self, token: int, *, special: bool = False) -> bytes:
        known = self._pieces[special]
        if (piece := known.get(token)) is None:
            (token,) = self.checked([token])
            to_piece = quick("llama_token_to_piece")
            with self._model:
                piece = known[token] = _filled(
                    lambda out, size: to_piece(self._pointer, token, out, size, 0, special), 64
                )
        return piece

    def text(self, token: int) -> str:
        """A token as the vocabulary spells it, such as `Ġthe` or `<0x0A>`."""
        (token,) = self.checked([token])
        with self._model:
            raw: bytes = quick("llama_vocab_get_text")(self._pointer, token)
        return raw.decode(errors="replace")

    def _tokenize(self, text: bytes, parse_special: bool) -> list[int]:
        capacity = len(text) // 2 + 8
        with self._model:
            while True:
                out = (ctypes.c_int32 * capacity)()
                count = self._api.llama_tokenize(
                    self._pointer, text, len(text), out, capacity, False, parse_special
                )
                if count >= 0:
                    return out[:count]
                capacity = -count

    @cached_property
    def _exact(self) -> JsonTokenizer | None:
        """The model's own tokenizer, where llama.cpp's would give other tokens."""
        described = self._setting(TOKENIZER_JSON)
        if not described and self.kind == "wpm":
            described = self._word_piece()
        return JsonTokenizer(described, self.control_tokens, self.size) if described else None

    def _word_piece(self) -> str:
        # llama.cpp's keeps only the first letter of a Hangul syllable, and drops Indic vowels.
        lowercase = self._setting("tokenizer.ggml.normalizer.lowercase") != "false"
        strip = self._setting("tokenizer.ggml.normalizer.strip_accents")
        unknown = self._setting("tokenizer.ggml.unknown_token_id")
        named = unknown.isdigit() and int(unknown) < self.size
        return describe_word_piece(
            [self.text(token) for token in range(self.size)],
            {**self.control_tokens, **self.user_tokens},
            unknown=self.text(int(unknown) if named else min(_BERTS_UNKNOWN, self.size - 1)),
            lowercase=lowercase,
            strip=strip == "true" if strip else lowercase,
        )

    def _setting(self, key: str) -> str:
        """A value of the GGUF as text; empty if it has none."""
        read = partial(self._api.llama_model_meta_val_str, self._model.pointer, key.encode())
        with self._model:
            buffer = ctypes.create_string_buffer(max(read(None, 0), 0) + 1)
            read(buffer, len(buffer))
        return buffer.value.decode(errors="replace")

    @cached_property
    def _marked(self) -> list[tuple[int, int]]:
        attribute = quick("llama_vocab_get_attr")
        wanted = _CONTROL | _UNKNOWN | _USER_DEFINED
        with self._model:
            return [
                (token, found)
                for token in range(self.size)
                if (found := attribute(self._pointer, token)) & wanted
            ]

    def _having(self, attributes: int) -> dict[str, int]:
        return {self.text(token): token for token, found in self._marked if found & attributes}


def _encode(text: str) -> bytes:
    if not isinstance(text, str):
        raise InputError(f"Expected text, not {type(text).__name__}.")
    try:
        encoded = text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"The text has a lone surrogate, {text[error.start]!r}, at index {error.start:,}.",
            remedy="Decode the input with its true encoding.",
        ) from None
    if len(encoded) > MAX_TEXT_BYTES:
        raise InputError(
            f"The text has {len(encoded):,} bytes; the limit is {MAX_TEXT_BYTES:,}.",
            remedy="Split it.",
        )
    return encoded


def _filled(write: Any, size: int) -> bytes:
    """Call `write(buffer, size)`, which returns minus the size it needs if that is more."""
    while True:
        buffer = ctypes.create_string_buffer(size)
        count = write(buffer, size)
        if count >= 0:
            return buffer.raw[:count]
        size = -count
