"""What the layers above need from a model's vocabulary."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

# One score for each token of the vocabulary, or rows of them.
Logits = NDArray[np.float32]


class Vocabulary(Protocol):
    """A tokenizer that is safe to call from any thread."""

    @property
    def size(self) -> int:
        """The number of tokens."""

    @property
    def bos(self) -> int | None:
        """The token that starts a text."""

    @property
    def eos(self) -> int | None:
        """The token that ends a text."""

    @property
    def adds_bos(self) -> bool:
        """Whether the model expects BOS in front of every text."""

    @property
    def end_tokens(self) -> frozenset[int]:
        """Every token that ends generation."""

    @property
    def control_tokens(self) -> Mapping[str, int]:
        """Tokens that are matched only with `parse_special`, by their text."""

    @property
    def user_tokens(self) -> Mapping[str, int]:
        """User-defined tokens, by their text. They are matched even without `parse_special`."""

    def tokenize(
        self, text: str, *, add_bos: bool = False, parse_special: bool = False
    ) -> list[int]:
        """Split `text` into tokens."""

    def piece(self, token: int, *, special: bool = False) -> bytes:
        """The bytes that `token` adds to a text. Control tokens add none unless `special`."""
