"""SmolVLM and Idefics3: a Llama behind a SigLIP whose patches are shuffled together."""

from __future__ import annotations

from dataclasses import replace

from llamaloom.models.importer.architectures import llama, siglip
from llamaloom.models.importer.blueprint import Blueprint, Config, Slot


def blueprint(config: Config, *, embeds: bool) -> Blueprint:
    """The blueprint of the language model, with that of its projector."""
    tied = {"tie_word_embeddings": config.get("tie_word_embeddings", False)}
    text = Config(config.checkpoint, {**config.get("text_config", {}), **tied})
    text.require("model_type", "llama")
    model = llama.blueprint(text.over(num_attention_heads=32), embeds=embeds)
    vision = config.part("vision_config").over(
        hidden_size=1152, num_attention_heads=16, patch_size=32
    )
    width, merged = model.settings["embedding_length"], config.count("scale_factor", 2)
    shape = (width, vision.count("hidden_size") * merged**2)
    connector = Slot("mm.model.fc.weight", "connector.modality_projection.proj.weight", shape)
    edge = siglip.preprocessing(config).part("size").count("longest_edge", 1456, most=8192)
    projector = siglip.projector(
        vision, "idefics3", [connector], width=width, merged=merged, preproc_image_size=edge
    )
    return replace(
        model,
        prefix=r"(model\.)?(text_model\.)?",
        unused=rf"{model.unused}|(vision_model|connector)\..*",
        projector=projector,
        # The 256M and 500M models. The error of 8 bits is spread over every layer of both halves.
        fragile=width < 1024,
    )
