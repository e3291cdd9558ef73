"""The SigLIP image encoder, as the projector that llama.cpp's mtmd loads."""

from __future__ import annotations

from typing import Any

from llamaloom.models.importer.blueprint import Blueprint, Config, Slot, linear, repeated


def patches_across(vision: Config) -> int:
    """The patches along one side of a tile."""
    image, patch = vision.count("image_size", 224, most=4096), vision.count("patch_size")
    if image % patch:
        raise vision.unsupported(f"a patch_size of {patch} for an image_size of {image}")
    return image // patch


def preprocessing(config: Config) -> Config:
    """The settings of the model's image processor."""
    checkpoint = config.checkpoint
    newer = checkpoint.json("processor_config.json").get("image_processor", {})
    return Config(checkpoint, {**checkpoint.json("preprocessor_config.json"), **newer})


def projector(
    vision: Config, kind: str, connector: list[Slot], *, width: int, merged: int, **more: Any
) -> Blueprint:
    """The encoder and its `connector`, which makes a row of `width` from `merged`² patches."""
    vision.require("hidden_act", "gelu_pytorch_tanh")
    vision.require("num_channels", 3)
    seen, hidden = vision.count("hidden_size"), vision.count("intermediate_size", 3072)
    layers = vision.over(num_hidden_layers=12).layers("num_hidden_layers")
    across, patch = patches_across(vision), vision.count("patch_size")
    if across % merged:
        raise vision.checkpoint.refusal(f"its {across} patches a side cannot merge by {merged}")
    if hidden == seen:
        # mtmd would take the two matrices for those of an old file, and swap them.
        raise vision.unsupported("a vision tower whose intermediate_size equals its hidden_size")
    block = [
        *linear("ln1", "layer_norm1", (seen,)),
        *(
            slot
            for part in ("q", "k", "v", "out")
            for slot in linear(f"attn_{part}", f"self_attn.{part}_proj", (seen, seen))
        ),
        *linear("ln2", "layer_norm2", (seen,)),
        *linear("ffn_up", "mlp.fc1", (hidden, seen)),
        *linear("ffn_down", "mlp.fc2", (seen, hidden)),
    ]
    positions = "embeddings.position_embedding"
    slots = [
        *linear("v.patch_embd", "embeddings.patch_embedding", (seen, 3, patch, patch), exact=True),
        *linear("v.position_embd", positions, (across**2, seen), bias=False, exact=True),
        *repeated(block, range(layers), "v.blk", "encoder.layers"),
        *linear("v.post_ln", "post_layernorm", (seen,)),
        *connector,
    ]
    described = {
        "image_size": across * patch,
        "patch_size": patch,
        "embedding_length": seen,
        "feed_forward_length": hidden,
        "block_count": layers,
        "attention.head_count": vision.heads("num_attention_heads", seen),
        "attention.layer_norm_epsilon": vision.real("layer_norm_eps", 1e-6),
        "projection_dim": width,
        "projector.scale_factor": merged,
        **{key: _channels(preprocessing(vision), key) for key in ("image_mean", "image_std")},
        **more,
    }
    settings = {"has_vision_encoder": True, "projector_type": kind, "use_gelu": True}
    settings |= {f"vision.{key}": value for key, value in described.items()}
    prefix = r"(model\.)?(vision_tower\.)?(vision_model\.)?"
    unused = r"(?!encoder\.|connector\.|multi_modal_projector\.).*"
    return Blueprint(
        "clip", 0, settings, slots, prefix, unused, metadata={"general.type": "mmproj"}
    )


def _channels(processor: Config, key: str) -> list[float]:
    values = processor.get(key, [0.5] * 3)
    least = 1e-6 if key == "image_std" else 0
    if len(values) != 3 or not all(least <= value <= 255 for value in values):
        raise processor.checkpoint.refusal(f"{key} of its image processor is {values!r:.80}")
    return list(map(float, values))
