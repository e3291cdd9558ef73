"""Write a planned GGUF, holding one tensor in memory at a time."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from llamaloom.errors import ModelError
from llamaloom.host.files import require_space, written_atomically
from llamaloom.models.importer.blueprint import Slot
from llamaloom.models.importer.checkpoint import USE_A_GGUF, USE_ANOTHER
from llamaloom.models.importer.heads import HEAD, has_head, with_own_head
from llamaloom.models.importer.plan import Plan
from llamaloom.models.importer.types import ENGINE_TYPES, Quantize
from llamaloom.models.importer.weights import STORAGE, Weight, list_weights, widen
from llamaloom.models.inspection import fingerprint, read_gguf
from llamaloom.models.progress import OnProgress, Progress
from llamaloom.models.sources import imported_projector
from llamaloom.models.tensor_types import BY_NAME

_NUMBERS_AT_ONCE = 1 << 19


@dataclass(frozen=True)
class _Tensor:
    name: str
    shape: tuple[int, ...]
    type: str
    parts: Sequence[Callable[[], NDArray[Any]]] = field(compare=False)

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
) -> list[str]:
    """Make `target` the model in type `kind`, and its projector, or leave it as it was.

    Returns the fingerprints of the other files that release 0.1 made for the same request. Jobs
    and state files know a model by one, and only its bytes can give it.
    """
    name, projector = plan.checkpoint.name, plan.projector
    weights = list_weights(name, weight_files)
    released, plan = plan.uncorrected, with_own_head(plan, weights)
    model = _File.of(plan, weights, kind)
    kinds = {kind, released.default_type if kind == plan.default_type else kind}
    earlier = [_File.of(released, weights, each) for each in sorted(kinds)]
    earlier = [file for file in earlier if file != model]
    seeing = projector and _File.of(projector, weights, "Q8_0" if kind in ENGINE_TYPES else kind)
    total, done = sum(file.work for file in (*earlier, model, seeing) if file), 0

    def report(more: int) -> None:
        nonlocal done
        done += more
        on_progress(Progress("import", name, done, total))

    with written_atomically(target) as output:
        require_space(
            output.parent, model.room + (seeing.room if seeing else 0), f"Importing {name}"
        )
        report(0)
        fingerprints = []
        for file in earlier:
            file.write(output, quantize, report)
            fingerprints.append(fingerprint(read_gguf(output)))
        model.write(output, quantize, report)
        if seeing:
            with written_atomically(imported_projector(target)) as second:
                seeing.write(second, quantize, report)
    return fingerprints


@dataclass(frozen=True)
class _File:
    """A GGUF of type `kind`. We write it as `written`, and llama.cpp does the rest."""

    plan: Plan = field(compare=False)
    metadata: Mapping[str, Any]
    tensors: list[_Tensor]
    kind: str
    written: str

    @classmethod
    def of(cls, plan: Plan, weights: Mapping[str, Weight], kind: str) -> _File:
        written = kind
        if kind in ENGINE_TYPES:
            written = "BF16" if any(each.dtype == "BF16" for each in weights.values()) else "F16"
        return cls(plan, plan.metadata, _tensors(plan, weights, written), kind, written)

    @property
    def size(self) -> int:
        return sum(tensor.bytes for tensor in self.tensors)

    @property
    def work(self) -> int:
        """llama.cpp's pass counts as reading everything once more."""
        return self.size if self.written == self.kind else 2 * self.size

    @property
    def room(self) -> int:
        """llama.cpp's pass adds a smaller file."""
        return self.size if self.written == self.kind else self.size * 3 // 2

    def write(self, output: Path, quantize: Quantize, report: Callable[[int], None]) -> None:
        if self.written == self.kind:
            _write(self.plan, self.tensors, self.kind, output, report)
            return
        wide = output.with_suffix(".wide.tmp")
        try:
            _write(self.plan, self.tensors, self.written, wide, report)
            quantize(wide, output, self.kind)
        finally:
            wide.unlink(missing_ok=True)
        report(self.size)


def _tensors(plan: Plan, weights: Mapping[str, Weight], kind: str) -> list[_Tensor]:
    blueprint, refusal = plan.blueprint, plan.checkpoint.refusal
    found = {blueprint.plain_name(name): weight for name, weight in weights.items()}
    # Of two tied tensors, a checkpoint may keep either.
    if blueprint.embeddings and HEAD in found and not has_head(plan):
        found.setdefault(blueprint.embeddings, found[HEAD])
    tensors, used = [], set()
    for slot in blueprint.slots:
        sources = [slot.source.format(number) for number in range(slot.stacked or 1)]
        for source in sources:
            weight = found.get(source)
            if weight is None:
                raise refusal(f"it lacks the tensor {source}")
            if weight.shape != slot.shape:
                raise refusal(f"{source} is {weight.shape}, but config.json implies {slot.shape}")
            if weight.dtype not in STORAGE:
                raise refusal(
                    f"{source} is stored as {weight.dtype}, which is not supported", USE_A_GGUF
                )
        used.update(sources)
        tensors.append(_tensor(slot, [found[source] for source in sources], kind))
    for name in found:
        if name not in used and not re.fullmatch(blueprint.unused, name):
            raise refusal(
                f"{blueprint.architecture} has no place for its tensor {name}", USE_ANOTHER
            )
    return tensors + [_Tensor(k, v.shape, "F32", [v.copy]) for k, v in blueprint.constants.items()]


def _tensor(slot: Slot, weights: list[Weight], kind: str) -> _Tensor:
    shape = slot.shape if slot.rows is None else (len(slot.rows), *slot.shape[1:])
    shape = shape[::-1] if slot.transposed else shape
    if slot.exact or len(shape) == 1:
        kind = "F32"
    elif shape[-1] % BY_NAME[kind.lower()].block:
        kind = "F16"
    shape = (slot.stacked, *shape) if slot.stacked else shape
    return _Tensor(slot.name, shape, kind, [partial(_read, slot, weight) for weight in weights])


def _read(slot: Slot, weight: Weight) -> NDArray[Any]:
    stored = weight.read()
    if slot.rearrange:
        stored = slot.rearrange(stored).reshape(slot.shape)
    if slot.rows is not None:
        stored = stored[list(slot.rows)]
    if slot.adjust:
        stored = slot.adjust(widen(stored))
    return stored.T if slot.transposed else stored


def _write(
    plan: Plan, tensors: list[_Tensor], kind: str, path: Path, report: Callable[[int], None]
) -> None:
    _write_header(plan, tensors, kind, path)
    with path.open("ab") as file:
        for tensor in tensors:
            file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
            for read in tensor.parts:
                for block in _encoded(plan, tensor, read()):
                    report(file.write(block))
        file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))


def _encoded(plan: Plan, tensor: _Tensor, part: NDArray[Any]) -> Iterator[bytes]:
    rows = part.reshape(-1, tensor.shape[-1])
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
                elif type(value) is bytes:
                    writer.add_array(key, value)
                elif value != []:
                    writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
