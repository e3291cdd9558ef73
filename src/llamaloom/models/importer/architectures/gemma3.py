"""Gemma 3, alone or with its vision tower."""

from __future__ import annotations

from dataclasses import replace

from llamaloom.models.importer.architectures import siglip
from llamaloom.models.importer.architectures.decoder import Decoder
from llamaloom.models.importer.architectures.rope import local_base, read_rope
from llamaloom.models.importer.blueprint import Blueprint, Config, Slot
from llamaloom.models.importer.checkpoint import USE_A_GGUF

# The larger models' files leave these out.
_DEFAULTS = {
    "vocab_size": 262_208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "rope_theta": 1_000_000,
    "tie_word_embeddings": True,
}
_NORMS = {
    "attn_norm": "input",
    "post_attention_norm": "post_attention",
    "ffn_norm": "pre_feedforward",
    "post_ffw_norm": "post_feedforward",
}
_TOWER = r"(vision_tower|multi_modal_projector)\..*"


def blueprint(config: Config, *, embeds: bool) -> Blueprint:
    """The blueprint of a Gemma 3 that reads only text."""
    config = config.over(**_DEFAULTS)
    if config.get("use_bidirectional_attention"):
        raise config.checkpoint.refusal("EmbeddingGemma is not supported", USE_A_GGUF)
    config.require("is_causal", True)
    config.require("hidden_activation", "gelu_pytorch_tanh")
    config.require("attention_bias", False)
    config.require("attn_logit_softcapping", None)
    sizes = Decoder.read(config)
    # llama.cpp picks the queries' scale by the count of layers. Their norm makes up the difference.
    assumed = sizes.width // sizes.heads if sizes.layers == 62 else sizes.head_size
    scale = (assumed / config.real("query_pre_attn_scalar", 256)) ** 0.5
    queries, keys = sizes.head_norms()
    block = [
        *(
            Slot(f"{to}.weight", f"{of}_layernorm.weight", (sizes.width,))
            for to, of in _NORMS.items()
        ),
        *sizes.attention(),
        replace(queries, adjust=lambda weight: (weight + 1) * scale),
        keys,
        *sizes.mlp(),
    ]
    period = config.count("sliding_window_pattern", 6)
    slides = config.sliding_layers([(layer + 1) % period != 0 for layer in range(sizes.layers)])
    settings = {
        "attention.sliding_window": config.count("sliding_window", 4096) if any(slides) else 0,
        "attention.sliding_window_pattern": slides,
        "rope.freq_base_swa": local_base(config, "rope_local_base_freq"),
    }
    if config.get("final_logit_softcapping"):
        settings["final_logit_softcapping"] = config.real("final_logit_softcapping")
    rope = read_rope(config, sizes.head_size, "linear")
    model = sizes.blueprint("gemma3", block, rope, embeds=embeds, settings=settings)
    return replace(model, slots=list(map(_from_one, model.slots)))


def with_vision(config: Config, *, embeds: bool) -> Blueprint:
    """The blueprint of a Gemma 3 that reads images too."""
    model = blueprint(config.part("text_config"), embeds=embeds)
    vision = config.part("vision_config").over(
        hidden_size=768, num_attention_heads=12, patch_size=16
    )
    seen, width = vision.count("hidden_size"), model.settings["embedding_length"]
    of = "multi_modal_projector.mm_"
    slots = [
        Slot(
            "mm.input_projection.weight", of + "input_projection_weight", (seen, width), exact=True
        ),
        _from_one(Slot("mm.soft_emb_norm.weight", of + "soft_emb_norm.weight", (seen,))),
    ]
    side = config.count("mm_tokens_per_image", 256) ** 0.5
    merged = siglip.patches_across(vision) / side
    if not (side.is_integer() and merged.is_integer()):
        raise config.checkpoint.refusal("mm_tokens_per_image does not divide its patches")
    projector = siglip.projector(vision, "gemma3", slots, width=width, merged=int(merged))
    return replace(
        model,
        prefix=r"(model\.)?(language_model\.)?(model\.)?",
        unused=f"{model.unused}|{_TOWER}",
        projector=projector,
    )


def _from_one(slot: Slot) -> Slot:
    """Gemma stores a norm's weights as their distance from 1."""
    plain = slot.name.endswith("norm.weight") and slot.adjust is None
    return replace(slot, adjust=lambda weight: weight + 1) if plain else slot
