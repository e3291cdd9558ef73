import threading

import pytest

from llamaloom.native.encoder import NativeEncoder
from tests.support.tiny_encoders import write_bert, write_qwen3


@pytest.fixture(scope="package")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoders")
    return {
        "encoder": write_bert(folder / "encoder.gguf", context_size=1024),
        "decoder": write_qwen3(folder / "decoder.gguf", context_size=1024),
        "cross-encoder": write_bert(folder / "cross.gguf", pooling=None, labels=1),
        "decoder-reranker": write_qwen3(folder / "ranker.gguf", reranker=True, context_size=1024),
    }


class Gate:
    """Holds every native batch until it is opened, and records what each was given."""

    def __init__(self):
        self.entered, self.opened = threading.Event(), threading.Event()
        self.batches, self.threads, self.encoders = [], [], set()


@pytest.fixture
def gate(monkeypatch):
    gate, compute = Gate(), NativeEncoder.compute

    def held(encoder, pieces, threads):
        gate.batches.append([list(piece.tokens) for piece in pieces])
        gate.threads.append(threads)
        gate.encoders.add(encoder)
        gate.entered.set()
        assert gate.opened.wait(60)
        return compute(encoder, pieces, threads)

    monkeypatch.setattr(NativeEncoder, "compute", held)
    yield gate
    gate.opened.set()
