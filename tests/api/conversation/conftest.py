from __future__ import annotations

import functools

import pytest

import llamaloom as ll
from tests.support.tiny_models import write_model


@pytest.fixture(scope="package")
def model_file(tmp_path_factory):
    """Makes a tiny model, given the arguments of `write_model`."""

    @functools.cache
    def make(kind="attention", **options):
        return write_model(tmp_path_factory.mktemp("talk") / "model.gguf", kind, **options)

    return make


@pytest.fixture(scope="package")
def llm(model_file):
    with ll.LLM(model_file(), context_size=4096, sequences=2, threads=1) as opened:
        yield opened
