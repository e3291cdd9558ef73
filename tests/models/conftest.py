import pytest
from huggingface_hub import constants

from llamaloom.models import hub as hub_client
from tests.models.checkpoints import write_llama
from tests.models.hub_server import Hub
from tests.support.tiny_models import write_model


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache, and the folder of its layout. Other tools' caches are empty too."""
    monkeypatch.setenv("LLAMALOOM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hf" / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hf" / "hub"))
    monkeypatch.delenv("LLAMA_CACHE", raising=False)
    return tmp_path / "cache" / "v1"


@pytest.fixture
def hub(cache, tmp_path, monkeypatch):
    """A loopback hub that this process and its children use, with none of the user's tokens."""
    server = Hub()
    settings = {
        "HF_ENDPOINT": server.url,
        "HF_HOME": str(tmp_path / "hf"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "NO_PROXY": "127.0.0.1",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "HF_HUB_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "hf" / "token"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(hub_client, "RETRY_WAITS", (0, 0, 0))
    yield server
    server.close()


@pytest.fixture(scope="session")
def gguf_bytes(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("gguf") / "tiny.gguf").read_bytes()


@pytest.fixture
def folder(cache, tmp_path):
    """A small Llama in safetensors."""
    return write_llama(tmp_path / "tiny-llama")
