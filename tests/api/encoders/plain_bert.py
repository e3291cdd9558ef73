"""The tiny BERT's arithmetic in NumPy, as a check that shares no code with the engine."""

import gguf
import numpy as np


def hidden_states(path, tokens, segments=0):
    weights = tensors(path)

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T

    x = weights["token_embd.weight"][tokens] + weights["position_embd.weight"][: len(tokens)]
    x = norm(x + weights["token_types.weight"][segments], "token_embd_norm")
    for block in ("blk.0", "blk.1"):
        q, k, v = (linear(x, f"{block}.attn_{part}").reshape(len(x), 2, -1) for part in "qkv")
        scores = np.exp(np.einsum("ihd,jhd->hij", q, k) / q.shape[-1] ** 0.5)
        mixed = np.einsum("hij,jhd->ihd", scores / scores.sum(-1, keepdims=True), v)
        x = x + linear(mixed.reshape(x.shape), f"{block}.attn_output")
        x = norm(x, f"{block}.attn_output_norm")
        up = linear(x, f"{block}.ffn_up")
        up = up / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (up + 0.044715 * up**3)))
        x = norm(x + linear(up, f"{block}.ffn_down"), f"{block}.layer_output_norm")
    return x


def head_logits(path, tokens, segments):
    weights = tensors(path)
    pooled = np.tanh(weights["cls.weight"] @ hidden_states(path, tokens, segments)[0])
    return weights["cls.output.weight"] @ pooled


def tensors(path):
    return {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(path).tensors}
