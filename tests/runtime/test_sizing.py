"""What is chosen for a device and its memory. The GPU is a stand-in."""

import re
from dataclasses import replace
from functools import partial

import gguf
import numpy as np
import pytest

import llamaloom as ll
from llamaloom.models.inspection import read_gguf
from llamaloom.native.context import NativeContext
from llamaloom.runtime.config import LoadConfig
from llamaloom.runtime.planning import GPU_HEADROOM, HEADROOM, Placement, place
from tests.api.scripts import noise
from tests.support import tiny_models
from tests.support.tiny_models import write_model

MIB = 1 << 20


@pytest.fixture
def ram(monkeypatch):
    def install(size):
        for module in ("runtime.sizing", "host.reservations"):
            monkeypatch.setattr(f"llamaloom.{module}.available_ram", lambda: size)

    return install


def taken(llm):
    runtime = llm._requests.runtime
    return runtime.weights.placement.need(runtime.params, runtime.backend.cells)


def test_a_gpu_gets_more_sequences_rows_and_logits_where_they_fit(gpu, tiny_paths):
    def chosen(size, **options):
        gpu(size)
        with ll.LLM(tiny_paths["attention"], threads=1, **options) as llm:
            backend = llm._requests.runtime.backend
            assert llm.complete("a", max_tokens=3).tokens
            return llm.sequences, backend.batch_size, backend.outputs, backend.overlaps

    assert chosen(1024 * MIB) == (64, 2048, 256, True)
    assert chosen(1024 * MIB, sequences=3, batch_size=100) == (3, 100, 64, True)
    assert chosen(16 * MIB) == (16, 512, 64, True)
    assert chosen(1024 * MIB, gpu_layers=0) == (16, 512, 64, False)
    assert not chosen(1024 * MIB, gpu_layers=1)[-1]


@pytest.mark.parametrize("size", [32, 128, 512])
def test_a_pool_leaves_half_of_a_gpu_until_it_is_needed(gpu, tmp_path, size):
    gpu(size * MIB)
    with ll.LLM(write_model(tmp_path / "m.gguf", context_size=1 << 20), threads=1) as llm:
        assert taken(llm).vram < size * MIB / 2
        assert llm.context_size > llm.stats().allocated_cells >= 4096


@pytest.mark.parametrize("sequences", [16, 128])
def test_layers_leave_room_for_the_slots_that_will_be_made(gpu, tiny_paths, sequences, caplog):
    path, layers = tiny_paths["recurrent"], set()
    for size in range(2 * MIB, 16 * MIB, MIB):
        gpu(size)
        with ll.LLM(path, threads=1, sequences=sequences) as llm:
            layers.add(llm.model.info.gpu_layers)
            assert llm.context_size == 4096
            assert taken(llm).vram <= size
    assert len(layers) > 1
    assert "Memory has room" not in caplog.text


def test_experts_leave_the_gpu_before_layers_do(tiny_paths):
    dense = read_gguf(tiny_paths["attention"])
    experts = partial(re.sub, "ffn_(gate|up|down)", r"\g<0>_exps")
    tensors = (replace(tensor, name=experts(tensor.name)) for tensor in dense.tensors)
    info, config = replace(dense, tensors=tuple(tensors)), LoadConfig()

    def just_under(model, layers, experts):
        placement = Placement(model, layers, experts)
        need = placement.need(placement.params(config.context), 4096).vram
        found = place(model, config, int(need / GPU_HEADROOM) - 2)
        return found.gpu_layers, found.cpu_experts

    assert place(info, config, 1 << 40) == Placement(info, 3, 0)
    assert [just_under(info, 3, experts) for experts in range(3)] == [(3, 1), (3, 2), (2, 2)]
    assert just_under(dense, 3, 0) == (2, 0)


def test_layers_make_way_only_for_a_projector_that_was_named(tiny_paths):
    info, found = read_gguf(tiny_paths["attention"]), LoadConfig()
    named = replace(found, context=replace(found.context, projector="mmproj.gguf"))
    every, projector = Placement(info, 3), 1 << 30
    need = every.need(every.params(found.context), 4096).vram

    def planned(config, budget):
        placement = place(info, config, int(budget / GPU_HEADROOM), projector=projector)
        return placement.gpu_layers, placement.projector_vram

    assert planned(found, need + projector + 2) == (3, projector)
    assert planned(found, need + projector - 2) == (3, 0)
    assert planned(named, need + projector - 2) == (2, projector)
    assert planned(replace(named, gpu_layers=-1), need + projector - 2) == (3, 0)
    assert planned(named, projector) == (3, 0)


@pytest.mark.cpu
def test_weights_that_are_resident_count_once_and_a_small_context_warns(tiny_paths, ram, caplog):
    with ll.Model(tiny_paths["attention"], mmap=False) as model:
        with model.context(sequences=1) as context:
            need = model._weights.placement.need(context._runtime.params, 4096)
        ram(int(need.context_ram / HEADROOM) + 2)
        assert model.context(sequences=1).context_size == 4096
        assert not caplog.records
        ram(need.context_ram // 2)
        assert f"only {model.context(sequences=1).context_size:,} tokens" in caplog.text


@pytest.mark.usefixtures("cpu_sizes")
def test_growth_is_checked_first_and_tried_again_later(tiny_models, ram, monkeypatch):
    made, create = [], NativeContext._create
    with ll.LLM(tiny_models["attention"], threads=1) as llm:
        monkeypatch.setattr(NativeContext, "_create", lambda *a: made.append(create(*a)))
        ram(0)
        with pytest.raises(ll.InsufficientMemoryError, match="tried to grow"):
            llm.complete(noise(1500), max_tokens=1)
        assert not made
        ram(1 << 40)
        assert llm.complete(noise(1500), max_tokens=1).tokens
        assert len(made) == 1


@pytest.fixture
def long_rope(tmp_path, monkeypatch):
    """A model that was trained on 1,024 positions, and stretched to 4,096."""

    def add_layers(writer: gguf.GGUFWriter, tensors):
        tiny_models._add_llama(writer, tensors)
        writer.add_rope_scaling_type(gguf.RopeScalingType.LONGROPE)
        writer.add_rope_scaling_orig_ctx_len(1024)
        for name, factor in (("short", 1), ("long", 4)):
            tensors.add(f"rope_factors_{name}.weight", np.full(16, factor))

    monkeypatch.setitem(tiny_models._ARCHITECTURES, "attention", ("llama", add_layers))
    return write_model(tmp_path / "long.gguf")


def test_load_changes_no_answer_under_long_rope(long_rope):
    totals = []
    for size in (512, "auto"):
        with ll.LLM(long_rope, threads=1, context_size=size) as llm:
            before = llm.score(noise(30), [noise(9, 1)])[0].total
            list(llm.map([noise(400, n) for n in range(16)], template=False, max_tokens=30))
            llm.clear_cache()
            assert llm.score(noise(30), [noise(9, 1)])[0].total == pytest.approx(before, abs=2e-2)
            totals.append(before)
    assert abs(totals[0] - totals[1]) > 0.1


def test_state_from_the_other_side_of_long_rope_is_replayed(long_rope, tmp_path):
    with ll.Model(long_rope) as model:
        short, long = (model.context(context_size=size, threads=1) for size in (512, 2048))
        (saved := short.sequence()).feed(noise(30))
        saved.save(tmp_path / "state")
        (loaded := long.sequence()).load(tmp_path / "state")
        expected = long.sequence().logits([*noise(30), 65])
        np.testing.assert_allclose(loaded.logits([65]), expected, atol=1e-2)


def test_a_draft_model_is_loaded_as_its_target_is(gpu, tiny_paths, tmp_path):
    gpu(1024 * MIB)
    draft, reports = write_model(tmp_path / "draft.gguf"), []
    for layers in (0, "auto"):
        options = {"gpu_layers": layers, "on_progress": reports.append}
        with ll.LLM(tiny_paths["attention"], draft=draft, **options) as llm:
            backend = llm._requests.runtime.engine.core.scheduler.speculator.proposers[
                -1
            ].memory.backend
            assert backend.overlaps == bool(layers)
    assert sum(r.name == "draft.gguf" and r.fraction == 1 for r in reports) == 2


def test_a_draft_model_may_have_another_eos_that_is_never_added(tiny_models, tmp_path, monkeypatch):
    monkeypatch.setattr("tests.support.tiny_models.EOS", 259)
    with ll.Model(write_model(tmp_path / "draft.gguf")) as draft:
        assert draft.special_tokens.eos != tiny_models["attention"].special_tokens.eos
        with ll.LLM(tiny_models["attention"], draft=draft, threads=1) as llm:
            assert len(llm.complete("a", max_tokens=3).tokens) == 3


def test_snapshots_take_a_quarter_of_what_the_context_leaves(ram, tmp_path):
    def chosen(size, **options):
        ram(size)
        with ll.LLM(path, threads=1, sequences=128, pool_size=512, **options) as llm:
            assert llm.complete("a", max_tokens=3).tokens
            return llm._requests.runtime.backend.rollback, taken(llm).ram

    path = write_model(tmp_path / "m.gguf", "qwen35")
    found = [chosen(size * MIB) for size in (24, 36, 1024)]
    assert found[0][0] == 0 < found[1][0] < found[2][0] == 3
    assert found[0][1] < found[1][1] < found[2][1]
    assert chosen(1024 * MIB, speculate=False) == found[0]
    # llama.cpp would abort on a batch that is no longer than a draft and its token.
    assert [chosen(1024 * MIB, batch_size=size)[0] for size in (1, 4)] == [0, 2]
