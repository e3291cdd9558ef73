"""Every size of GPU gives the CPU's answers, or an `InsufficientMemoryError`."""

import numpy as np
import pytest

import llamaloom as ll
from llamaloom.native.devices import gpus
from llamaloom.native.kernels.choice import choose
from tests.api.scripts import noise
from tests.support.tiny_models import KINDS, write_adapter
from tests.support.tiny_vision import picture, write_pair

KIB, MIB = 1 << 10, 1 << 20
SIZES = [0, *np.geomspace(128 * KIB, 64 * MIB, 20).astype(int).tolist()]


def answers(path, **options):
    """Enough requests for pipelined steps and a larger pool, and where the layers were."""
    with ll.LLM(path, threads=1, dispatch="manual", **options) as llm:
        streams = [llm.stream_complete(noise(40 + n, n), max_tokens=40) for n in range(12)]
        llm.dispatch()
        return [list(one) and one.result.tokens for one in streams], llm.model.info.gpu_layers


def assert_all_freed():
    assert all(device.free == device.total for device in gpus())


@pytest.mark.parametrize("kind", KINDS)
def test_auto_answers_at_every_size(gpu, tiny_paths, kind):
    # Without flash attention, the order of cells does not change a sum enough to tip a tie.
    expected, layers = answers(tiny_paths[kind], flash_attention=False)[0], set()
    for size in SIZES:
        gpu(size)
        tokens, placed = answers(tiny_paths[kind], flash_attention=False)
        assert tokens == expected
        layers.add(placed)
        assert_all_freed()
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
        assert_all_freed()
    assert 0 < refused < len(SIZES)


def look(llm, image):
    content = [{"type": "image", "image": image}, {"type": "text", "text": "What?"}]
    return llm.chat([{"role": "user", "content": content}], max_tokens=4).tokens


@pytest.mark.parametrize("family", ["tiles", "m-rope"])
def test_an_image_is_read_however_little_room_the_model_leaves(gpu, tmp_path, caplog, family):
    path, found, on_cpu = write_pair(tmp_path, family), set(), []
    for spare in (64 * MIB, 256 * KIB, 128 * KIB, 64 * KIB, 0):
        gpu(1024 * MIB)
        caplog.clear()
        with ll.LLM(path, threads=1) as llm:
            gpu(1024 * MIB - gpus()[0].free + spare)
            found.add(tuple(look(llm, picture())))
        on_cpu.append("encoded on the CPU" in caplog.text)
        assert_all_freed()
    assert len(found) == 1
    assert (on_cpu[0], on_cpu[-1]) == (False, True)


def test_an_image_that_outgrows_the_projectors_buffers_moves_it_to_the_cpu(gpu, tmp_path, caplog):
    path, large = write_pair(tmp_path, "m-rope"), picture(size=(400, 400))
    with ll.LLM(path, threads=1) as llm:
        expected = [look(llm, image) for image in (picture(), large, picture(1))]
    with ll.LLM(path, threads=1) as llm:
        found = [look(llm, picture())]
        gpu(gpus()[0].total - gpus()[0].free)
        assert not caplog.records
        found += [look(llm, large), look(llm, picture(1))]
        assert llm.stats().encoded_images == 3
    assert found == expected
    assert caplog.text.count("encoded on the CPU") == 1


def used():
    return sum(device.total - device.free for device in gpus())


@pytest.mark.parametrize("layers", [0, 1, 2])
def test_a_model_that_spills_keeps_flash_attention_and_fits_its_estimate(gpu, tiny_paths, layers):
    options = {"gpu_layers": layers, "pool_size": 16_384, "batch_size": 512, "sequences": 32}
    taken = {}
    for flash_attention in (None, True, False):
        with ll.LLM(tiny_paths["attention"], flash_attention=flash_attention, **options) as llm:
            runtime, taken[flash_attention] = llm._requests.runtime, used()
            assert used() <= runtime.weights.placement.need(runtime.params, 16_384).vram * 1.05
    assert taken[None] == taken[True] < taken[False] / 2


@pytest.mark.parametrize("gpu_layers", ["auto", 0])
def test_a_gpu_that_is_full_is_left_alone(gpu, tiny_paths, gpu_layers):
    gpu(64 * KIB)
    with ll.LLM(tiny_paths["attention"], threads=1, gpu_layers=gpu_layers) as llm:
        assert len(llm.complete(noise(100), max_tokens=3).tokens) == 3
        assert llm.model._weights.native.kernels == choose(uses_gpu=False)
        assert used() == 0
