"""Decide from a checkpoint's small files what its GGUF holds, before any weight is fetched."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from llamaloom.models.importer.architectures import (
    bert,
    gemma3,
    gpt2,
    llama,
    mistral,
    modernbert,
    phi3,
    qwen2,
    qwen3,
    qwen3_moe,
    roberta,
    smollm3,
    smolvlm,
)
from llamaloom.models.importer.blueprint import Blueprint, Config
from llamaloom.models.importer.checkpoint import USE_A_GGUF, Checkpoint
from llamaloom.models.importer.elsewhere import remedy_for
from llamaloom.models.importer.pooling import embedding_metadata, read_pooling
from llamaloom.models.importer.vocabulary import vocabulary_metadata
from llamaloom.models.inspection import GGUFInfo
from llamaloom.models.recommendations import sampling_metadata

_DECODER = "(Model|ForCausalLM)"
_ENCODER = "(Model|ForMaskedLM|ForPreTraining|ForSequenceClassification)"
_WITH_IMAGES = "ForConditionalGeneration"
_OWN_CODE = {"AutoModel", "AutoModelForCausalLM"}
_IF_PUBLISHED = (
    "llama.cpp cannot run that code. Choose another model, unless its makers give a GGUF."
)
_UNTIED = {"tie_word_embeddings": False}
_NEWER_KEYS = ("llamaloom.default_prefix", "llamaloom.dimensions")

# Each model type's blueprint, and the classes whose heads that blueprint covers.
_FAMILIES: dict[str, tuple[Callable[..., Blueprint], str]] = {
    "llama": (llama.blueprint, f"(Llama|LLaMA){_DECODER}"),
    "mistral": (mistral.blueprint, f"Mistral{_DECODER}"),
    "smollm3": (smollm3.blueprint, f"SmolLM3{_DECODER}"),
    "qwen2": (qwen2.blueprint, f"Qwen2{_DECODER}"),
    "qwen3": (qwen3.blueprint, f"Qwen3({_DECODER}|ForSequenceClassification)"),
    "qwen3_moe": (qwen3_moe.blueprint, f"Qwen3Moe{_DECODER}"),
    "gemma3_text": (gemma3.blueprint, f"Gemma3(Text)?{_DECODER}"),
    "gemma3": (gemma3.with_vision, f"Gemma3{_WITH_IMAGES}"),
    "phi3": (phi3.blueprint, f"Phi3{_DECODER}"),
    "gpt2": (gpt2.blueprint, "GPT2(LMHead)?Model"),
    "idefics3": (smolvlm.blueprint, f"Idefics3{_WITH_IMAGES}"),
    "smolvlm": (smolvlm.blueprint, f"SmolVLM{_WITH_IMAGES}"),
    "bert": (bert.blueprint, f"Bert{_ENCODER}"),
    "roberta": (roberta.blueprint, f"Roberta{_ENCODER}"),
    "xlm-roberta": (roberta.blueprint, f"XLMRoberta{_ENCODER}"),
    "camembert": (roberta.blueprint, f"Camembert{_ENCODER}"),
    "modernbert": (modernbert.blueprint, f"ModernBert{_ENCODER}"),
}


@dataclass(frozen=True)
class Plan:
    """Everything in the GGUF apart from the weights' numbers."""

    checkpoint: Checkpoint
    blueprint: Blueprint
    metadata: dict[str, Any]
    default_type: str

    @property
    def projector(self) -> Plan | None:
        """The plan of the second file, for a model that reads images."""
        blueprint = self.blueprint.projector
        if blueprint is None:
            return None
        return replace(self, blueprint=blueprint, metadata=_metadata(self.checkpoint, blueprint))

    @property
    def uncorrected(self) -> Plan:
        """The plan of release 0.1, whose file the jobs and state files of that release name."""
        metadata = {key: value for key, value in self.metadata.items() if key not in _NEWER_KEYS}
        pools = f"{self.blueprint.architecture}.pooling_type" in metadata
        return replace(self, metadata=metadata, default_type="F16" if pools else "Q8_0")

    def is_met_by(self, info: GGUFInfo) -> bool:
        """Whether an import has every key and tensor that is planned, and the same pooling."""
        keys = {key for key, value in self.metadata.items() if value != []}
        return (
            keys <= {*info.metadata, *info.array_lengths}
            and info.get("pooling_type") == self.metadata.get(f"{info.architecture}.pooling_type")
            and {slot.name for slot in self.blueprint.slots} <= {t.name for t in info.tensors}
        )


def plan_import(checkpoint: Checkpoint, *, untied: bool = False) -> Plan:
    """Read the checkpoint's description, and refuse by name whatever is not recognised.

    `untied` overrules `tie_word_embeddings`.
    """
    with checkpoint.reading("config.json"):
        config = Config(checkpoint, checkpoint.json("config.json", required=True))
        family = _recognise(config)
        if untied:
            text = {**config.get("text_config", {}), **_UNTIED}
            config = Config(checkpoint, {**config.values, **_UNTIED, "text_config": text})
    with checkpoint.reading("its sentence-transformers configuration"):
        pooling = read_pooling(checkpoint, family)
    with checkpoint.reading("config.json"):
        blueprint = _FAMILIES[family][0](config, embeds=pooling is not None)
    pooling = pooling or blueprint.pooling

    metadata = _metadata(checkpoint, blueprint)
    if pooling is not None:
        metadata[f"{blueprint.architecture}.pooling_type"] = int(pooling)
        with checkpoint.reading("its sentence-transformers configuration"):
            metadata |= embedding_metadata(checkpoint, blueprint)
    with checkpoint.reading("its tokenizer"):
        metadata = vocabulary_metadata(checkpoint, blueprint.vocab_size) | metadata
    with checkpoint.reading("generation_config.json"):
        metadata |= sampling_metadata(checkpoint.json("generation_config.json"))
    with checkpoint.reading("sentence_bert_config.json"):
        lowers = checkpoint.json("sentence_bert_config.json").get("do_lower_case")
    if lowers and not metadata.get("tokenizer.ggml.normalizer.lowercase"):
        raise config.unsupported("do_lower_case with a tokenizer that keeps case")
    wide = pooling is not None or blueprint.fragile
    return Plan(checkpoint, blueprint, metadata, "F16" if wide else "Q8_0")


def _recognise(config: Config) -> str:
    family, classes = config.get("model_type"), config.get("architectures", [])
    refusal = config.checkpoint.refusal
    if family not in _FAMILIES or not all(re.fullmatch(_FAMILIES[family][1], c) for c in classes):
        raise refusal(
            f"its architecture {', '.join(classes) or family} (model_type {family!r}) is not "
            f"supported; the model types are {', '.join(_FAMILIES)}",
            remedy_for(str(family), classes),
        )
    # Phi-3's repositories still carry the code that has since become transformers' own.
    if family != "phi3" and config.get("auto_map", {}).keys() & _OWN_CODE:
        raise refusal("it brings its own model code (auto_map in config.json)", _IF_PUBLISHED)
    if config.get("quantization_config"):
        method = config.get("quantization_config").get("quant_method", "an unknown method")
        raise refusal(f"its weights are already quantized with {method}", USE_A_GGUF)
    return str(family)


def _metadata(checkpoint: Checkpoint, blueprint: Blueprint) -> dict[str, Any]:
    return {
        _name_key(checkpoint.name): re.split(r"[/\\]", checkpoint.name)[-1],
        **{f"{blueprint.architecture}.{key}": value for key, value in blueprint.settings.items()},
        **blueprint.metadata,
    }


def _name_key(name: str) -> str:
    # llama.cpp changes how it tokenizes when general.name mentions one of these models.
    steers_engine = re.search(r"phi-?3|modern-bert", name, re.IGNORECASE)
    return "general.basename" if steers_engine else "general.name"
