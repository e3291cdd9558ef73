"""What sentence-transformers' files say about pooling, input length, prefixes and width."""

from __future__ import annotations

from typing import Any

from gguf import PoolingType

from llamaloom.models.importer.blueprint import Blueprint
from llamaloom.models.importer.checkpoint import USE_A_GGUF, USE_ANOTHER, Checkpoint

_MODES = {
    "mean": PoolingType.MEAN,
    "mean_tokens": PoolingType.MEAN,
    "cls": PoolingType.CLS,
    "cls_token": PoolingType.CLS,
    "lasttoken": PoolingType.LAST,
}


def read_pooling(checkpoint: Checkpoint, family: str) -> PoolingType | None:
    """The model's pooling, if it declares one."""
    pooling = None
    for module in checkpoint.json("modules.json"):
        kind = module["type"].rpartition(".")[2]
        if kind == "Pooling":
            settings = checkpoint.json(f"{module['path']}/config.json", required=True)
            pooling = _pooling_type(checkpoint, settings)
        elif kind not in ("Transformer", "Normalize", "LogitScore"):
            raise checkpoint.refusal(
                f"its sentence-transformers module {kind} is not supported",
                USE_A_GGUF if (kind, family) == ("Dense", "gemma3_text") else USE_ANOTHER,
            )
    return pooling


def embedding_metadata(checkpoint: Checkpoint, blueprint: Blueprint) -> dict[str, Any]:
    """The length that the model was tuned for, the prefixes that it expects, and its width."""
    length = checkpoint.json("sentence_bert_config.json").get("max_seq_length")
    length = length or checkpoint.json("tokenizer_config.json").get("model_max_length")
    metadata: dict[str, Any] = {}
    if length and length > 0:
        metadata["llamaloom.max_length"] = int(min(length, blueprint.settings["context_length"]))
    settings = checkpoint.json("config_sentence_transformers.json")
    prompts = settings.get("prompts") or {}
    for role, names in (("query", ["query"]), ("document", ["document", "passage", "corpus"])):
        prefix = next((prompts[name] for name in names if prompts.get(name)), None)
        if prefix:
            metadata[f"llamaloom.{role}_prefix"] = str(prefix)
    # A rerank template has its own instruction.
    templated = "tokenizer.chat_template.rerank" in blueprint.metadata
    if (name := settings.get("default_prompt_name")) and not templated:
        metadata["llamaloom.default_prefix"] = str(prompts[name] or "")
    if (width := settings.get("truncate_dim")) is not None:
        if type(width) is not int or width < 1:
            raise checkpoint.refusal(f"its truncate_dim is {width!r:.80}, not a whole number")
        metadata["llamaloom.dimensions"] = min(width, blueprint.settings["embedding_length"])
    return metadata


def _pooling_type(checkpoint: Checkpoint, settings: dict[str, Any]) -> PoolingType:
    flagged = [
        key.removeprefix("pooling_mode_")
        for key, value in settings.items()
        if key.startswith("pooling_mode_") and value
    ]
    named = settings.get("pooling_mode") or flagged
    modes = [named] if isinstance(named, str) else named
    if len(modes) != 1 or modes[0] not in _MODES:
        raise checkpoint.refusal(
            f"its pooling, {' + '.join(modes) or 'none'}, is not supported", USE_ANOTHER
        )
    if settings.get("include_prompt") is False and _MODES[modes[0]] == PoolingType.MEAN:
        raise checkpoint.refusal("pooling with include_prompt=false is not supported", USE_ANOTHER)
    return _MODES[modes[0]]
