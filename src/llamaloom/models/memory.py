"""How much RAM and VRAM a model and a context take, from the GGUF header alone."""

from __future__ import annotations

import math
import platform
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass
from operator import add

from llamaloom.errors import InputError
from llamaloom.models.header import TensorInfo
from llamaloom.models.inspection import GGUFInfo
from llamaloom.models.layers import OWN_CACHES, Layer, read_layers, setting
from llamaloom.models.tensor_types import BY_NAME

CACHE_TYPES = ("f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")

_FLOAT = 4
_EXPERTS = re.compile(r"\.ffn_[a-z_]+_(ch)?exps")
_INPUTS = ("token_embd.", "position_embd.", "token_types.", "per_layer_token_embd.")
_OUTPUTS = ("output.weight", "token_embd.weight")
_REARRANGED = {"q4_0", "q4_k", "iq4_nl", "mxfp4"}
if platform.machine().lower() in ("arm64", "aarch64"):
    _REARRANGED |= {"q5_k", "q6_k", "q8_0"}
# llama.cpp's own tables, fitted to measurements of resident memory.
_BYTES_PER_MODEL = 2 << 20
_BYTES_PER_TOKEN = 160
_BYTES_PER_MERGE = 110
_BYTES_PER_CONTEXT = 1 << 19
_BYTES_PER_CELL = 100
_BYTES_PER_TENSOR = 12_000
# The largest image for which a projector that takes any size makes its first buffers.
_WARM_UP_PATCHES = 92 * 92


@dataclass(frozen=True)
class MemoryEstimate:
    """Bytes for the weights and vocabulary, and for one context when its pool is full.

    The CPU computes on a rearranged copy of some quantized weights. With `mmap` the originals stay
    resident too, until the system wants the room: that is `file_cache`, which `ram` leaves out.
    """

    model_ram: int
    model_vram: int
    context_ram: int
    context_vram: int
    file_cache: int = 0

    def __add__(self, other: MemoryEstimate) -> MemoryEstimate:
        return MemoryEstimate(*map(add, astuple(self), astuple(other)))

    @property
    def ram(self) -> int:
        """The RAM for both."""
        return self.model_ram + self.context_ram

    @property
    def vram(self) -> int:
        """The VRAM for both, over all GPUs."""
        return self.model_vram + self.context_vram


def estimate(
    info: GGUFInfo,
    *,
    gpu_layers: int = 0,
    pool_size: int | None = None,
    context_size: int = 4096,
    sequences: int = 1,
    batch_size: int = 512,
    outputs: int | None = None,
    key_type: str = "f16",
    value_type: str = "f16",
    flash_attention: bool | None = None,
    full_window: bool = False,
    rollback: int = 0,
    cpu_experts: bool | int = False,
    packed: bool = False,
    lends: bool = False,
    head: bool = False,
) -> MemoryEstimate:
    """Estimate the memory of a model and one context. Pass `gpu_layers=0` where there is no GPU.

    `sequences` counts native sequences, and `outputs` the most rows of logits in a batch. The
    pool defaults to `context_size` cells for each sequence. A negative `gpu_layers` means all.
    `cpu_experts` is True for all layers, or counts the first ones. `packed` says that our kernels
    run the model. With `lends`, a GPU that holds no layer still computes large batches.
    `rollback` counts the snapshots that each sequence keeps of a recurrent state. With `head`,
    it is the estimate of just the context of the file's draft head.
    """
    for kind in (key_type, value_type):
        if kind not in CACHE_TYPES:
            raise InputError(
                f"{kind!r} is not a cache type.", remedy=f"Use one of {', '.join(CACHE_TYPES)}."
            )
    layers = read_layers(info, head=head)
    # The output counts as a layer, and is the first to go to the GPU.
    first_on_gpu = 0 if gpu_layers < 0 else max(len(layers) + 1 - gpu_layers, 0)
    cells = _padded(max(pool_size or context_size * sequences, batch_size))
    states = sequences * (1 + rollback)

    def cells_of(layer: Layer) -> int:
        if full_window or not layer.window:
            return cells
        return min(cells, _padded(layer.window * sequences + batch_size))

    def cache(layer: Layer) -> int:
        cell = BY_NAME[key_type].size(layer.keys) + BY_NAME[value_type].size(layer.values)
        caches = sequences if info.architecture in OWN_CACHES else 1
        return cell * cells_of(layer) * caches + layer.state * states * _FLOAT

    logits = info.vocab_size * _FLOAT * (outputs or sequences) if _generates(info) else 0
    pools = {cells_of(layer) for layer in layers if layer.keys}
    masks = sum(pools) * batch_size * (4 if flash_attention is False else 2)

    def scratch(layer: Layer) -> int:
        seen = cells_of(layer) if layer.keys else batch_size
        scores = layer.heads * seen if flash_attention is False else 0
        snapshots = layer.state * min(sequences * rollback, batch_size) * _FLOAT
        return _scratch(info, layer, scores, batch_size, sequences) + snapshots

    def side(part: Sequence[Layer], *other_steps: int) -> int:
        # The steps of a batch take turns in one buffer.
        return sum(map(cache, part)) + max([*map(scratch, part), *other_steps])

    offloads = gpu_layers != 0
    tables = (
        _BYTES_PER_CONTEXT + sum(pools) * _BYTES_PER_CELL + len(info.tensors) * _BYTES_PER_TENSOR
    )
    without_experts = layers if cpu_experts is True else layers[:cpu_experts]
    model_ram, model_vram = _weights(info, layers[:first_on_gpu], offloads, without_experts)
    # For a large batch the GPU computes what lies in RAM too, on a copy of one tensor at a time.
    lent = [scratch(one) + max(_largest(one.tensors), cache(one)) for one in layers[:first_on_gpu]]
    lent += [scratch(layer) + _largest(layer.tensors) for layer in without_experts]
    output = logits
    if not offloads:
        output += _largest(tensor for tensor in info.tensors if tensor.name in _OUTPUTS)
    matrices = [tensor for layer in layers[:first_on_gpu] for tensor in layer.tensors]
    matrices += [
        tensor for tensor in info.tensors if tensor.name == "output.weight" and not offloads
    ]
    if packed and not offloads:
        # For each row, our kernels keep the rounded activations and some scratch.
        widest = max((layer.hidden for layer in layers), default=0)
        tables += batch_size * (_FLOAT * setting(info, "embedding_length") + 2 * widest)
    # Our kernels pack all of these types, and drop the originals.
    twice = () if packed else _REARRANGED
    ram = side(layers[:first_on_gpu], 0 if offloads else logits) + masks + logits + tables
    vram = side(layers[first_on_gpu:], output, *lent) + masks if offloads or lends else 0
    if head:
        return MemoryEstimate(0, 0, ram, vram)
    cached = sum(tensor.bytes for tensor in matrices if tensor.type in twice)
    return MemoryEstimate(model_ram + _vocabulary(info), model_vram, ram, vram, cached)


def projector_bytes(info: GGUFInfo) -> int:
    """The weights of a projector, and the buffers that it takes on a GPU as it loads."""
    side, patch, width, hidden = (
        setting(info, f"vision.{key}")
        for key in ("image_size", "patch_size", "embedding_length", "feed_forward_length")
    )
    any_size = "qwen" in str(info.get("projector_type")) or info.get("vision.spatial_merge_size")
    patches = _WARM_UP_PATCHES if any_size else (side // max(patch, 1)) ** 2
    hidden *= 3 if info.tensor("v.blk.0.ffn_gate.weight") else 1
    return info.size + patches * (4 * width + hidden + 2 * 3 * patch**2) * _FLOAT


def dominant_type(info: GGUFInfo) -> str:
    """The cache type nearest to the type that most of the model's weights have.

    It is "f16" where the model's heads do not divide into the blocks of a quantized type.
    """
    sizes: Counter[str] = Counter()
    for tensor in info.tensors:
        sizes[tensor.type] += math.prod(tensor.shape)
    name = next((name for name, _ in sizes.most_common(1)), "f16")
    if name not in CACHE_TYPES:
        bits = BY_NAME[name].size(8 * 256) / 256
        name = "q4_0" if bits <= 4.5 else "q5_0" if bits <= 5.5 else "q8_0" if bits < 16 else "f16"
    head = setting(info, "embedding_length") // max(setting(info, "attention.head_count"), 1)
    heads = (setting(info, f"attention.{part}_length", default=head) for part in ("key", "value"))
    return "f16" if any(size % BY_NAME[name].block for size in heads) else name


def _padded(cells: int) -> int:
    return cells + -cells % 256


def _largest(tensors: Iterable[TensorInfo]) -> int:
    return max((tensor.bytes for tensor in tensors), default=0)


def _generates(info: GGUFInfo) -> bool:
    return info.get("attention.causal") is not False


def _vocabulary(info: GGUFInfo) -> int:
    merges = info.array_lengths.get("tokenizer.ggml.merges", 0)
    return _BYTES_PER_MODEL + info.vocab_size * _BYTES_PER_TOKEN + merges * _BYTES_PER_MERGE


def _weights(
    info: GGUFInfo, cpu_layers: Sequence[Layer], offloads: bool, without_experts: Sequence[Layer]
) -> tuple[int, int]:
    if not offloads:
        return info.size, 0
    staying = {tensor.name for layer in cpu_layers for tensor in layer.tensors}
    names = (tensor.name for layer in without_experts for tensor in layer.tensors)
    staying.update(filter(_EXPERTS.search, names))
    ram = sum(
        tensor.bytes
        for tensor in info.tensors
        if tensor.name in staying or tensor.name.startswith(_INPUTS)
    )
    # Embeddings are looked up on the CPU, so an output that shares them needs a copy.
    shared = info.tensor("token_embd.weight")
    copied = shared and _generates(info) and not info.tensor("output.weight")
    return ram, info.size - ram + (shared.bytes if shared and copied else 0)


def _scratch(info: GGUFInfo, layer: Layer, scores: int, rows: int, sequences: int) -> int:
    """The most that one layer holds at once while it computes a batch."""
    width = setting(info, "embedding_length")
    mixing = 4 * max(setting(info, "ssm.inner_size"), width) if layer.state else 0
    per_row = 4 * width + max(3 * layer.hidden, scores, mixing)
    return (per_row * rows + 2 * layer.state * min(sequences, rows)) * _FLOAT
