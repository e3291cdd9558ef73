"""The parts that decoders of Llama's kind are put together from."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

from numpy.typing import NDArray

from llamaloom.models.importer.architectures.rope import Rope
from llamaloom.models.importer.blueprint import Blueprint, Config, Slot, linear, repeated


@dataclass(frozen=True)
class Decoder:
    """A decoder's sizes. Its methods give slots that are named as inside one block."""

    config: Config
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    layers: int

    @classmethod
    def read(cls, config: Config) -> Decoder:
        """The sizes in `config`."""
        width, heads = config.count("hidden_size"), config.count("num_attention_heads")
        kv_heads = config.count("num_key_value_heads", heads)
        head_size = config.count("head_dim", width // heads)
        if heads % kv_heads or head_size % 2:
            raise config.checkpoint.refusal(
                f"{heads} heads of size {head_size} cannot share {kv_heads} key heads"
            )
        hidden, layers = config.count("intermediate_size"), config.layers("num_hidden_layers")
        return cls(config, width, hidden, heads, kv_heads, head_size, layers)

    def norms(self) -> list[Slot]:
        """The norms before attention and before the feed-forward network."""
        return [
            Slot("attn_norm.weight", "input_layernorm.weight", (self.width,)),
            Slot("ffn_norm.weight", "post_attention_layernorm.weight", (self.width,)),
        ]

    def attention(
        self, *, bias: bool = False, output_bias: bool = False, paired: bool = False
    ) -> list[Slot]:
        """The four projections. With `paired`, llama.cpp rotates neighbouring rows together."""
        pair = partial(_pair_rotated_rows, head_size=self.head_size) if paired else None
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        return [
            *linear("attn_q", "self_attn.q_proj", (queries, self.width), bias=bias, rearrange=pair),
            *linear("attn_k", "self_attn.k_proj", (keys, self.width), bias=bias, rearrange=pair),
            *linear("attn_v", "self_attn.v_proj", (keys, self.width), bias=bias),
            *linear("attn_output", "self_attn.o_proj", (self.width, queries), bias=output_bias),
        ]

    def head_norms(self) -> list[Slot]:
        """The norms of each head's query and key."""
        return [
            Slot(f"attn_{part}_norm.weight", f"self_attn.{part}_norm.weight", (self.head_size,))
            for part in "qk"
        ]

    def mlp(self, *, bias: bool = False) -> list[Slot]:
        """The gated feed-forward network."""
        return [
            *linear("ffn_gate", "mlp.gate_proj", (self.hidden, self.width), bias=bias),
            *linear("ffn_up", "mlp.up_proj", (self.hidden, self.width), bias=bias),
            *linear("ffn_down", "mlp.down_proj", (self.width, self.hidden), bias=bias),
        ]

    def blueprint(
        self,
        architecture: str,
        block: list[Slot],
        rope: Rope,
        *,
        embeds: bool,
        settings: dict[str, Any] | None = None,
    ) -> Blueprint:
        """The whole model, with `block` in every layer. One that `embeds` has no output matrix."""
        config, vocab_size = self.config, self.config.count("vocab_size")
        slots = [
            Slot("token_embd.weight", "embed_tokens.weight", (vocab_size, self.width)),
            *repeated(block, range(self.layers), "blk", "layers"),
            Slot("output_norm.weight", "norm.weight", (self.width,)),
        ]
        if not embeds and not config.get("tie_word_embeddings", False):
            slots.append(Slot("output.weight", "lm_head.weight", (vocab_size, self.width)))
        # Only an embedder can see both ways: a generator would read the tokens that it predicts.
        config.require("is_causal", True, *([False] if embeds else []))
        settings = {
            "context_length": config.count("max_position_embeddings", most=2**31 - 1),
            "embedding_length": self.width,
            "block_count": self.layers,
            "feed_forward_length": self.hidden,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": config.real("rms_norm_eps", 1e-6),
            **({} if config.get("is_causal", True) else {"attention.causal": False}),
            **rope.settings,
            **(settings or {}),
        }
        unused = r"lm_head\.weight|.*rotary_emb\.inv_freq"
        return Blueprint(
            architecture, vocab_size, settings, slots, r"model\.", unused, rope.constants
        )

    def within_window(self) -> dict[str, Any]:
        """Where llama.cpp ignores a sliding window, the model is itself only that far."""
        longest = self.config.count("max_position_embeddings", most=2**31 - 1)
        window = self.config.count("sliding_window", longest, most=2**31 - 1)
        return {"context_length": min(longest, window)}


def _pair_rotated_rows(tensor: NDArray[Any], head_size: int) -> NDArray[Any]:
    # transformers rotates row i of a head with row i + size / 2; llama.cpp's Llama, with i + 1.
    return tensor.reshape(-1, 2, head_size // 2, *tensor.shape[1:]).swapaxes(1, 2)
