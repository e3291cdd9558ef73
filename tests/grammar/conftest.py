from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache

import pytest

from llamaloom.native.model import NativeModel
from llamaloom.vocabulary import Vocabulary
from tests.support.engine_source import engine_source


@pytest.fixture(scope="package")
def real_vocabulary() -> Iterator[Callable[[str], Vocabulary]]:
    """Opens one of llama.cpp's vocabulary files by name."""
    models: list[NativeModel] = []

    @cache
    def load(name: str) -> Vocabulary:
        path = engine_source() / "models" / f"ggml-vocab-{name}.gguf"
        models.append(NativeModel(path, vocab_only=True))
        return models[-1].vocabulary

    yield load
    for model in models:
        model.close()
