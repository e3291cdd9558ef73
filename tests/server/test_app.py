"""`create_app`, in a user's own program."""

import subprocess
import sys
from contextlib import asynccontextmanager

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

import llamaloom as ll
from llamaloom.server import Limits, create_app
from tests.server.conftest import HELLO

CHAT = {"messages": HELLO, "max_tokens": 2}


@pytest.fixture
def llm(tiny_models):
    return ll.AsyncLLM(tiny_models["attention"], threads=1, context_size=256, sequences=1)


def test_a_mounted_app_shares_the_users_engine(llm):
    @asynccontextmanager
    async def lifespan(app):
        async with llm:
            yield

    app = FastAPI(lifespan=lifespan)
    app.mount("/llm", create_app(llm, model_name="org/mine"))
    app.mount("/again", create_app(llm))

    @app.middleware("http")
    async def tag(request, call_next):
        response = await call_next(request)
        response.headers["x-mine"] = "yes"
        return response

    http = TestClient(app)
    early = http.post("/llm/v1/chat/completions", json=CHAT)
    assert (early.status_code, early.json()["error"]["code"]) == (503, "model_loading")
    assert [http.get(f"/llm/{path}").status_code for path in ("health", "metrics")] == [503, 200]
    with http:
        assert http.get("/llm/health").status_code == 200
        assert http.get("/llm/v1/models/org/mine").json()["max_model_len"] == 256
        assert http.post("/again/v1/chat/completions", json=CHAT).json()["model"] == "attention"
        streamed = http.post("/llm/v1/chat/completions", json={**CHAT, "stream": True})
        assert streamed.text.endswith("\n\ndata: [DONE]\n\n")
        assert streamed.headers["x-mine"] == "yes"
        assert llm.stats().requests == 2
    assert http.get("/llm/health").json()["error"]["code"] == "model_closed"


def test_the_lifespan_closes_only_what_it_opened(llm):
    with TestClient(create_app(llm)) as outer:
        with TestClient(create_app(llm)) as inner:
            assert inner.get("/health").status_code == 200
        assert outer.get("/health").status_code == 200
        refused = outer.post("/v1/completions", json={"prompt": "a", "suffix": "b"})
        assert (refused.status_code, refused.json()["error"]["param"]) == (400, "suffix")
        assert outer.post("/v1/embeddings", json={"input": "a"}).status_code == 404
    assert llm.closed


def test_cors_lets_in_the_origins_that_were_named(llm):
    http = TestClient(create_app(llm, cors_origins=["https://mine.example/"], api_key="k"))

    def allowed(origin):
        asks = {"Access-Control-Request-Method": "POST", "Origin": origin}
        asks["Access-Control-Request-Headers"] = "authorization, content-type"
        return http.options("/v1/completions", headers=asks).status_code == 200

    assert allowed("https://mine.example")
    assert not allowed("https://other.example")


def test_a_fault_of_the_servers_own_is_logged_and_not_shown(llm, monkeypatch, caplog):
    def fail(*args, **options):
        raise RuntimeError("private")

    monkeypatch.setattr(ll.AsyncLLM, "chat", fail)
    with TestClient(create_app(llm)) as http:
        response = http.post("/v1/chat/completions", json=CHAT)
    assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")
    assert "private" in caplog.text
    assert "private" not in response.text


def test_health_fails_once_the_engine_has(llm, monkeypatch):
    with TestClient(create_app(llm)) as http:
        monkeypatch.setattr(llm._inner._requests.runtime.engine.core, "ready", lambda: 1 / 0)
        assert http.post("/v1/chat/completions", json=CHAT).status_code == 503
        llm._inner._requests.runtime.engine.join()
        assert http.get("/health").status_code == 503


def test_bad_arguments(llm):
    with pytest.raises(ll.InputError, match="nothing to serve"):
        create_app()
    with pytest.raises(ll.InputError, match="llm must be an AsyncLLM, not str"):
        create_app("model.gguf")
    with pytest.raises(ll.InputError, match="API key"):
        create_app(llm, api_key="")
    with pytest.raises(ll.InputError, match="max_queue"):
        Limits(max_queue=-1)


def test_without_the_extra_the_command_says_how_to_install_it():
    code = "import sys; sys.modules['fastapi'] = None; import llamaloom.cli.main as m; m.main()"
    done = subprocess.run([sys.executable, "-c", code, "serve"], capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.endswith('pip install "llamaloom[server]"\n')
    assert done.stderr.count("\n") == 1
