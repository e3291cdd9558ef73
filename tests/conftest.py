import ctypes
import os
import signal
import socket
import sys

import pytest
from hypothesis import HealthCheck, settings
from xdist.scheduler import LoadFileScheduling

import llamaloom as ll
from llamaloom.engine.profile import CPU
from llamaloom.kernels import choice
from llamaloom.native.devices import gpus, missing_backend
from llamaloom.runtime import encoding, planning
from tests.kernels import builds
from tests.support import stand_in_gpu
from tests.support.tiny_models import KINDS, write_model

_STEADY = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("seeded", derandomize=True, **_STEADY)
settings.register_profile("long", max_examples=3000, **_STEADY)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))

# A shell starts a background job with Ctrl-C ignored, and the tests' children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Or else each of the tests' processes would warn that it does not use this machine's GPU.
if missing_backend():
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}

if builds.SANITIZED:
    choice.LIBRARY = builds.emulated()

WINE = sys.platform == "win32" and hasattr(ctypes.CDLL("ntdll"), "wine_get_version")
if WINE:
    # Anthropic's client sets these wherever Python names them, and Wine refuses them.
    del socket.TCP_KEEPCNT, socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class _ByFile(LoadFileScheduling):
    """One worker takes all the integrations, since those that need Ray share an inner run."""

    def _split_scope(self, nodeid):
        return "integrations" if "integrations/" in nodeid else super()._split_scope(nodeid)


def pytest_xdist_make_scheduler(config, log):
    return _ByFile(config, log)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cpu") and gpus():
        pytest.skip("Models would run on the GPU.")
    if sys.platform != "linux" and item.get_closest_marker("proc"):
        pytest.skip("It reads Linux's /proc.")
    if sys.platform == "win32" and (mark := item.get_closest_marker("posix")):
        pytest.skip(f"It needs POSIX's {mark.args[0]}.")


@pytest.fixture
def cpu_sizes(monkeypatch):
    """Gives a GPU the CPU's default sizes, so that small inputs fill a batch or grow the pool."""
    monkeypatch.setattr(planning, "GPU", CPU)
    monkeypatch.setattr(encoding, "_GPU_BATCH", encoding._CPU_BATCH)


@pytest.fixture(scope="session")
def tiny_paths(tmp_path_factory):
    """A random-weight model for each kind of memory. They never end a text by themselves."""
    folder = tmp_path_factory.mktemp("tiny")
    return {kind: write_model(folder / f"{kind}.gguf", kind) for kind in KINDS}


@pytest.fixture(scope="session")
def tiny_models(tiny_paths):
    models = {kind: ll.Model(path) for kind, path in tiny_paths.items()}
    yield models
    for model in models.values():
        model.close()


@pytest.fixture
def gpu():
    """Plugs in a stand-in for a GPU. Call it with the bytes of memory that it is to have."""
    if gpus():
        pytest.skip("The stand-in must be the only GPU.")
    with stand_in_gpu.plugged() as resize:
        yield resize


@pytest.fixture(scope="session")
def smol_model():
    with ll.Model(SMOL) as model:
        yield model
