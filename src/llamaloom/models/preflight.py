"""Refuse metadata on which llama.cpp would abort the process instead of reporting an error.

llama.cpp has hundreds of assertions that belong to one architecture. These are the common ones.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from llamaloom.errors import ModelError
from llamaloom.models.inspection import GGUFInfo
from llamaloom.models.layers import MAX_LAYERS, read_layers, setting

_REMEDY = "Get another conversion of the model."
_MAX_EXPERTS = 1024
_CHOICES = {
    "rope.scaling.type": ("none", "linear", "yarn", "longrope"),
    "classifier.activation": ("gelu", "silu", "tanh"),
}
_ALIGNMENT = 32
# Other architectures have good uses for what these cannot take, such as heads that vary by layer.
_WHOLE_HEAD_ROPE = ("llama", "qwen2", "qwen3", "qwen2moe", "qwen3moe")
_ALIKE_LAYERS = (*_WHOLE_HEAD_ROPE, "gemma", "gemma2", "gemma3", "phi3")
_ROTARY = (*_ALIKE_LAYERS, "lfm2")
_ALIKE_HEADS = (*_WHOLE_HEAD_ROPE, "lfm2", "bert", "gpt2", "eagle3")
_PLAIN_OUTPUT = (
    *_ALIKE_LAYERS,
    "eagle3",
    "gpt2",
    "bert",
    "nomic-bert",
    "jina-bert-v2",
    "jina-bert-v3",
)
_PROJECTING = ("qwen3", "gemma3")


def check_loadable(info: GGUFInfo, *, vocab_only: bool = False) -> None:
    """Raise `ModelError` unless the file is a model that is safe to hand to llama.cpp."""
    path = info.paths[0]
    if info.is_adapter:
        raise ModelError(
            f"{path} is an adapter, not a model.", remedy="Pass it as `lora` with its model."
        )
    if info.architecture == "clip":
        raise ModelError(
            f"{path} is an image or audio projector.", remedy="Name the model beside it."
        )
    if info.metadata.get("tokenizer.ggml.model") == "llama" and info.lacks_byte_tokens:
        raise ModelError(
            f"{path} has a SentencePiece vocabulary without byte tokens, so the engine would "
            f"abort on any character that it lacks.",
            remedy=_REMEDY,
        )
    if vocab_only:
        return
    if not info.tensors:
        raise ModelError(
            f"{path} has no weights.", remedy="To tokenize with it, pass vocab_only=True."
        )
    if any(tensor.offset % _ALIGNMENT for tensor in info.tensors):
        raise ModelError(
            f"{path} does not align its tensors to {_ALIGNMENT} bytes.", remedy=_REMEDY
        )
    for faults in (_layers, _heads, _outputs, _experts, _numbers):
        for fault in faults(info):
            raise ModelError(
                f"{path} cannot be loaded: {info.architecture}.{fault}.", remedy=_REMEDY
            )


def _layers(info: GGUFInfo) -> Iterator[str]:
    layers = setting(info, "block_count")
    if not 1 <= layers <= MAX_LAYERS:
        yield f"block_count is {info.get('block_count')!r}, not 1 to {MAX_LAYERS}"
    if setting(info, "nextn_predict_layers") > layers:
        yield f"nextn_predict_layers is more than its {layers} layers"
    slides = info.architecture in ("gemma2", "gemma3") and setting(info, "attention.sliding_window")
    if slides and not any(layer.window for layer in read_layers(info)):
        yield "attention.sliding_window is set, but no layer slides"


def _heads(info: GGUFInfo) -> Iterator[str]:
    for key in ("attention.head_count", "attention.head_count_kv"):
        counts = info.get(key)
        if (
            info.architecture in _ALIKE_LAYERS
            and isinstance(counts, tuple)
            and len(set(counts)) > 1
        ):
            yield f"{key} differs between layers"
    for layer in range(setting(info, "block_count")):
        heads = setting(info, "attention.head_count", layer)
        key_heads = setting(info, "attention.head_count_kv", layer, heads)
        if heads and key_heads and heads % key_heads:
            yield f"attention.head_count_kv, {key_heads}, does not divide its {heads} heads"
    head = setting(info, "embedding_length") // max(setting(info, "attention.head_count"), 1)
    keys = setting(info, "attention.key_length", default=head)
    values = setting(info, "attention.value_length", default=head)
    rotated = setting(info, "rope.dimension_count", default=keys)
    if info.architecture in _ALIKE_HEADS and keys != values:
        yield f"attention.key_length is {keys}, but its values have {values}"
    least = keys if info.architecture in _WHOLE_HEAD_ROPE else 2
    if info.architecture in _ROTARY and (rotated % 2 or not least <= rotated <= keys):
        yield f"rope.dimension_count, {rotated}, does not fit its heads of size {keys}"


def _outputs(info: GGUFInfo) -> Iterator[str]:
    width = setting(info, "embedding_length")
    claimed = setting(info, "embedding_length_out") or width
    projected = info.architecture in _PROJECTING and info.tensor("dense_2.weight")
    if info.architecture in _PLAIN_OUTPUT and claimed != width and not projected:
        yield f"embedding_length_out is {claimed}, but its layers give {width} numbers"


def _experts(info: GGUFInfo) -> Iterator[str]:
    experts = setting(info, "expert_count")
    if experts <= 1 and info.architecture in ("hunyuan-dense", "hunyuan_vl"):
        return
    layers = range(setting(info, "block_count"))
    used = max(setting(info, "expert_used_count", layer) for layer in layers)
    groups = setting(info, "expert_group_count")
    if experts > _MAX_EXPERTS:
        yield f"expert_count is {experts:,}, above the engine's limit of {_MAX_EXPERTS:,}"
    if not min(experts, 1) <= used <= experts:
        yield f"expert_used_count is {used}, but it has {experts} experts"
    if groups >= max(experts, 1) or (groups > 1 and experts % groups):
        yield f"expert_group_count, {groups}, does not divide its {experts} experts"
    if groups > 1 and not 0 < setting(info, "expert_group_used_count") < groups:
        yield f"expert_group_used_count is not 1 to {groups - 1}"


def _numbers(info: GGUFInfo) -> Iterator[str]:
    for key, choices in _CHOICES.items():
        if info.get(key, choices[0]) not in choices:
            yield f"{key} is {info.get(key)!r:.60}, not one of {', '.join(choices)}"
    for key in ("attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon"):
        value = info.get(key, 0.0)
        if isinstance(value, float) and not 0 <= value < math.inf:
            yield f"{key} is {value}, not a small positive number"
