"""llamaloom and its peers behind one interface."""

from __future__ import annotations

from benchmarks.contestants.base import Contestant, Setup

CONTESTANTS = {
    "llamaloom": "in process, at its defaults",
    "llama-server": "at the best flags found for the job",
    "llama-server-defaults": "with no flags but the model and the threads",
    "Llama": "llama-cpp-python's class",
    "openvino": "OpenVINO GenAI, at the best settings found for the job",
    "transformers": "PyTorch in float32",
    "onnxruntime": "in dynamic int8, with its attention fused",
    "llamaloom-plain": "in process, with speculate=False",
    "llamaloom-stock": "in process, with kernels=False",
    "llamaloom-http": "`llamaloom serve`, through the client that drives llama-server",
}


def start(setup: Setup) -> Contestant:
    """Load a contestant. Each is imported only here, so that none pays for another's memory."""
    if setup.contestant in ("llamaloom", "llamaloom-plain", "llamaloom-stock"):
        from benchmarks.contestants import in_process

        return in_process.start(setup)
    if setup.contestant == "Llama":
        from benchmarks.contestants.llama_class import LlamaClass

        return LlamaClass(setup)
    if setup.contestant == "openvino":
        from benchmarks.contestants.openvino import OpenVino

        return OpenVino(setup)
    if setup.contestant == "transformers":
        from benchmarks.contestants.pytorch import Transformers

        return Transformers(setup)
    if setup.contestant == "onnxruntime":
        from benchmarks.contestants.onnx import OnnxRuntime

        return OnnxRuntime(setup)
    from benchmarks.contestants import servers

    return servers.start(setup)
