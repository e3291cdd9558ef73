"""Whole models on our kernels, against the same files on the stock ones."""

import numpy as np
import pytest

import llamaloom as ll
from benchmarks.divergence import divergence, log_probabilities, widened
from llamaloom.host.reservations import available_ram, reserve
from llamaloom.kernels.choice import choose
from llamaloom.kernels.device import SLOWER_TYPES, is_packed
from llamaloom.models.inspection import read_gguf
from llamaloom.native.quantize import quantize
from tests.conftest import SMOL
from tests.support.tiny_models import write_adapter

pytestmark = pytest.mark.cpu

TEXT = "The loom weaves many threads into one cloth, and the weaver counts them all."


def counts(model):
    return model._weights.native.device.counts()


def scores(model, *, lora=None, **options):
    with ll.LLM(model, **options) as llm:
        return np.array(llm.score(TEXT[:8], [TEXT[8:]], lora=lora)[0].logprobs)


@pytest.fixture(scope="module")
def stock_smol():
    with ll.Model(SMOL, kernels=False) as model:
        yield model


@pytest.fixture
def halved(tiny_paths, tmp_path):
    def convert(kind):
        quantize(tiny_paths[kind], tmp_path / "half.gguf", "F16")
        return tmp_path / "half.gguf"

    return convert


def test_every_matrix_and_attention_of_a_real_model_is_ours(stock_smol):
    with ll.Model(SMOL) as model, model.context() as context:
        before = counts(model)
        context.sequence().logits(model.tokenize(TEXT))
        after = counts(model)
        assert after.attentions - before.attentions == 30
        assert after.products - before.products == 30 * 7 + 1
        assert after.unpacked_bytes == 0
        # The embeddings, which the output shares, are among them once.
        tensors = read_gguf(model.info.path).tensors
        assert after.packed_bytes == sum(t.bytes for t in tensors if is_packed(t, choose().name))
    assert stock_smol._weights.native.device is None


def test_ours_are_as_close_as_the_stock_kernels_to_the_same_weights_in_f32(smol_model, tmp_path):
    path = smol_model.info.path
    exact = log_probabilities(widened(path, tmp_path), choose(False))
    found = [log_probabilities(path, choose(on)) for on in (True, False)]
    ours, stock = (divergence(exact, rows) for rows in found)
    assert ours < 0.005
    assert max(map(divergence, exact, found[0])) < 0.1
    # With dot products, both round activations in groups of 32, and only chance parts them.
    assert ours < stock * (0.6 if choose().name in ("AVX2", "AVX-512") else 1.15)


@pytest.mark.parametrize("kind", ["attention", "window", "recurrent", "hybrid"])
@pytest.mark.parametrize("options", [{}, {"mmap": False}, {"mlock": True, "split_mode": "none"}])
def test_each_kind_of_memory_agrees(halved, kind, options):
    path = halved(kind)
    with ll.Model(path, **options) as ours, ll.Model(path, kernels=False) as stock:
        assert scores(ours) == pytest.approx(scores(stock), abs=0.03)
        assert counts(ours).products > 0


@pytest.mark.parametrize("kind", ["F16", "Q4_0"])
def test_a_type_that_the_set_is_slower_on_is_left_to_llama_cpp(
    tiny_paths, tmp_path, monkeypatch, caplog, kind
):
    path = tmp_path / "model.gguf"
    quantize(tiny_paths["attention"], path, kind)
    monkeypatch.setitem(SLOWER_TYPES, choose().name, (kind.lower(),))
    with ll.Model(path) as ours, ll.Model(path, kernels=False) as stock:
        assert scores(ours) == pytest.approx(scores(stock), abs=0.3)
        packed = [t for t in read_gguf(path).tensors if is_packed(t, choose().name)]
        assert kind.lower() not in {t.type for t in packed}
        assert counts(ours).packed_bytes <= sum(t.bytes for t in packed)
        assert counts(ours).attentions > 0
    assert f"weights (in {kind.lower()})" in caplog.text


def test_attention_that_is_not_ours_runs_on_the_stock_kernels_and_is_logged(stock_smol, caplog):
    with ll.Model(SMOL) as model:
        found = scores(model, flash_attention=False)
        assert found == pytest.approx(scores(stock_smol, flash_attention=False), abs=0.4)
        assert counts(model).attentions == 0 < counts(model).products
        scores(model, flash_attention=False)
    assert [message.split(", ")[1] for message in caplog.messages] == [
        "llama.cpp's slower kernels compute its attention (flash attention is off)."
    ]


@pytest.mark.parametrize(("kind", "error"), [("q8_0", 0.3), ("q4_0", 2)])
def test_a_quantized_cache_stays_on_our_attention(smol_model, kind, error, caplog):
    exact, before = scores(smol_model), counts(smol_model).attentions
    assert scores(smol_model, key_type=kind, value_type=kind) == pytest.approx(exact, abs=error)
    assert counts(smol_model).attentions >= before + 30
    assert not caplog.messages


@pytest.mark.parametrize(("rank", "kind"), [(4, np.float32), (32, np.float16)])
def test_an_adapter_applies_whether_or_not_it_is_packed(halved, tmp_path, rank, kind):
    path, adapter = halved("attention"), write_adapter(tmp_path / "a.gguf", rank=rank, kind=kind)
    with ll.Model(path) as ours, ll.Model(path, kernels=False) as stock:
        packed = counts(ours).packed_bytes
        adapted = scores(ours, lora=adapter)
        assert adapted == pytest.approx(scores(stock, lora=adapter), abs=0.03)
        assert np.abs(adapted - scores(ours)).max() > 0.5
        assert (counts(ours).packed_bytes > packed) == (rank == 32)


@pytest.mark.parametrize("saved_by_ours", [True, False])
def test_a_state_file_opens_on_the_other_kernels(smol_model, stock_smol, tmp_path, saved_by_ours):
    writer, reader = (smol_model, stock_smol)[:: 1 if saved_by_ours else -1]
    with writer.context() as context:
        sequence = context.sequence()
        sequence.feed(writer.tokenize("The capital of France"))
        sequence.save(tmp_path / "state")
    with reader.context() as context:
        sequence = context.sequence()
        sequence.load(tmp_path / "state")
        assert reader.detokenize([sequence.logits(reader.tokenize(" is")).argmax()]) == " Paris"
        assert context.stats().computed_tokens == 1


def test_a_model_with_no_room_for_a_copy_stays_mapped(stock_smol):
    # Another load in progress has been promised nearly everything.
    with reserve("Another model", ram=available_ram() + 2**30, check=False):
        model = ll.Model(SMOL)
    with model:
        assert scores(model) == pytest.approx(scores(stock_smol), abs=0.3)
        assert counts(model).packed_bytes == 0 < counts(model).attentions


def test_an_encoder_agrees():
    source, texts = "sentence-transformers/all-MiniLM-L6-v2", [TEXT, "Tea.", TEXT * 9]
    with ll.Embedder(source) as ours, ll.Embedder(source, kernels=False) as stock:
        np.testing.assert_allclose(ours.embed(texts), stock.embed(texts), atol=1e-3)
