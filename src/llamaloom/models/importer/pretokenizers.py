"""Recognise how a tokenizer.json splits text, by its structure and never by a model's name."""

from __future__ import annotations

import json
from base64 import b64decode
from typing import Any

from llamaloom.models.importer.checkpoint import USE_A_GGUF, Checkpoint

Steps = tuple[str, ...]

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3 = ("Split " + _WORDS.replace("DIGITS", r"\p{N}{1,3}"), "ByteLevel without regex")
_QWEN2 = ("Split " + _WORDS.replace("DIGITS", r"\p{N}"), "ByteLevel without regex")
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = (
    rf"Split [^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+END"
    rf"|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*END"
    r"|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_TEKKEN = (_CASED_WORDS.replace("END", "").replace("DIGITS", r"\p{N}"), "ByteLevel without regex")
_GPT4O = (
    _CASED_WORDS.replace("END", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?").replace("DIGITS", r"\p{N}{1,3}"),
    "ByteLevel without regex",
)

# llama.cpp's name for each sequence of steps, with and without `ignore_merges`.
_BYTE_LEVEL: dict[tuple[Steps, bool], str] = {
    (("ByteLevel",), False): "gpt-2",
    (("Digits", "ByteLevel"), False): "smollm",
    (_LLAMA3, True): "llama-bpe",
    (_LLAMA3, False): "dbrx",
    (_QWEN2, False): "qwen2",
    (_TEKKEN, True): "tekken",
    (_GPT4O, False): "gpt-4o",
    (_GPT4O, True): "gpt-4o",
}
# For these, llama.cpp tells the cases apart only in ASCII.
APPROXIMATED = ("tekken", "gpt-4o")

# Whether each spelling of SentencePiece puts a space in front of the text.
_SPACE_PREFIX: dict[Steps, bool] = {
    ("Prepend ▁", "Replace space"): True,
    ("Replace space",): False,
    ("Replace space", "Split at spaces"): False,
    ("Replace space", "Metaspace"): True,
    ("Metaspace",): True,
    ("Metaspace without prefix",): False,
}


def byte_level_name(checkpoint: Checkpoint, tokenizer: dict[str, Any]) -> str:
    """llama.cpp's name for the pre-tokenizer of a byte-level BPE."""
    steps = _steps(tokenizer)
    without_nfc = tuple(step for step in steps if step != "NFC")
    ignore_merges = bool(tokenizer["model"].get("ignore_merges"))
    if (without_nfc, ignore_merges) not in _BYTE_LEVEL:
        raise _unknown(checkpoint, (*steps, "ignore_merges") if ignore_merges else steps)
    return _BYTE_LEVEL[without_nfc, ignore_merges]


def composes_characters(tokenizer: dict[str, Any]) -> bool:
    """Whether text is brought to Unicode's composed form first."""
    return "NFC" in _steps(tokenizer)


def adds_space_prefix(checkpoint: Checkpoint, tokenizer: dict[str, Any]) -> bool:
    """Whether a SentencePiece-style BPE begins the text with a space."""
    steps = _steps(tokenizer)
    if steps not in _SPACE_PREFIX:
        raise _unknown(checkpoint, steps)
    return _SPACE_PREFIX[steps]


def unigram_settings(tokenizer: dict[str, Any]) -> dict[str, Any]:
    """What llama.cpp can follow of a Unigram tokenizer's steps."""
    maps = [s for s in _flatten(tokenizer.get("normalizer")) if s["type"] == "Precompiled"]
    table = b64decode(maps[0]["precompiled_charsmap"] or "") if maps else b""
    if table and not 1024 <= int.from_bytes(table[:4], "little") < len(table) - 4:
        raise ValueError("its precompiled_charsmap is cut short")
    return {
        "add_space_prefix": "Metaspace" in _steps(tokenizer),
        "remove_extra_whitespaces": True,
        **({"precompiled_charsmap": table} if table else {}),
    }


def bert_normalization(checkpoint: Checkpoint, tokenizer: dict[str, Any]) -> tuple[bool, bool]:
    """Whether a WordPiece tokenizer lowers case, and whether it strips accents."""
    steps = _steps(tokenizer)
    if steps != ("BertNormalizer", "BertPreTokenizer"):
        raise _unknown(checkpoint, steps)
    (normalizer,) = _flatten(tokenizer["normalizer"])
    lowercase, strip = bool(normalizer.get("lowercase", True)), normalizer.get("strip_accents")
    return lowercase, lowercase if strip is None else bool(strip)


def _unknown(checkpoint: Checkpoint, steps: Steps) -> Exception:
    return checkpoint.refusal(
        f"its pre-tokenizer [{'; '.join(steps)}] is not recognised", USE_A_GGUF
    )


def _steps(tokenizer: dict[str, Any]) -> Steps:
    parts = _flatten(tokenizer.get("normalizer")) + _flatten(tokenizer.get("pre_tokenizer"))
    return tuple(map(_describe, parts))


def _flatten(step: dict[str, Any] | None) -> list[dict[str, Any]]:
    if step is None:
        return []
    if step["type"] != "Sequence":
        return [step]
    children = step.get("normalizers") or step.get("pretokenizers") or []
    return [leaf for child in children for leaf in _flatten(child)]


def _describe(step: dict[str, Any]) -> str:
    """A short name for a step that llama.cpp has, else the step in full."""
    match step:
        case {"type": "NFC" | "BertPreTokenizer"}:
            return str(step["type"])
        case {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True}:
            return "BertNormalizer"
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "ByteLevel" if step.get("use_regex", True) else "ByteLevel without regex"
        case {"type": "Digits", "individual_digits": True}:
            return "Digits"
        case {
            "type": "Split",
            "pattern": {"Regex": regex},
            "behavior": "Isolated",
            "invert": False,
        }:
            return f"Split {regex}"
        # These patterns match every character, so to keep the matches is to isolate them.
        case {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Removed", "invert": True}:
            return f"Split {regex}"
        case {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious"}:
            return "Split at spaces"
        case {"type": "Prepend", "prepend": "▁"}:
            return "Prepend ▁"
        case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
            return "Replace space"
        case {"type": "Metaspace", "replacement": "▁"}:
            never = step.get("prepend_scheme") == "never"
            return "Metaspace without prefix" if never else "Metaspace"
    return json.dumps(step, ensure_ascii=False)[:200]
