"""What a model and its options leave to llama.cpp's kernels, where that is much of the work."""

from __future__ import annotations

from collections import Counter

from llamaloom.kernels.device import is_packed
from llamaloom.models.inspection import GGUFInfo
from llamaloom.models.layers import Layer, read_layers, setting
from llamaloom.models.tensor_types import BY_NAME

_LARGE_SHARE = 0.1
_ALIBI = ("bloom", "jina-bert-v2", "refact")
# llama.cpp computes these without flash attention.
_PLAIN_ATTENTION = ("grok", "t5", "t5encoder")
_LEAST_HEAD = 16


def left_to_llama_cpp(
    info: GGUFInfo, name: str, *, packs: bool = True, flash_attention: bool | None = None
) -> list[str]:
    """A phrase for each such part, on that set. `packs` is whether there is room to repack."""
    layers = read_layers(info)
    parts = (_matrices(layers, name, packs), _attention(info, layers, flash_attention), _scan(info))
    return [part for part in parts if part]


def _matrices(layers: list[Layer], name: str, packs: bool) -> str | None:
    tensors = (tensor for layer in layers for tensor in layer.tensors)
    matrices = [tensor for tensor in tensors if sum(size >= 32 for size in tensor.shape) > 1]
    left: Counter[str] = Counter()
    for tensor in matrices:
        # Without a packed copy, only quantized weights are ours.
        ours = is_packed(tensor, name) and (packs or BY_NAME[tensor.type].block > 1)
        left[tensor.type] += 0 if ours else tensor.bytes
    share = left.total() / max(sum(tensor.bytes for tensor in matrices), 1)
    types = ", ".join(kind for kind, size in left.most_common() if size)
    return f"{share:.0%} of its layers' weights (in {types})" if share >= _LARGE_SHARE else None


def _attention(info: GGUFInfo, layers: list[Layer], flash_attention: bool | None) -> str | None:
    if not (heads := max((layer.heads for layer in layers), default=0)):
        return None
    name = info.architecture
    size = setting(info, "attention.key_length", default=setting(info, "embedding_length") // heads)
    large_baichuan = name == "baichuan" and setting(info, "block_count") == 40
    if name in _ALIBI or large_baichuan or info.get("attention.max_alibi_bias"):
        return "its attention (it uses ALiBi)"
    if flash_attention is False or name in _PLAIN_ATTENTION:
        return "its attention (flash attention is off)"
    return f"its attention (a head has only {size} dimensions)" if size < _LEAST_HEAD else None


def _scan(info: GGUFInfo) -> str | None:
    names = [tensor.name for tensor in info.tensors]
    if any(".time_mix_" in name for name in names):
        return "its RWKV layers"
    return "its Mamba scans" if any(name.endswith(".ssm_d") for name in names) else None
