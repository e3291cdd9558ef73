"""The images of one job's prompt, which are encoded only if their cells must be computed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from llamaloom.engine.kv.media import FIRST_ID, chunk_around
from llamaloom.host.promise import Promise
from llamaloom.native.base_context import Floats
from llamaloom.native.batch import Span
from llamaloom.native.projector import ChunkShape

# Starts to encode an image, for as long as its argument says that the result is wanted.
Encode = Callable[[Callable[[], bool]], Promise[Sequence[Floats]]]


@dataclass(frozen=True)
class Chunk:
    """The cells that the `index`th array of an image's embeddings fills, such as one tile's."""

    shape: ChunkShape
    encode: Encode
    index: int


class PromptImages:
    """`chunks` are found by their first id."""

    def __init__(self, chunks: Mapping[int, Chunk]) -> None:
        self._chunks = chunks
        self._encoded: dict[Encode, Promise[Sequence[Floats]]] = {}

    def at(self, tokens: list[int], index: int) -> Chunk | None:
        """The chunk that `tokens[index]` is in, if it is an image's."""
        if index >= len(tokens) or tokens[index] < FIRST_ID:
            return None
        return self._chunks[tokens[chunk_around(tokens, index)[0]]]

    def encoded(self, chunk: Chunk, wanted: Callable[[], bool], wake: Callable[[], None]) -> bool:
        """Whether the chunk's embeddings are here. If not, `wake` is called when they are."""
        if chunk.encode not in self._encoded:
            self._encoded[chunk.encode] = chunk.encode(wanted)
            self._encoded[chunk.encode].when_done(wake)
        promise = self._encoded[chunk.encode]
        return promise.done() and bool(promise.result())

    def filled(self, span: Span, tokens: list[int]) -> Span:
        """`span` as it is, or with embeddings if it lies in a chunk of `tokens`."""
        if (chunk := self.at(tokens, span.start)) is None:
            return span
        skipped = span.start - chunk_around(tokens, span.start)[0]
        rows = self._encoded[chunk.encode].result()[chunk.index]
        return span._replace(
            tokens=[0] * len(span.tokens),
            embeddings=rows[skipped : skipped + len(span.tokens)],
            grid=chunk.shape.grid,
            skipped=skipped,
            causal=chunk.shape.causal,
        )
