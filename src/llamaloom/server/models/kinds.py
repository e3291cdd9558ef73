"""The three kinds of model, and how a GGUF's header tells them apart."""

from __future__ import annotations

from enum import Enum
from typing import TypeAlias

import llamaloom as ll
from llamaloom.models.inspection import GGUFInfo
from llamaloom.models.layers import memory_kind

Engine: TypeAlias = ll.AsyncLLM | ll.AsyncEmbedder | ll.AsyncReranker

# llama.cpp's codes for mean, first-token and last-token pooling, and for a classifier.
_POOLINGS, _RANK = (1, 2, 3), 4


class Kind(Enum):
    """What a model does. The value is what errors call it."""

    GENERATOR = "generating model"
    EMBEDDER = "embedding model"
    RERANKER = "rerank model"


ENGINES: dict[Kind, type[Engine]] = {
    Kind.GENERATOR: ll.AsyncLLM,
    Kind.EMBEDDER: ll.AsyncEmbedder,
    Kind.RERANKER: ll.AsyncReranker,
}


def kind_of(info: GGUFInfo) -> Kind:
    """What the model is for, by its head and its pooling."""
    if info.is_adapter or info.architecture == "clip":
        raise ll.ModelError(f"{info.paths[0].name} is an adapter or a projector, not a model.")
    if info.has_classifier or info.get("pooling_type") == _RANK:
        return Kind.RERANKER
    embeds = info.get("pooling_type") in _POOLINGS or memory_kind(info) == "none"
    return Kind.EMBEDDER if embeds else Kind.GENERATOR
