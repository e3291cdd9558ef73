"""Turn tokenizer.json into llama.cpp's vocabulary."""

from __future__ import annotations

import re
from typing import Any

from gguf import TokenType

from llamaloom.models.importer import pretokenizers
from llamaloom.models.importer.checkpoint import Checkpoint
from llamaloom.models.importer.special_tokens import special_token_metadata

_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_MARKER = re.compile(r"<[|｜].+[|｜]>")


def vocabulary_metadata(checkpoint: Checkpoint, size: int) -> dict[str, Any]:
    """The `tokenizer.*` keys for a model with `size` rows of embeddings."""
    tokenizer = checkpoint.json("tokenizer.json", required=True)
    model = tokenizer["model"]
    # Old files leave the type out.
    kind = model.get("type") or ("BPE" if "merges" in model else "WordPiece")
    if kind not in ("BPE", "WordPiece"):
        raise checkpoint.refusal(f"its {kind} tokenizer is not supported")
    tokens, types = _token_table(checkpoint, tokenizer, size)
    ids = {text: index for index, text in enumerate(tokens)}
    if kind == "WordPiece":
        keys = _word_piece(checkpoint, tokenizer, tokens, types)
    elif model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise checkpoint.refusal("its BPE marks the ends of words, which is not supported")
    elif model.get("byte_fallback"):
        keys = _sentence_piece(checkpoint, tokenizer, tokens, types)
    else:
        keys = _byte_level(checkpoint, tokenizer, tokens, types)
    if len(set(keys["tokens"])) != size:
        raise checkpoint.refusal("two tokens of its vocabulary have the same text")
    return {
        **{f"tokenizer.ggml.{key}": value for key, value in keys.items()},
        **special_token_metadata(checkpoint, tokenizer, ids),
    }


def _token_table(
    checkpoint: Checkpoint, tokenizer: dict[str, Any], size: int
) -> tuple[list[str], list[int]]:
    entries = {id: (text, TokenType.NORMAL) for text, id in tokenizer["model"]["vocab"].items()}
    listed = checkpoint.json("tokenizer_config.json").get("added_tokens_decoder") or {}
    added = {int(id): token for id, token in listed.items()}
    added |= {token["id"]: token for token in tokenizer.get("added_tokens") or []}
    for id, token in added.items():
        # Some repositories do not flag their chat markers, which message text must never become.
        control = token.get("special") or _MARKER.fullmatch(token["content"])
        entries[id] = (token["content"], TokenType.CONTROL if control else TokenType.USER_DEFINED)
    # Fine-tunes often add a padding token and no row for it. Text never gives such a token.
    beyond = [id for id, (_, kind) in entries.items() if id >= size and kind != TokenType.CONTROL]
    if beyond:
        raise checkpoint.refusal(f"its tokenizer has id {max(beyond):,} but vocab_size is {size:,}")
    table = [entries.get(id) or (f"[PAD{id}]", TokenType.UNUSED) for id in range(size)]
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
