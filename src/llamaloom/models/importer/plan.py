"""Decide from a checkpoint's small files what its GGUF holds, before any weight is fetched."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from gguf import PoolingType

from llamaloom.models.importer import bert, gpt2, llama
from llamaloom.models.importer.blueprint import Blueprint, Config
from llamaloom.models.importer.checkpoint import Checkpoint
from llamaloom.models.importer.pooling import embedding_metadata, read_pooling
from llamaloom.models.importer.vocabulary import vocabulary_metadata

# Each model type's blueprint, and the classes whose heads that blueprint covers.
_FAMILIES = {
    "llama": (llama.blueprint, ("LlamaForCausalLM", "LLaMAForCausalLM", "LlamaModel")),
    "qwen2": (llama.blueprint, ("Qwen2ForCausalLM", "Qwen2Model")),
    "qwen3": (llama.blueprint, ("Qwen3ForCausalLM", "Qwen3Model")),
    "gpt2": (gpt2.blueprint, ("GPT2LMHeadModel", "GPT2Model")),
    "bert": (
        bert.blueprint,
        ("BertModel", "BertForMaskedLM", "BertForPreTraining", bert.CROSS_ENCODER),
    ),
}


@dataclass(frozen=True)
class Plan:
    """Everything in the GGUF apart from the weights' numbers."""

    checkpoint: Checkpoint
    blueprint: Blueprint
    metadata: dict[str, Any]
    default_type: str


def plan_import(checkpoint: Checkpoint) -> Plan:
    """Read the checkpoint's description, and refuse by name whatever is not recognised."""
    with checkpoint.reading("config.json"):
        config = Config(checkpoint, checkpoint.json("config.json", required=True))
        family, classes = _recognise(config)
    with checkpoint.reading("its sentence-transformers configuration"):
        pooling = read_pooling(checkpoint)
    if family == "bert" and pooling is None:
        pooling = PoolingType.RANK if bert.CROSS_ENCODER in classes else PoolingType.MEAN
    with checkpoint.reading("config.json"):
        blueprint = _FAMILIES[family][0](config, embeds=pooling not in (None, PoolingType.RANK))

    metadata: dict[str, Any] = {_name_key(checkpoint.name): re.split(r"[/\\]", checkpoint.name)[-1]}
    metadata |= {f"{family}.{key}": value for key, value in blueprint.settings.items()}
    if pooling is not None:
        metadata[f"{family}.pooling_type"] = int(pooling)
        with checkpoint.reading("its sentence-transformers configuration"):
            metadata |= embedding_metadata(checkpoint, blueprint.settings["context_length"])
    if family == "bert":
        metadata["tokenizer.ggml.token_type_count"] = config.count("type_vocab_size", 2)
    with checkpoint.reading("its tokenizer"):
        metadata |= vocabulary_metadata(checkpoint, blueprint.vocab_size)
    with checkpoint.reading("sentence_bert_config.json"):
        lowers = checkpoint.json("sentence_bert_config.json").get("do_lower_case")
    if lowers and not metadata.get("tokenizer.ggml.normalizer.lowercase"):
        raise checkpoint.refusal("it sets do_lower_case, but its tokenizer keeps case")
    return Plan(checkpoint, blueprint, metadata, "Q8_0" if pooling is None else "F16")


def _recognise(config: Config) -> tuple[str, list[str]]:
    family, classes = config.get("model_type"), config.get("architectures", [])
    if family not in _FAMILIES or any(name not in _FAMILIES[family][1] for name in classes):
        raise config.checkpoint.refusal(
            f"its architecture {', '.join(classes) or family} (model_type {family!r}) is not "
            "supported; Llama, Qwen2, Qwen3, GPT-2 and BERT are"
        )
    if config.get("auto_map", {}).keys() & {"AutoModel", "AutoModelForCausalLM"}:
        raise config.checkpoint.refusal("it brings its own model code (auto_map in config.json)")
    if config.get("quantization_config"):
        method = config.get("quantization_config").get("quant_method", "an unknown method")
        raise config.checkpoint.refusal(f"its weights are already quantized with {method}")
    return family, classes


def _name_key(name: str) -> str:
    # llama.cpp changes how it tokenizes when general.name mentions one of these models.
    steers_engine = re.search(r"phi-?3|modern-bert", name, re.IGNORECASE)
    return "general.basename" if steers_engine else "general.name"
