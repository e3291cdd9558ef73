"""Which tokens begin, end and frame a text, and the chat templates that use them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

from llamaloom.models.importer.checkpoint import USE_ANOTHER, Checkpoint

# llama.cpp's key for each role, and tokenizer_config.json's. "seperator" is llama.cpp's spelling.
_ROLES = {
    "bos": "bos_token",
    "unknown": "unk_token",
    "padding": "pad_token",
    "seperator": "sep_token",
    "mask": "mask_token",
    "fim_pre": "prefix_token",
    "fim_suf": "suffix_token",
    "fim_mid": "middle_token",
}
_INFILL = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("[PREFIX]", "[SUFFIX]", "[MIDDLE]"),
)


def special_token_metadata(
    checkpoint: Checkpoint, tokenizer: dict[str, Any], ids: Mapping[str, int]
) -> dict[str, Any]:
    """The keys for special tokens and templates. `ids` maps each token's text to its id."""
    settings = checkpoint.json("special_tokens_map.json") | checkpoint.json("tokenizer_config.json")

    def named(key: str) -> int | None:
        value = settings.get(key)
        return ids.get(value["content"] if isinstance(value, dict) else value)

    def numbered(key: str) -> list[int]:
        values = [
            checkpoint.json(file).get(key) for file in ("generation_config.json", "config.json")
        ]
        flat = [id for value in values for id in (value if isinstance(value, list) else [value])]
        return [id for id in flat if type(id) is int and 0 <= id < len(ids)]

    roles = {role: named(key) for role, key in _ROLES.items()}
    if roles["unknown"] is None:
        model = tokenizer["model"]
        unigram = model["type"] == "Unigram"
        roles["unknown"] = ids.get(
            model["vocab"][model["unk_id"]][0] if unigram else model.get("unk_token")
        )
    for texts in _INFILL:
        if all(text in ids for text in texts):
            roles |= zip(("fim_pre", "fim_suf", "fim_mid"), map(ids.get, texts), strict=True)

    before, after = _framing(checkpoint, tokenizer.get("post_processor"), ids)
    ends = [after, named("eos_token"), *numbered("eos_token_id")]
    ends = list(dict.fromkeys(id for id in ends if id is not None))
    # llama.cpp has three places for end tokens, and finds common ones by their text.
    roles |= zip(("eos", "eot", "eom"), ends, strict=False)
    # With no BOS of the model's own, llama.cpp would take an ordinary token for it.
    starts = [before, roles["bos"], *numbered("bos_token_id"), *ends]
    roles["bos"] = next((id for id in starts if id is not None), None)

    add_bos, add_eos = before is not None, after is not None
    if tokenizer["model"].get("byte_fallback"):
        # Llama's tokenizer class rewrites the post-processor from these settings when it loads.
        add_bos = bool(settings.get("add_bos_token", add_bos))
        add_eos = bool(settings.get("add_eos_token", add_eos))
    else:
        add_bos = add_bos or bool(settings.get("add_bos_token"))
    doubled = _doubles_separator(tokenizer.get("post_processor"))
    if doubled:
        roles["seperator"] = after
    if tokenizer["model"]["type"] == "WordPiece":
        if before is None or after is None or roles["unknown"] is None:
            raise checkpoint.refusal("its WordPiece tokenizer lacks [CLS], [SEP] or [UNK]")
        roles["seperator"] = after

    return {
        **{f"tokenizer.ggml.{role}_token_id": id for role, id in roles.items() if id is not None},
        "tokenizer.ggml.add_bos_token": add_bos and roles["bos"] is not None,
        "tokenizer.ggml.add_eos_token": add_eos and bool(ends),
        **({"tokenizer.ggml.add_sep_token": True} if doubled and after is not None else {}),
        "llamaloom.end_token_ids": ends,
        **_templates(checkpoint, settings),
    }


def _framing(
    checkpoint: Checkpoint, processor: dict[str, Any] | None, ids: Mapping[str, int]
) -> tuple[int | None, int | None]:
    """The tokens that the post-processor puts before and after a text."""
    match processor:
        case {"type": "Sequence", "processors": processors}:
            found = (_framing(checkpoint, each, ids) for each in processors)
            return next((pair for pair in found if pair != (None, None)), (None, None))
        case {"type": "BertProcessing" | "RobertaProcessing", "cls": [cls, _], "sep": [sep, _]}:
            return ids[cls], ids[sep]
        case {"type": "TemplateProcessing", "single": parts}:
            text = next(
                index for index, part in enumerate([*parts, {"Sequence": 0}]) if "Sequence" in part
            )
            sides = [parts[:text], parts[text + 1 :]]
            if any(len(side) > 1 for side in sides):
                raise checkpoint.refusal(
                    "its tokenizer adds several tokens to one end of a text", USE_ANOTHER
                )
            before, after = (ids[side[0]["SpecialToken"]["id"]] if side else None for side in sides)
            return before, after
    return None, None


def _doubles_separator(processor: dict[str, Any] | None) -> bool:
    """Whether the end token stands twice between the texts of a pair."""
    match processor:
        case {"type": "Sequence", "processors": processors}:
            return any(map(_doubles_separator, processors))
        case {"type": "TemplateProcessing", "pair": [_, {"Sequence": _}, end, again, _, _]}:
            return bool(end["SpecialToken"]["id"] == again["SpecialToken"]["id"])
        case {"type": "RobertaProcessing"}:
            return True
    return False


def _templates(checkpoint: Checkpoint, settings: dict[str, Any]) -> dict[str, Any]:
    inline = settings.get("chat_template") or checkpoint.json("chat_template.json").get(
        "chat_template"
    )
    if isinstance(inline, str):
        templates = {"default": inline}
    else:
        templates = {entry["name"]: entry["template"] for entry in inline or []}
    for file in sorted(checkpoint.files):
        if file.endswith(".jinja"):
            name = "default" if file == "chat_template.jinja" else PurePosixPath(file).stem
            templates[name] = checkpoint.text(file)
    if not all(isinstance(text, str) for text in templates.values()):
        raise checkpoint.refusal("one of its chat templates is not text")
    default = templates.pop("default", None)
    others = {re.sub(r"\W", "_", name, flags=re.ASCII): text for name, text in templates.items()}
    return {
        **({"tokenizer.chat_template": default} if default else {}),
        **{f"tokenizer.chat_template.{name}": text for name, text in others.items()},
        "tokenizer.chat_templates": sorted(others),
    }
