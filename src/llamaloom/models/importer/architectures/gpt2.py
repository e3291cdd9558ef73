"""GPT-2."""

from __future__ import annotations

from llamaloom.models.importer.blueprint import Blueprint, Config, Slot, linear


def blueprint(config: Config, *, embeds: bool) -> Blueprint:
    """The blueprint of a GPT-2. One that `embeds` needs no output matrix."""
    config.require("activation_function", "gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu")
    config.require("scale_attn_weights", True)
    config.require("is_causal", True)
    config.require("scale_attn_by_inverse_layer_idx", False)
    width, layers = config.count("n_embd"), config.layers("n_layer")
    hidden, positions = config.count("n_inner", 4 * width), config.count("n_positions")
    vocab_size = config.count("vocab_size")

    slots = [
        Slot("token_embd.weight", "wte.weight", (vocab_size, width)),
        Slot("position_embd.weight", "wpe.weight", (positions, width), exact=True),
    ]
    for layer in range(layers):
        to, of = f"blk.{layer}.", f"h.{layer}."
        slots += [
            *linear(to + "attn_norm", of + "ln_1", (width,)),
            *_conv1d(to + "attn_qkv", of + "attn.c_attn", width, 3 * width),
            *_conv1d(to + "attn_output", of + "attn.c_proj", width, width),
            *linear(to + "ffn_norm", of + "ln_2", (width,)),
            *_conv1d(to + "ffn_up", of + "mlp.c_fc", width, hidden),
            *_conv1d(to + "ffn_down", of + "mlp.c_proj", hidden, width),
        ]
    slots += linear("output_norm", "ln_f", (width,))
    if not embeds and not config.get("tie_word_embeddings", True):
        slots += linear("output", "lm_head", (vocab_size, width), bias=False)

    settings = {
        "context_length": positions,
        "embedding_length": width,
        "block_count": layers,
        "feed_forward_length": hidden,
        "attention.head_count": config.heads("n_head", width),
        "attention.layer_norm_epsilon": config.real("layer_norm_epsilon", 1e-5),
    }
    unused = r"lm_head\.weight|h\.\d+\.attn\.(masked_)?bias"
    return Blueprint("gpt2", vocab_size, settings, slots, r"transformer\.", unused)


def _conv1d(name: str, source: str, inputs: int, outputs: int) -> list[Slot]:
    return [
        Slot(f"{name}.weight", f"{source}.weight", (inputs, outputs), transposed=True),
        Slot(f"{name}.bias", f"{source}.bias", (outputs,)),
    ]
