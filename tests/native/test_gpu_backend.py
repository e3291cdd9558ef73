"""When the bundled llama.cpp uses Vulkan. `.ci/try-wheel` runs the real backend."""

import pytest

from llamaloom.native import gpu_backend

CUDA, HIP, VULKAN = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GGML_VK_VISIBLE_DEVICES"


@pytest.mark.parametrize(
    ("gpus", "environment", "problem"),
    [
        (2, {}, None),
        (2, {CUDA: "0,1"}, None),
        (1, {CUDA: "3"}, None),
        (1, {CUDA: "", HIP: "0"}, None),
        (1, {CUDA: "", VULKAN: "1"}, None),
        (2, {CUDA: "1"}, "allows 1 of the 2 GPUs"),
        (2, {CUDA: ""}, "hides every GPU"),
        (2, {HIP: "-1"}, "hides every GPU"),
        (2, {VULKAN: ""}, "hides every GPU"),
        (0, {}, "finds no GPU"),
        (None, {}, "has no driver"),
    ],
)
def test_only_gpus_that_the_environment_allows_are_used(monkeypatch, gpus, environment, problem):
    for variable in (CUDA, HIP, VULKAN):
        monkeypatch.delenv(variable, raising=False)
    for variable, value in environment.items():
        monkeypatch.setenv(variable, value)
    registered = []

    def ggml(name, backend, result):
        return registered.append(backend) if name == "backend_register" else gpus

    monkeypatch.setattr(gpu_backend, "ggml", ggml)
    monkeypatch.setattr(gpu_backend, "bundled_files", lambda name: name == "ggml-vulkan")
    monkeypatch.setattr(gpu_backend, "bundled_library", lambda name: gpus is not None and name)
    monkeypatch.setattr(gpu_backend, "start_backend", lambda library: library)
    found = gpu_backend.register_gpu_backend()
    assert problem in found if problem else found is None
    assert registered == ([] if problem else ["ggml-vulkan"])
