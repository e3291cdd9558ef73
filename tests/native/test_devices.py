import pytest

from llamaloom.native import devices
from llamaloom.native.devices import Device

CPU = Device("CPU", "", "cpu", "CPU", 64, 64)
INTEGRATED = Device("Vulkan0", "", "integrated gpu", "Vulkan", 30, 32)
CARDS = [Device(f"CUDA{index}", "", "gpu", "CUDA", 10, 24) for index in range(2)]


def test_the_engine_reports_its_cpu():
    (cpu,) = (device for device in devices.devices() if device.kind == "cpu")
    assert (cpu.name, cpu.backend) == ("CPU", "CPU")
    assert cpu.total > 1 << 28


@pytest.mark.parametrize(
    ("found", "vram", "vulkan"),
    [([CPU], 0, False), ([INTEGRATED, CPU], 30, True), ([INTEGRATED, *CARDS, CPU], 20, False)],
)
def test_an_integrated_gpu_counts_only_where_there_is_no_other(monkeypatch, found, vram, vulkan):
    monkeypatch.setattr(devices, "devices", lambda: found)
    assert (devices.free_vram(), devices.uses_vulkan()) == (vram, vulkan)


def test_cpu_features_leave_out_those_of_other_backends():
    report = "CUDA : ARCHS = 890 | CPU : NEON = 1 | SME = 0 | SVE_CNT = 32 | BLAS : X = 1 | "
    assert devices._cpu_features(report) == ("NEON", "SVE_CNT=32")
