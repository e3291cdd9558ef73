"""Turn tokenizer.json into llama.cpp's vocabulary."""

from __future__ import annotations

import json
import re
from typing import Any

from gguf import TokenType

from llamaloom.errors import ModelError
from llamaloom.models.header import TOKENIZER_JSON
from llamaloom.models.importer import pretokenizers
from llamaloom.models.importer.checkpoint import USE_ANOTHER, Checkpoint
from llamaloom.models.importer.special_tokens import special_token_metadata
from llamaloom.models.tokenizer_json import JsonTokenizer

_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_MARKER = re.compile(r"<[|｜].+[|｜]>")


def vocabulary_metadata(checkpoint: Checkpoint, size: int) -> dict[str, Any]:
    """The `tokenizer.*` keys for a model with `size` rows of embeddings."""
    tokenizer = checkpoint.json("tokenizer.json", required=True)
    model = tokenizer["model"]
    # Old files leave the type out.
    guess = "BPE" if "merges" in model else "Unigram" if "unk_id" in model else "WordPiece"
    kind = model["type"] = model.get("type") or guess
    if kind not in ("BPE", "WordPiece", "Unigram"):
        raise checkpoint.refusal(f"its {kind} tokenizer is not supported", USE_ANOTHER)
    added = _added_tokens(checkpoint, tokenizer)
    tokens, types = _token_table(checkpoint, model, added, size)
    ids = {text: index for index, text in enumerate(tokens)}
    if kind == "WordPiece":
        keys = _word_piece(checkpoint, tokenizer, tokens, types)
    elif kind == "Unigram":
        keys = _unigram(tokenizer, tokens, types)
    elif model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise checkpoint.refusal(
            "its BPE marks the ends of words, which is not supported", USE_ANOTHER
        )
    elif model.get("byte_fallback"):
        keys = _sentence_piece(checkpoint, tokenizer, tokens, types)
    else:
        keys = _byte_level(checkpoint, tokenizer, tokens, types)
    if len(set(keys["tokens"])) != size:
        raise checkpoint.refusal("two tokens of its vocabulary have the same text")
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    metadata |= special_token_metadata(checkpoint, tokenizer, ids)
    stripping = any(
        t.get(flag) for t in added.values() for flag in ("lstrip", "rstrip", "single_word")
    )
    if (
        kind != "BPE"
        or model.get("byte_fallback")
        or stripping
        or keys["pre"] in pretokenizers.APPROXIMATED
    ):
        inside = [{**token, "id": id} for id, token in sorted(added.items()) if id < size]
        metadata[TOKENIZER_JSON] = _described(
            checkpoint, {**tokenizer, "added_tokens": inside}, size
        )
    return metadata


def _described(checkpoint: Checkpoint, tokenizer: dict[str, Any], size: int) -> str:
    """The tokenizer.json for the GGUF to carry, once it is seen to run."""
    text = json.dumps(tokenizer, ensure_ascii=False, separators=(",", ":"))
    try:
        JsonTokenizer(text, (), size).tokenize("A trial, 1 é 바다 \U0010fffd", parse_special=False)
    except ModelError as error:
        raise checkpoint.refusal(
            f"tokenizer.json does not run ({error.__cause__ or error.cause!s:.200})"
        ) from error
    return text


def _added_tokens(checkpoint: Checkpoint, tokenizer: dict[str, Any]) -> dict[int, Any]:
    listed = checkpoint.json("tokenizer_config.json").get("added_tokens_decoder") or {}
    added = {int(id): token for id, token in listed.items()}
    added |= {token["id"]: token for token in tokenizer.get("added_tokens") or []}
    return added


def _token_table(
    checkpoint: Checkpoint, model: dict[str, Any], added: dict[int, Any], size: int
) -> tuple[list[str], list[int]]:
    vocab = model["vocab"]
    if model["type"] == "Unigram":
        entries = {id: (text, TokenType.NORMAL) for id, (text, _) in enumerate(vocab)}
    else:
        entries = {id: (text, TokenType.NORMAL) for text, id in vocab.items()}
    if not all(type(id) is int and id >= 0 for id in (*entries, *added)):
        raise checkpoint.refusal("its tokenizer has an id that is not a whole number")
    for id, token in added.items():
        # Some repositories do not flag their chat markers, which message text must never become.
        control = token.get("special") or _MARKER.fullmatch(token["content"])
        entries[id] = (token["content"], TokenType.CONTROL if control else TokenType.USER_DEFINED)
    # Fine-tunes often add a padding token and no row for it. Text never gives such a token.
    beyond = [id for id, (_, kind) in entries.items() if id >= size and kind != TokenType.CONTROL]
    if beyond:
        raise checkpoint.refusal(f"its tokenizer has id {max(beyond):,} but vocab_size is {size:,}")
    table = [entries.get(id) or (f"[PAD{id}]", TokenType.UNUSED) for id in range(size)]
    if not all(isinstance(text, str) and text for text, _ in table):
        raise checkpoint.refusal("a token of its vocabulary has no text")
    return [text for text, _ in table], [int(kind) for _, kind in table]


def _merges(tokenizer: dict[str, Any]) -> list[list[str]]:
    return [m.split(" ") if isinstance(m, str) else m for m in tokenizer["model"]["merges"]]


def _byte_level(
    checkpoint: Checkpoint, tokenizer: dict[str, Any], tokens: list[str], types: list[int]
) -> dict[str, Any]:
    pre = pretokenizers.byte_level_name(checkpoint, tokenizer)
    merges = [f"{left} {right}" for left, right in _merges(tokenizer)]
    if not merges:
        raise checkpoint.refusal("its BPE has no merges")
    return {
        "model": "gpt2",
        "pre": pre,
        "tokens": tokens,
        "token_type": types,
        "merges": merges,
        "clean_spaces": False,
        "normalizer.nfc": pretokenizers.composes_characters(tokenizer),
    }


def _sentence_piece(
    checkpoint: Checkpoint, tokenizer: dict[str, Any], tokens: list[str], types: list[int]
) -> dict[str, Any]:
    prefix = pretokenizers.adds_space_prefix(checkpoint, tokenizer)
    byte_ids = [id for id, text in enumerate(tokens) if _BYTE.fullmatch(text)]
    if len(byte_ids) != 256:
        raise checkpoint.refusal(f"its vocabulary has {len(byte_ids)} of the 256 byte tokens")
    kinds = dict(enumerate(types)) | dict.fromkeys(byte_ids, int(TokenType.BYTE))
    # llama.cpp would print the ▁ of an added token, such as Gemma's for indentation, as it stands.
    spaced = (
        id for id, text in enumerate(tokens) if "▁" in text and types[id] == TokenType.USER_DEFINED
    )
    kinds |= dict.fromkeys(spaced, int(TokenType.NORMAL))
    unknown = tokenizer["model"].get("unk_token")
    if unknown in tokens:
        kinds[tokens.index(unknown)] = int(TokenType.UNKNOWN)
    # llama.cpp joins the pair that makes the best-scored token, so rank becomes score.
    ranks: dict[str, int] = {}
    for left, right in _merges(tokenizer):
        ranks.setdefault(left + right, len(ranks))
    return {
        "model": "llama",
        "pre": "default",
        "tokens": tokens,
        "token_type": list(kinds.values()),
        "scores": [-float(ranks.get(text, len(ranks))) for text in tokens],
        "add_space_prefix": prefix,
    }


def _unigram(tokenizer: dict[str, Any], tokens: list[str], types: list[int]) -> dict[str, Any]:
    model = tokenizer["model"]
    scores = [float(score) for _, score in model["vocab"][: len(tokens)]]
    if not all(abs(score) < 1e38 for score in scores):
        raise ValueError("a score is not a finite number")
    return {
        "model": "t5",
        "pre": "default",
        "tokens": tokens,
        "token_type": [
            int(TokenType.UNKNOWN) if id == model["unk_id"] else kind
            for id, kind in enumerate(types)
        ],
        "scores": scores + [min(scores)] * (len(tokens) - len(scores)),
        **pretokenizers.unigram_settings(tokenizer),
    }


def _word_piece(
    checkpoint: Checkpoint, tokenizer: dict[str, Any], tokens: list[str], types: list[int]
) -> dict[str, Any]:
    lowercase, strip_accents = pretokenizers.bert_normalization(checkpoint, tokenizer)
    inside = tokenizer["model"].get("continuing_subword_prefix", "##")

    def respell(text: str) -> str:
        # WordPiece marks the pieces inside a word; llama.cpp marks those that begin one.
        continues = text.startswith(inside) and text != inside
        return text[len(inside) :] if continues else f"▁{text}"

    return {
        "model": "bert",
        "pre": "default",
        "tokens": [
            respell(text) if kind == TokenType.NORMAL else text
            for text, kind in zip(tokens, types, strict=True)
        ],
        "token_type": types,
        "normalizer.lowercase": lowercase,
        "normalizer.strip_accents": strip_accents,
    }
