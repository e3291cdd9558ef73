"""What an embedder and a reranker have in common: a model, an engine and a limit."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, Literal, TypeVar

from llamaloom.api.drivers.flow import Flow
from llamaloom.api.drivers.resource import Front, Resource
from llamaloom.api.model import AsyncModel, LoadOptions, Model, Source, model_for
from llamaloom.encoder.engine import EncoderStats
from llamaloom.encoder.packer import Call
from llamaloom.errors import InputError, ModelError
from llamaloom.host import checks
from llamaloom.models.inspection import GGUFInfo
from llamaloom.native.base_context import Floats
from llamaloom.native.encoder import Piece
from llamaloom.runtime.config import EncoderConfig, OnClose
from llamaloom.runtime.encoding import open_encoder

_E = TypeVar("_E", bound="Encoder")


class EncoderOptions(LoadOptions, total=False):
    """What an embedder and a reranker take. docs/embeddings.md describes each option."""

    max_length: int | Literal["tuned"] | None
    batch_size: int | None
    threads: int | tuple[int, int] | None
    check_memory: bool
    on_close: OnClose | None


class EncoderFront(Front[_E]):
    """What an embedder, a reranker and their async views answer at once."""

    @property
    def model(self) -> Model:
        """The model that it runs."""
        return self._inner._model

    @property
    def max_length(self) -> int:
        """The most tokens in one input or pair, with those that the model adds."""
        return self._inner._framer.limit

    def stats(self) -> EncoderStats:
        """The work done so far."""
        return self._inner._engine.stats


class Encoder(Resource):
    """Opens the model, unless it is given one, and runs its inputs in shared batches."""

    def __init__(self, what: str, source: Source | Model | AsyncModel, options: Any) -> None:
        config = checks.parse(EncoderConfig(), options)
        with model_for(source, options) as (model, owned):
            if model._weights.config.vocab_only:
                raise ModelError("The model was opened with vocab_only=True, so it has no weights.")
            self._prepare(model._weights.gguf)
            self._framer, engine = open_encoder(model._weights, config, rank=what == "reranker")
        self._model, self._engine = model, engine
        super().__init__(
            what, engine.close, config.on_close, wait=engine.join, parent=model, owns_parent=owned
        )

    def _prepare(self, info: GGUFInfo) -> None:
        """Refuse a model of the wrong kind, and read what this kind needs from it."""

    def _compute(self, inputs: Sequence[Piece], pooling: str | None) -> Flow[list[Floats]]:
        self._check_open()
        call = Call(inputs, pooling)
        try:
            self._engine.submit(call)
            outputs: list[Floats] = yield call.outcome
        finally:
            call.outcome.settle([])
        return outputs


def listed(name: str, items: Any) -> list[Any]:
    """The items of a list, an array or an iterator."""
    if not isinstance(items, Iterable) or isinstance(items, str | bytes | Mapping | Set):
        raise InputError(f"{name} must be a list, not {type(items).__name__}.")
    return list(items)
