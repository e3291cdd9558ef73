"""Which llama.cpp runs. `.ci/try-wheel` does the same on a real bundle."""

import subprocess
import sys

import pytest

import llamaloom as ll
from llamaloom.kernels import bindings
from tests.support.engine_source import engine_version


@pytest.fixture
def bundle(tmp_path, monkeypatch):
    (tmp_path / "lib").mkdir()
    monkeypatch.setattr(bindings, "BUNDLE", tmp_path)
    return tmp_path


def test_the_pin_is_the_one_that_a_source_install_asks_for():
    assert bindings.PINNED == engine_version() == bindings.version()


@pytest.mark.parametrize(
    ("installed", "bundled"), [(None, True), ("0.3.16", True), (bindings.PINNED, False)]
)
def test_only_a_build_of_the_pin_replaces_the_bundle(bundle, monkeypatch, installed, bundled):
    monkeypatch.setattr(bindings, "installed_version", lambda: installed)
    assert bindings.is_bundled.__wrapped__() == bundled


def test_an_engine_that_does_not_load_is_named_with_its_remedy(monkeypatch):
    monkeypatch.setattr(bindings, "is_bundled", lambda: False)
    monkeypatch.setitem(sys.modules, "llama_cpp.llama_cpp", None)
    with pytest.raises(ll.Error, match=f"does not load: .*llama-cpp-python=={bindings.PINNED}"):
        bindings.bindings()


@pytest.mark.posix("a Unix compiler")
def test_the_cpu_build_that_rates_itself_highest_is_picked(bundle):
    for name, score in {"alderlake": 0, "haswell": 64, "x64": 1}.items():
        source = f"int ggml_backend_score(void) {{ return {score}; }}"
        output = bundle / "lib" / f"libggml-cpu-{name}-loom.so"
        command = ["cc", "-shared", "-xc", "-", "-o", output]
        subprocess.run(command, input=source, text=True, check=True)
    assert bindings.cpu_backend.__wrapped__()._name.endswith("haswell-loom.so")
