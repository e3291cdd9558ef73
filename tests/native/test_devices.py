import os
import platform
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest

import llamaloom as ll
from llamaloom.host import cgroups
from llamaloom.native import devices
from llamaloom.native.devices import Device
from llamaloom.native.model import NativeModel
from llamaloom.runtime import weights
from tests.support.tiny_models import write_model

GIB = 1 << 30
CPU = Device("CPU", "", "cpu", "CPU", 64, 64)
INTEGRATED = Device("Vulkan0", "", "integrated gpu", "Vulkan", 30 * GIB, 32 * GIB)
CARDS = [Device(f"CUDA{index}", "", "gpu", "CUDA", 10 * GIB, 24 * GIB) for index in range(2)]


def test_the_engine_reports_its_cpu():
    (cpu,) = (device for device in devices.devices() if device.kind == "cpu")
    assert (cpu.name, cpu.backend) == ("CPU", "CPU")
    assert cpu.total > 1 << 28


@pytest.mark.parametrize(
    ("found", "vram", "vulkan"),
    [([CPU], 0, False), ([INTEGRATED, CPU], 29.5, True), ([INTEGRATED, *CARDS, CPU], 19, False)],
)
def test_an_integrated_gpu_counts_only_where_there_is_no_other(monkeypatch, found, vram, vulkan):
    monkeypatch.setattr(devices, "devices", lambda: found)
    monkeypatch.setattr(devices, "available_ram", lambda: 64 * GIB)
    # Half a gibibyte of each is left for its backend's scratch.
    assert (devices.free_vram(), devices.uses_vulkan()) == (vram * GIB, vulkan)


@pytest.mark.parametrize(("total", "vram", "ram"), [(32, 10, 9), (8, 29.5, 1)])
def test_an_integrated_gpu_takes_ram_beyond_what_the_firmware_gave_it(
    monkeypatch, total, vram, ram
):
    memory = SimpleNamespace(total=total * GIB, available=min(total, 10) * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(cgroups, "memory_headroom", lambda _: 64 * GIB)
    monkeypatch.setattr(devices, "devices", lambda: [INTEGRATED, CPU])
    assert devices.free_vram() == vram * GIB
    with devices.reserve_memory("A model", ram=GIB, vram=8 * GIB, check=True) as held:
        assert held.ram == ram * GIB


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("options", "room"),
    [({}, False), ({"tensor_split": [1, 0]}, True), ({"uses_gpu": False}, True)],
)
def test_a_full_gpu_counts_only_for_a_model_that_uses_it(monkeypatch, tiny_paths, options, room):
    with closing(NativeModel(tiny_paths["attention"], **options)) as model:
        monkeypatch.setattr(devices, "devices", lambda: [CARDS[0], replace(CARDS[1], free=0)])
        assert model.has_room(GIB) == room


@pytest.mark.parametrize(
    ("machine", "gpu", "used"),
    [
        ("x86_64", "Intel(R) UHD Graphics 630", False),
        ("x86_64", "Apple Paravirtual device", False),
        ("x86_64", "Apple M2", True),
        ("arm64", "Apple Paravirtual device", True),
    ],
)
def test_metal_is_used_only_on_apples_chips(monkeypatch, machine, gpu, used):
    metal = Device("MTL0", gpu, "gpu", "MTL", GIB, GIB)
    monkeypatch.setattr(devices, "devices", lambda: [metal, CPU])
    monkeypatch.setattr(platform, "machine", lambda: machine)
    assert devices.gpus() == [metal] * used


def test_an_intel_mac_computes_on_our_kernels(gpu, monkeypatch, tiny_paths):
    listed = devices.devices
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(devices, "devices", lambda: [replace(d, backend="MTL") for d in listed()])
    with ll.Model(tiny_paths["attention"]) as model, ll.LLM(model) as llm:
        llm.complete(list(range(5, 105)), max_tokens=2)
        assert model._weights.native.device.counts().products
        assert all(device.free == device.total for device in listed() if device.kind == "gpu")


def test_experts_can_be_kept_in_ram(tmp_path):
    # This takes a symbol of ggml's, which Windows does not find in llama.cpp's own library.
    path = write_model(tmp_path / "experts.gguf", "experts")
    with closing(NativeModel(path, cpu_experts=1, kernels=False)) as model:
        assert model.parameters


def test_cpu_features_leave_out_those_of_other_backends():
    report = "CUDA : ARCHS = 890 | CPU : NEON = 1 | SME = 0 | SVE_CNT = 32 | BLAS : X = 1 | "
    assert devices._cpu_features(report) == ("NEON", "SVE_CNT=32")


@pytest.fixture
def nvidia_driver(tmp_path, monkeypatch):
    for name in ("nvidia-smi", "nvidia-smi.exe"):
        (tmp_path / name).touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    weights._warn_of_unused_gpu.cache_clear()


@pytest.mark.cpu
def test_a_gpu_that_the_build_cannot_use_is_reported_once(nvidia_driver, tiny_paths, caplog):
    ll.Model(tiny_paths["attention"], gpu_layers=0).close()
    assert not caplog.records
    for _ in range(2):
        ll.Model(tiny_paths["attention"]).close()
    (record,) = caplog.records
    assert 'CMAKE_ARGS="-DGGML_CUDA=on" pip install' in record.getMessage()


def test_a_gpu_that_is_hidden_is_not_reported(nvidia_driver, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.missing_backend() is None


def test_a_build_with_a_gpu_backend_lacks_none(nvidia_driver, gpu):
    assert devices.missing_backend() is None
