"""Write a planned GGUF, holding one tensor in memory at a time."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from llamaloom.errors import ModelError
from llamaloom.host.files import require_space, written_atomically
from llamaloom.models.importer.blueprint import Slot
from llamaloom.models.importer.plan import Plan
from llamaloom.models.importer.types import ENGINE_TYPES, Quantize
from llamaloom.models.importer.weights import STORAGE, Weight, list_weights, widen
from llamaloom.models.progress import OnProgress, Progress
from llamaloom.models.tensor_types import BY_NAME

_NUMBERS_AT_ONCE = 1 << 19


@dataclass(frozen=True)
class _Tensor:
    name: str
    shape: tuple[int, ...]
    type: str
    read: Callable[[], NDArray[Any]]

    @property
    def bytes(self) -> int:
        return BY_NAME[self.type.lower()].size(math.prod(self.shape))


def write_model(
    plan: Plan,
    weight_files: Mapping[str, Path],
    target: Path,
    kind: str,
    *,
    quantize: Quantize,
    on_progress: OnProgress,
) -> None:
    """Make `target` the model in type `kind`, or leave it as it was."""
    name = plan.checkpoint.name
    weights = list_weights((f"{file} of {name}", path) for file, path in weight_files.items())
    filled = _fill_slots(plan, weights)
    written = kind
    if kind in ENGINE_TYPES:
        written = "BF16" if any(weight.dtype == "BF16" for _, weight in filled) else "F16"
    tensors = [_tensor(slot, weight, written) for slot, weight in filled]
    tensors += [_Tensor(k, v.shape, "F32", v.copy) for k, v in plan.blueprint.constants.items()]
    size = sum(tensor.bytes for tensor in tensors)
    # llama.cpp's pass counts as reading everything once more, and adds a smaller file.
    total, room = (size, size) if written == kind else (2 * size, size * 3 // 2)

    def report(done: int) -> None:
        on_progress(Progress("import", name, done, total))

    with written_atomically(target) as output:
        require_space(output.parent, room, f"Importing {name}")
        report(0)
        if written == kind:
            _write(plan, tensors, kind, output, report)
            return
        wide = output.with_suffix(".wide.tmp")
        try:
            _write(plan, tensors, written, wide, report)
            quantize(wide, output, kind)
        finally:
            wide.unlink(missing_ok=True)
        report(total)


def _fill_slots(plan: Plan, weights: Mapping[str, Weight]) -> list[tuple[Slot, Weight]]:
    blueprint, refusal = plan.blueprint, plan.checkpoint.refusal
    left = {_plain_name(name, blueprint.prefix): weight for name, weight in weights.items()}
    filled = []
    for slot in blueprint.slots:
        weight = left.pop(slot.source, None)
        if weight is None:
            raise refusal(f"it lacks the tensor {slot.source}")
        if weight.shape != slot.shape:
            raise refusal(f"{slot.source} is {weight.shape}, but config.json implies {slot.shape}")
        if weight.dtype not in STORAGE:
            raise refusal(f"{slot.source} is stored as {weight.dtype}, which is not supported")
        filled.append((slot, weight))
    for name in left:
        if not re.fullmatch(blueprint.unused, name):
            raise refusal(f"{blueprint.architecture} has no place for its tensor {name}")
    return filled


def _plain_name(name: str, prefix: str) -> str:
    # Checkpoints that came from TensorFlow name a norm's weight and bias in Greek.
    name = name.replace("LayerNorm.gamma", "LayerNorm.weight")
    return name.replace("LayerNorm.beta", "LayerNorm.bias").removeprefix(prefix)


def _tensor(slot: Slot, weight: Weight, kind: str) -> _Tensor:
    shape = slot.shape[::-1] if slot.transposed else slot.shape
    if slot.exact or len(shape) == 1:
        kind = "F32"
    elif shape[-1] % BY_NAME[kind.lower()].block:
        kind = "F16"
    return _Tensor(slot.name, shape, kind, partial(_read, slot, weight))


def _read(slot: Slot, weight: Weight) -> NDArray[Any]:
    stored = weight.read()
    if slot.rearrange:
        stored = slot.rearrange(stored).reshape(slot.shape)
    return stored.T if slot.transposed else stored


def _write(
    plan: Plan, tensors: list[_Tensor], kind: str, path: Path, report: Callable[[int], None]
) -> None:
    _write_header(plan, tensors, kind, path)
    done = 0
    with path.open("ab") as file:
        for tensor in tensors:
            file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
            for block in _encoded(plan, tensor):
                done += file.write(block)
                report(done)
        file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))


def _encoded(plan: Plan, tensor: _Tensor) -> Iterator[bytes]:
    rows = tensor.read().reshape(-1, tensor.shape[-1])
    step = max(_NUMBERS_AT_ONCE // tensor.shape[-1], 1)
    for start in range(0, len(rows), step):
        values = widen(rows[start : start + step])
        largest = float(np.abs(values).max())
        if not math.isfinite(largest):
            raise plan.checkpoint.refusal(f"{tensor.name} holds infinities or NaNs")
        if largest > 65504 and tensor.type not in ("F32", "BF16"):
            raise ModelError(
                f"{tensor.name} of {plan.checkpoint.name} holds {largest:g}, too large for "
                f"{tensor.type}.",
                remedy="Import it as :BF16.",
            )
        yield gguf.quantize(values, gguf.GGMLQuantizationType[tensor.type]).tobytes()


def _write_header(plan: Plan, tensors: list[_Tensor], kind: str, path: Path) -> None:
    writer = gguf.GGUFWriter(path, plan.blueprint.architecture)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for tensor in tensors:
        stored = gguf.GGMLQuantizationType[tensor.type]
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype("f4"), tensor.bytes, stored)
    try:
        with plan.checkpoint.reading("its configuration"):
            for key, value in plan.metadata.items():
                if type(value) is int:
                    writer.add_uint32(key, value)
                elif value != []:
                    writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
