"""Random-weight embedding models and rerankers, with the byte vocabulary of `tiny_models`."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import gguf

from tests.support.tiny_models import (
    _CONTROL,
    LAYERS,
    WIDTH,
    _add_attention,
    _add_feed_forward,
    _add_shape,
    _add_vocabulary,
    _finish,
    _Weights,
)

RERANK_TEMPLATE = "<|im_start|>Q: {query}\nD: {document}<|im_end|>"


def write_bert(
    path: Path,
    *,
    pooling: str | None = "mean",
    labels: int = 0,
    pooler: bool = True,
    context_size: int = 512,
    metadata: Mapping[str, str | int] = {},
) -> Path:
    """Write an encoder. With `labels` it is a cross-encoder. BOS and EOS surround each text."""
    writer, weights, size = _start(path, "bert", pooling, context_size, metadata)
    writer.add_layer_norm_eps(1e-12)
    writer.add_causal_attention(False)
    writer.add_token_type_count(2)
    writer.add_add_bos_token(True)
    weights.matrix("token_embd", size, WIDTH)
    weights.matrix("token_types", 2, WIDTH)
    weights.matrix("position_embd", context_size, WIDTH)

    def norm(name: str) -> None:
        weights.ones(name)
        weights.add(f"{name}.bias", weights.normal(WIDTH) * 0.01)

    norm("token_embd_norm")
    for layer in range(LAYERS):
        for part in ("q", "k", "v", "output"):
            weights.matrix(f"blk.{layer}.attn_{part}", WIDTH, WIDTH, gain=1.3)
        weights.matrix(f"blk.{layer}.ffn_up", 2 * WIDTH, WIDTH)
        weights.matrix(f"blk.{layer}.ffn_down", WIDTH, 2 * WIDTH)
        norm(f"blk.{layer}.attn_output_norm")
        norm(f"blk.{layer}.layer_output_norm")
    if labels:
        writer.add_classifier_output_labels([f"LABEL_{label}" for label in range(labels)])
        weights.matrix("cls.output", labels, WIDTH, gain=3)
        if pooler:
            weights.matrix("cls", WIDTH, WIDTH)
    return _finish(writer, path)


def write_qwen3(path: Path, *, reranker: bool = False, context_size: int = 4096) -> Path:
    """Write a decoder that pools its last token, or that ranks by a template and "yes"."""
    metadata = {"tokenizer.chat_template.rerank": RERANK_TEMPLATE} if reranker else {}
    pooling = "rank" if reranker else "last"
    writer, weights, size = _start(path, "qwen3", pooling, context_size, metadata)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_add_bos_token(False)
    weights.matrix("token_embd", size, WIDTH, gain=WIDTH**0.5)
    weights.ones("output_norm")
    for layer in range(LAYERS):
        _add_attention(weights, layer, head_norms=True)
        _add_feed_forward(weights, layer)
    if reranker:
        writer.add_classifier_output_labels(["yes", "no"])
        weights.matrix("cls.output", 2, WIDTH)
    return _finish(writer, path)


def _start(
    path: Path,
    architecture: str,
    pooling: str | None,
    context_size: int,
    metadata: Mapping[str, str | int],
) -> tuple[gguf.GGUFWriter, _Weights, int]:
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_context_length(context_size)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(LAYERS)
    _add_shape(writer)
    size = _add_vocabulary(writer, _CONTROL, ())
    writer.add_add_eos_token(True)
    if pooling:
        writer.add_pooling_type(gguf.PoolingType[pooling.upper()])
    for key, value in metadata.items():
        (writer.add_string if isinstance(value, str) else writer.add_uint32)(key, value)
    return writer, _Weights(writer, 0), size
