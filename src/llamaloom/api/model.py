"""`Model`: weights and vocabulary."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal, TypeAlias

from typing_extensions import TypedDict, Unpack

from llamaloom import checks
from llamaloom.api.drivers.flow import Blocking, Flow, awaitable
from llamaloom.api.drivers.resource import AsyncResource, OnClose, Resource
from llamaloom.api.options import check_keywords
from llamaloom.api.sequence.context import AsyncContext, Context
from llamaloom.api.sizing import ContextOptions, gpu_layers_for
from llamaloom.errors import InputError
from llamaloom.host.reservations import reserve
from llamaloom.models.inspection import GGUFInfo, read_gguf
from llamaloom.models.layers import memory_kind
from llamaloom.models.memory import estimate
from llamaloom.models.preflight import check_loadable
from llamaloom.models.progress import OnProgress, Progress
from llamaloom.native.devices import free_vram
from llamaloom.native.model import SPLIT_MODES, NativeModel
from llamaloom.runtime.adapters import Adapter, AdapterStore
from llamaloom.runtime.sources import resolve
from llamaloom.vocabulary import Vocabulary

Source: TypeAlias = "str | os.PathLike[str]"


class LoadOptions(TypedDict, total=False):
    """How weights are loaded. docs/models.md describes each option."""

    gpu_layers: int | Literal["auto", "all"]
    mmap: bool
    mlock: bool
    split_mode: Literal["none", "layer", "row", "tensor"]
    tensor_split: Sequence[float]
    main_gpu: int
    cpu_experts: bool
    on_progress: OnProgress | None


@dataclass(frozen=True)
class ModelInfo:
    """Facts about a model. `size` is in bytes; `memory` names its kind of state."""

    path: Path
    architecture: str
    description: str
    size: int
    parameters: int
    trained_context_size: int
    vocabulary_size: int
    memory: str
    gpu_layers: int
    chat_template: str | None = field(repr=False)
    metadata: Mapping[str, Any] = field(repr=False)


@dataclass(frozen=True)
class SpecialTokens:
    """A model's special token ids, or None where it has none. Any of `end` ends a generation."""

    bos: int | None
    eos: int | None
    newline: int | None
    end: frozenset[int]
    infill_prefix: int | None
    infill_suffix: int | None
    infill_middle: int | None
    adds_bos: bool


class _Vocabulary:
    """What `Model` and `AsyncModel` answer at once."""

    @property
    def _model(self) -> Model:
        raise NotImplementedError

    @property
    def _vocabulary(self) -> Vocabulary:
        return self._model._native.vocabulary

    @property
    def info(self) -> ModelInfo:
        """Facts about the model."""
        return self._model._info

    @property
    def special_tokens(self) -> SpecialTokens:
        """The ids of its special tokens."""
        words = self._model._native.vocabulary
        infill = map(words.special.get, ("fim_pre", "fim_suf", "fim_mid"))
        prefix, suffix, middle = infill
        newline = words.special.get("nl")
        return SpecialTokens(
            words.bos, words.eos, newline, words.end_tokens, prefix, suffix, middle, words.adds_bos
        )

    def tokenize(
        self, text: str, *, add_bos: bool = False, parse_special: bool = False
    ) -> list[int]:
        """Split text into token ids. Only with `parse_special` can it become a control token."""
        vocabulary = self._model._native.vocabulary
        return vocabulary.tokenize(text, add_bos=add_bos, parse_special=parse_special)

    def detokenize(self, tokens: Iterable[int], *, special: bool = False) -> str:
        """Join tokens into text, with control tokens if `special`. A broken character is U+FFFD."""
        vocabulary = self._model._native.vocabulary
        return vocabulary.detokenize(tokens, special=special).decode(errors="replace")

    def token_text(self, token: int) -> str:
        """A token as the vocabulary spells it, such as `Ġthe` or `<0x0A>`."""
        return self._model._native.vocabulary.text(token)

    def token_bytes(self, token: int, *, special: bool = False) -> bytes:
        """The bytes that a token adds to a text. They may be part of a character."""
        vocabulary = self._model._native.vocabulary
        return vocabulary.piece(*vocabulary.checked([token]), special=bool(special))


class Model(_Vocabulary, Resource):
    """A model's weights and vocabulary. Safe to share between threads and contexts.

    `source` is a GGUF file, a folder or a hub repository. `vocab_only` loads just the tokenizer.
    An exception from `on_progress` cancels the load.
    """

    def __init__(
        self,
        source: Source,
        *,
        vocab_only: bool = False,
        check_memory: bool = True,
        on_close: OnClose | None = None,
        **options: Unpack[LoadOptions],
    ) -> None:
        given = check_keywords(options, LoadOptions)
        checks.function("on_close", on_close)
        on_progress = checks.function("on_progress", given.pop("on_progress", None))
        layers = given.pop("gpu_layers", "auto")
        _check_placement(given)
        self._gguf = gguf = read_gguf(resolve(source, on_progress=on_progress))
        check_loadable(gguf, vocab_only=vocab_only)
        self._cpu_experts = bool(given.get("cpu_experts"))
        layers = 0 if vocab_only else gpu_layers_for(gguf, layers, self._cpu_experts)
        self._native = native = _load(gguf, layers, vocab_only, check_memory, on_progress, given)
        self._adapters = adapters = AdapterStore(native, on_progress)

        def release() -> None:
            adapters.close()
            native.close()

        Resource.__init__(self, "model", release, on_close=on_close)
        words = native.vocabulary
        listed = gguf.metadata.get("llamaloom.end_token_ids", ())
        words.end_tokens |= {t for t in listed if isinstance(t, int) and 0 <= t < words.size}
        template = gguf.metadata.get("tokenizer.chat_template")
        self._info = ModelInfo(
            path=gguf.paths[0],
            architecture=gguf.architecture,
            description=native.description,
            size=gguf.size,
            parameters=gguf.parameters,
            trained_context_size=native.trained_context_size or gguf.get("context_length", 0),
            vocabulary_size=words.size,
            memory="none" if vocab_only else memory_kind(gguf),
            gpu_layers=layers,
            chat_template=template if isinstance(template, str) else None,
            metadata=MappingProxyType(dict(gguf.metadata)),
        )

    def context(self, **options: Unpack[ContextOptions]) -> Context:
        """Create a context, whose sequences share its batches. See docs/sequences.md."""
        return Context(self, **options)

    def adapter(self, path: Source, *, on_progress: OnProgress | None = None) -> Adapter:
        """Load a LoRA adapter ahead of its use in `lora=`, and keep it while you hold it."""
        self._check_open()
        return self._adapters.load(path, checks.function("on_progress", on_progress))

    def __repr__(self) -> str:
        return f"Model({str(self._info.path)!r})"

    @property
    def _model(self) -> Model:
        return self


class AsyncModel(_Vocabulary, AsyncResource[Model]):
    """A `Model` for asyncio. It loads in `async with` or `await AsyncModel.open(...)`."""

    def __init__(
        self,
        source: Source,
        *,
        vocab_only: bool = False,
        check_memory: bool = True,
        on_close: OnClose | None = None,
        **options: Unpack[LoadOptions],
    ) -> None:
        given = check_keywords(options, LoadOptions)
        on_progress = given.pop("on_progress", None)
        given.update(vocab_only=vocab_only, check_memory=check_memory, on_close=on_close)
        super().__init__(lambda report: Model(source, on_progress=report, **given), on_progress)

    def context(self, **options: Unpack[ContextOptions]) -> AsyncContext:
        """A context, which opens with `await` or `async with`."""
        return AsyncContext(self._model, **options)

    def _adapter(self, path: Source, *, on_progress: OnProgress | None = None) -> Flow[Adapter]:
        """Load a LoRA adapter ahead of its use in `lora=`, and keep it while you hold it."""
        load = functools.partial(self._model.adapter, path, on_progress=on_progress)
        adapter: Adapter = yield Blocking(load)
        return adapter

    adapter = awaitable(_adapter)

    @property
    def _model(self) -> Model:
        return self._inner


def model_for(
    source: Source | Model | AsyncModel, options: Mapping[str, Any]
) -> tuple[Model, bool]:
    """The model that a constructor was given or has to open, and whether it opened it."""
    load = {name: options[name] for name in LoadOptions.__optional_keys__ if name in options}
    if not isinstance(source, Model | AsyncModel):
        return Model(source, check_memory=options.get("check_memory", True), **load), True
    if late := sorted(load.keys() - {"on_progress"}):
        raise InputError(f"{late[0]} cannot change a Model that is loaded. Pass it to Model(...).")
    return source._model, False


def _check_placement(options: dict[str, Any]) -> None:
    checks.one_of("split_mode", options.get("split_mode", "layer"), SPLIT_MODES)
    checks.integer("main_gpu", options.get("main_gpu", 0), 0, 1 << 10)
    shares = options.get("tensor_split", ())
    if isinstance(shares, str) or not isinstance(shares, Sequence):
        raise InputError(f"tensor_split must be a list of shares, not {shares!r:.80}.")
    for share in shares:
        checks.number("A share in tensor_split", share, 0)
    for name in ("mmap", "mlock", "cpu_experts"):
        checks.one_of(name, options.get(name, True), (True, False))


def _load(
    gguf: GGUFInfo,
    layers: int,
    vocab_only: bool,
    check: bool,
    on_progress: OnProgress | None,
    options: dict[str, Any],
) -> NativeModel:
    def report(fraction: float) -> None:
        if on_progress:
            on_progress(Progress("load", gguf.paths[0].name, int(fraction * gguf.size), gguf.size))

    if vocab_only:
        return NativeModel(gguf.paths[0], vocab_only=True, gpu_layers=0, on_progress=report)
    need = estimate(gguf, gpu_layers=layers, cpu_experts=options.get("cpu_experts", False))
    # Mapped weights need not fit: the system reads them again as it must.
    pinned = options.get("mlock") or not options.get("mmap", True)
    with reserve(
        gguf.paths[0].name,
        ram=need.model_ram if pinned else 0,
        vram=need.model_vram,
        free_vram=free_vram(),
        check=check,
        remedy="Use a smaller quantization or fewer gpu_layers, or pass check_memory=False.",
    ):
        return NativeModel(gguf.paths[0], gpu_layers=layers, on_progress=report, **options)
