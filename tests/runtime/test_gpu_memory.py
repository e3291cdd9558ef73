"""Every size of GPU gives the CPU's answers, or an `InsufficientMemoryError`."""

import gguf
import numpy as np
import psutil
import pytest

import llamaloom as ll
from llamaloom.host.reservations import available_ram, reserve
from llamaloom.native.base_context import BaseContext
from llamaloom.native.devices import gpus
from tests.api.llm.test_concurrency import together
from tests.api.scripts import noise
from tests.models.sized_models import write_sized_model
from tests.support.tiny_models import KINDS, write_adapter, write_model
from tests.support.tiny_vision import FAMILIES, picture, write_pair

KIB, MIB = 1 << 10, 1 << 20
SIZES = [0, *np.geomspace(128 * KIB, 64 * MIB, 20).astype(int).tolist()]


def answers(path, **options):
    """The tokens of a dozen requests at once, and how many layers were on the GPU."""
    with ll.LLM(path, threads=1, dispatch="manual", **options) as llm:
        results = together(llm, [noise(40 + n, n) for n in range(12)], max_tokens=40)
        return [result.tokens for result in results], llm.model.info.gpu_layers


def used():
    return sum(device.total - device.free for device in gpus())


@pytest.mark.parametrize("kind", [*KINDS, "experts"])
def test_auto_answers_at_every_size(gpu, tmp_path, kind):
    path = write_model(tmp_path / "model.gguf", kind)
    # Without flash attention, the order of cells does not change a sum enough to tip a tie.
    expected, layers = answers(path, flash_attention=False)[0], set()
    for size in SIZES:
        gpu(size)
        tokens, placed = answers(path, flash_attention=False)
        assert tokens == expected
        layers.add(placed)
        assert used() == 0
    assert {0, 3} <= layers


@pytest.mark.parametrize("lora", [False, True])
def test_all_layers_answer_or_are_refused_at_every_size(gpu, tiny_paths, tmp_path, lora):
    options = {"lora": write_adapter(tmp_path / "lora.gguf")} if lora else {}
    refused = 0
    for size in SIZES:
        gpu(size)
        try:
            assert answers(tiny_paths["attention"], gpu_layers="all", **options)[1] == 3
        except ll.InsufficientMemoryError:
            refused += 1
        assert used() == 0
    assert 0 < refused < len(SIZES)


def look(llm, image):
    content = [{"type": "image", "image": image}, {"type": "text", "text": "What?"}]
    return llm.chat([{"role": "user", "content": content}], max_tokens=4).tokens


@pytest.mark.parametrize("family", FAMILIES)
def test_auto_reads_an_image_at_every_size(gpu, tmp_path, family):
    path, found = write_pair(tmp_path, family), set()
    for size in SIZES:
        gpu(size)
        with ll.LLM(path, threads=1) as llm:
            found.add(tuple(look(llm, picture())))
        assert used() == 0
    assert len(found) == 1


@pytest.mark.parametrize("family", ["tiles", "m-rope"])
def test_an_image_is_read_however_little_room_the_model_leaves(gpu, tmp_path, caplog, family):
    path, found, on_cpu = write_pair(tmp_path, family), set(), []
    for spare in (64 * MIB, 256 * KIB, 128 * KIB, 64 * KIB, 0):
        gpu(1024 * MIB)
        caplog.clear()
        with ll.LLM(path, threads=1) as llm:
            gpu(used() + spare)
            found.add(tuple(look(llm, picture())))
        on_cpu.append("encoded on the CPU" in caplog.text)
        assert used() == 0
    assert len(found) == 1
    assert (on_cpu[0], on_cpu[-1]) == (False, True)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_projector_takes_about_what_is_planned_for_it(gpu, tmp_path, family):
    with ll.LLM(write_pair(tmp_path, family), threads=1) as llm:
        before = used()
        assert llm._requests.runtime.vision.available()
        assert 0.6 < (used() - before) / llm.model._weights.placement.projector_vram <= 1


def test_a_full_pool_leaves_room_for_the_projector_beside_the_model(gpu, tmp_path, caplog):
    path = write_pair(tmp_path, "m-rope")
    gguf.GGUFReader(path, "r+").fields["qwen2vl.context_length"].parts[-1][0] = 1 << 20
    gpu(24 * MIB)
    with ll.LLM(path, threads=1) as llm:
        runtime = llm._requests.runtime
        assert runtime.backend.grow(runtime.params.pool_size)
        assert len(look(llm, picture())) == 4
    assert "encoded on the CPU" not in caplog.text


def test_an_image_that_outgrows_the_projectors_buffers_moves_it_to_the_cpu(gpu, tmp_path, caplog):
    path, large = write_pair(tmp_path, "m-rope"), picture(size=(400, 400))
    with ll.LLM(path, threads=1) as llm:
        expected = [look(llm, image) for image in (picture(), large, picture(1))]
    with ll.LLM(path, threads=1) as llm:
        found = [look(llm, picture())]
        gpu(used())
        assert not caplog.records
        found += [look(llm, large), look(llm, picture(1))]
        assert llm.stats().encoded_images == 3
    assert found == expected
    assert caplog.text.count("encoded on the CPU") == 1


@pytest.mark.parametrize("layers", [0, 1, 2])
def test_a_model_that_spills_keeps_flash_attention_and_fits_its_estimate(gpu, tiny_paths, layers):
    options = {"gpu_layers": layers, "pool_size": 16_384, "batch_size": 512, "sequences": 32}
    taken = {}
    for flash_attention in (None, True, False):
        with ll.LLM(tiny_paths["attention"], flash_attention=flash_attention, **options) as llm:
            runtime, taken[flash_attention] = llm._requests.runtime, used()
            assert used() <= runtime.weights.placement.need(runtime.params, 16_384).vram * 1.05
    assert taken[None] == taken[True] < taken[False] / 2


def test_an_encoder_that_spills_keeps_flash_attention(gpu, tiny_paths, monkeypatch):
    def taken():
        options = {"gpu_layers": 1, "pooling": "mean", "batch_size": 2048}
        with ll.Embedder(tiny_paths["attention"], **options):
            return used()

    gpu(512 * MIB)
    by_default, allocate = taken(), BaseContext._allocate
    monkeypatch.setattr(BaseContext, "_allocate", lambda s, n, **k: allocate(s, n, False, **k))
    assert by_default < taken() / 2


@pytest.mark.parametrize("gpu_layers", ["auto", 0])
def test_a_gpu_that_is_full_is_left_alone(gpu, tiny_paths, gpu_layers):
    gpu(64 * KIB)
    with ll.LLM(tiny_paths["attention"], threads=1, gpu_layers=gpu_layers) as llm:
        assert len(llm.complete(noise(100), max_tokens=3).tokens) == 3
        assert llm.model._weights.native.packed_bytes
        assert used() == 0


@pytest.mark.parametrize("integrated", [False, True])
def test_weights_are_not_mapped_beside_an_integrated_gpu(gpu, tmp_path, integrated):
    gpu(1024 * MIB, integrated)
    with ll.LLM(path := write_model(tmp_path / "model.gguf"), threads=1, gpu_layers=2) as llm:
        assert len(llm.complete(noise(100), max_tokens=3).tokens) == 3
        mapped = str(path) in {one.path for one in psutil.Process().memory_maps()}
        assert mapped == llm.model._weights.placement.maps(llm.model._weights.config)
        assert mapped != integrated


def test_an_integrated_gpu_is_not_given_more_than_the_ram_that_is_free(gpu, tmp_path):
    path = write_sized_model(tmp_path / "model.gguf", "attention", layers=48)
    gpu(1024 * MIB, True)
    with reserve("Another model", ram=available_ram() - path.stat().st_size // 2):
        with pytest.raises(ll.InsufficientMemoryError, match="of RAM"):
            ll.Model(path, gpu_layers="all")
        with ll.Model(path) as model:
            assert (model.info.gpu_layers, used()) == (0, 0)


@pytest.mark.parametrize("kind", ["attention", "hybrid"])
def test_auto_leaves_under_15_percent_unused_when_the_model_spills(gpu, tmp_path, kind):
    path = write_sized_model(tmp_path / "model.gguf", kind, layers=48)
    for size in (120 * MIB, 160 * MIB):
        gpu(size)
        with ll.LLM(path, threads=1) as llm:
            assert 0 < llm.model.info.gpu_layers < 49
            assert llm.context_size == 4096
            assert llm._requests.runtime.backend.grow(4096)
            assert used() > 0.85 * size


@pytest.mark.parametrize(("spare", "on_device"), [(0, False), (64 * MIB, True)])
def test_the_best_logits_are_picked_on_the_gpu_only_if_it_has_room(gpu, tmp_path, spare, on_device):
    path = write_model(tmp_path / "m.gguf", user_tokens=[f"<{n}>" for n in range(4000)])
    with ll.LLM(path, threads=1, batch_size=256, speculate=False, dispatch="manual") as llm:
        gpu(used() + spare)
        results = together(llm, [noise(5, n) for n in range(8)], max_tokens=40)
        assert [len(result.tokens) for result in results] == [40] * 8
        assert (llm._requests.runtime.backend.shortlisted is not None) == on_device


def test_adapters_that_a_full_gpu_has_no_room_for_fail_alone(gpu, tiny_paths, tmp_path):
    with ll.LLM(tiny_paths["attention"], threads=1) as llm:
        lora = llm.model.adapter(write_adapter(tmp_path / "lora.gguf"))
        gpu(used())
        with pytest.raises(ll.InsufficientMemoryError, match="for adapters"):
            llm.complete("a", max_tokens=2, lora=lora)
        assert len(llm.complete("a", max_tokens=2).tokens) == 2
        gpu(used() + 64 * MIB)
        assert len(llm.complete("a", max_tokens=2, lora=lora).tokens) == 2


@pytest.mark.parametrize(("spare", "replays"), [(0, True), (64 * MIB, False)])
def test_quantized_keys_are_computed_again_if_there_is_no_room_to_shift_them(
    gpu, tiny_paths, caplog, spare, replays
):
    options = {"context_size": 256, "pool_size": 32_768, "batch_size": 16, "key_type": "q8_0"}
    with ll.LLM(tiny_paths["attention"], threads=1, **options) as llm:
        gpu(used() + spare)
        with caplog.at_level("INFO", "llamaloom.native"):
            assert len(llm.complete(noise(250), max_tokens=30, overflow="shift").tokens) == 30
        assert bool(llm.stats().replayed_tokens) == replays
    assert "failed" not in caplog.text
