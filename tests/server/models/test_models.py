"""One server for many models."""

import asyncio
import json
import random
import sys
import threading
from contextlib import asynccontextmanager

import httpx
import pytest
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

import llamaloom as ll
from llamaloom.errors import ComputeError
from llamaloom.native.context import NativeContext
from llamaloom.runtime.weights import Weights
from llamaloom.server import Limits, create_app
from llamaloom.server.models import pool
from tests.models.conftest import cache, hub  # noqa: F401
from tests.models.test_names import put
from tests.server.conftest import HELLO
from tests.server.test_clients import Call, until
from tests.support.server_process import ServerProcess
from tests.support.tiny_models import write_adapter, write_model
from tests.support.tiny_vision import picture, url_of, write_pair

OPTIONS = {"threads": 1, "context_size": 1024, "sequences": 2}
TEXT = {"prompt": "Hello", "max_tokens": 8, "temperature": 0}
ENDLESS = {**TEXT, "max_tokens": 900, "stream": True}
FOREIGN = {"Host": "page.example"}
CHATS = {
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 8, "temperature": 0},
    "/v1/responses": {"input": HELLO, "max_output_tokens": 8, "temperature": 0},
    "/v1/messages": {"messages": HELLO, "max_tokens": 8, "temperature": 0},
}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {name: write_model(folder / f"{name}.gguf", seed=i) for i, name in enumerate("abc")}


@pytest.fixture(scope="module")
def room_for_two(paths):
    http = TestClient(create_app(also=paths, model_options=OPTIONS))
    return int(metrics(http.get("/metrics"))["model_bytes a"] * 2.5)


@pytest.fixture
def run(paths, room_for_two):
    def run(scenario, *, also=paths, idle_seconds=None, **limits):
        limits = Limits(**{"max_model_bytes": room_for_two, **limits})
        app = create_app(also=also, model_options=OPTIONS, idle_seconds=idle_seconds, limits=limits)

        async def main():
            async with serving(app) as http:
                await scenario(app, http)
            assert asyncio.all_tasks() == {asyncio.current_task()}

        asyncio.run(main())

    return run


@asynccontextmanager
async def serving(app):
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test")
    async with app.router.lifespan_context(app), client as http:
        yield http


def metrics(response):
    return {
        " ".join([sample.name.removeprefix("llamaloom_"), *sample.labels.values()]): sample.value
        for family in text_string_to_metric_families(response.text)
        for sample in family.samples
    }


def text_of(answer):
    match answer:
        case {"choices": [{"text": text} | {"message": {"content": text}}]}:
            return text
        case {"content": [{"text": text}]} | {"output": [{"content": [{"text": text}]}]}:
            return text
    raise AssertionError(answer)


async def ask(http, model):
    return await http.post("/v1/completions", json={**TEXT, "model": model})


async def loaded(http):
    cards = (await http.get("/v1/models")).json()["data"]
    return "".join(card["id"] for card in cards if card["loaded"])


async def stalled(app, model):
    call = Call(app, {**ENDLESS, "model": model}, reads=2)
    await until(lambda: len(call.sent) == 2)
    return call


def test_500_requests_over_three_models_with_room_for_two(run, paths, monkeypatch):
    right = {}
    for name, path in paths.items():
        with ll.LLM(path, **OPTIONS) as llm:
            right[name, "/v1/completions"] = llm.complete("Hello", max_tokens=8).text
            right |= {(name, route): llm.chat(HELLO, max_tokens=8).text for route in CHATS}
    assert len(set(right.values())) == 6
    alive, most, load, close = set(), [], Weights.__init__, Weights.close

    def counted(self, *arguments, **options):
        alive.add(self)
        most.append(len(alive))
        load(self, *arguments, **options)

    monkeypatch.setattr(Weights, "__init__", counted)
    monkeypatch.setattr(Weights, "close", lambda self: (close(self), alive.discard(self)))
    monkeypatch.setattr(pool, "_PATIENCE_SECONDS", 0.01)
    asked = random.Random(0).choices(sorted(right), k=500)

    async def scenario(app, http):
        async def client(share):
            for name, route in share:
                body = {**CHATS.get(route, TEXT), "model": name}
                answer = (await http.post(route, json=body)).json()
                assert (text_of(answer), answer["model"]) == (right[name, route], name)

        await asyncio.gather(*(client(asked[start::8]) for start in range(8)))
        counts = metrics(await http.get("/metrics"))
        for name in paths:
            wanted = sum(model == name for model, _ in asked)
            assert counts[f"generated_tokens_total {name}"] == 8 * wanted
            assert counts[f"time_to_first_token_seconds_count {name}"] == wanted
            assert counts[f"model_loads_total {name}"] > 1

    run(scenario)
    assert (max(most), alive) == (2, set())


def test_a_model_loads_once_and_the_least_recently_used_makes_room(run):
    async def scenario(app, http):
        assert await loaded(http) == ""
        answers = await asyncio.gather(*(ask(http, "a") for _ in range(20)))
        assert {answer.status_code for answer in answers} == {200}
        assert metrics(await http.get("/metrics"))["model_loads_total a"] == 1
        for name, after in [("b", "ab"), ("a", "ab"), ("c", "ac"), ("b", "bc")]:
            await ask(http, name)
            assert await loaded(http) == after

    run(scenario)


def test_a_model_with_a_request_is_never_closed(run, monkeypatch):
    monkeypatch.setattr(pool, "_PATIENCE_SECONDS", 0.01)

    async def scenario(app, http):
        first, second = await stalled(app, "a"), await stalled(app, "b")
        waiting = asyncio.ensure_future(ask(http, "c"))
        await asyncio.sleep(0.05)
        assert (await loaded(http), waiting.done()) == ("ab", False)
        await second.leave()
        assert ((await waiting).status_code, await loaded(http)) == (200, "ac")
        third = await stalled(app, "c")
        await Call(app, {**TEXT, "model": "b"}).leave()
        monkeypatch.setattr(pool, "MAX_ROOM_SECONDS", 0)
        refused = await ask(http, "b")
        assert (refused.status_code, "busy for 0 seconds" in refused.text) == (503, True)
        assert (await ask(http, "a")).status_code == (await ask(http, "c")).status_code == 200
        await asyncio.gather(first.leave(), third.leave())

    run(scenario)


def test_a_load_is_dropped_if_its_client_leaves_before_there_is_room(run):
    async def scenario(app, http):
        busy = [await stalled(app, "a"), await stalled(app, "b")]
        waiting = Call(app, {**TEXT, "model": "c"})
        await asyncio.sleep(0.02)
        for call in (waiting, *busy):
            await call.leave()
        await ask(http, "a")
        assert await loaded(http) == "ab"

    run(scenario)


@pytest.mark.cpu
def test_memory_that_others_took_is_made_good_from_idle_models(run, monkeypatch):
    async def scenario(app, http):
        await ask(http, "a")
        monkeypatch.setattr(pool, "available_ram", lambda: 0)
        assert ((await ask(http, "b")).status_code, await loaded(http)) == (200, "b")

    run(scenario, max_model_bytes=None)


def test_a_model_past_the_budget_is_refused_and_closes_no_other(run):
    async def scenario(app, http):
        refused = await ask(http, "a")
        assert (refused.status_code, "max_model_bytes" in refused.text) == (503, True)

    run(scenario, max_model_bytes=1000)


def test_an_idle_model_is_closed_and_comes_back(run):
    async def scenario(app, http):
        busy = await stalled(app, "b")
        first = (await ask(http, "a")).json()
        while await loaded(http) != "b":
            await asyncio.sleep(0.005)
        assert text_of((await ask(http, "a")).json()) == text_of(first)
        await busy.leave()

    run(scenario, idle_seconds=0.01)


def test_a_slow_load_holds_up_no_other_model(run, monkeypatch):
    began, go, load = threading.Event(), threading.Event(), Weights.__init__

    def held(self, source, *arguments, **options):
        if source.stem == "a":
            began.set()
            go.wait(60)
        load(self, source, *arguments, **options)

    monkeypatch.setattr(Weights, "__init__", held)

    async def scenario(app, http):
        slow = [asyncio.ensure_future(ask(http, "a")) for _ in range(3)]
        await until(began.is_set)
        assert (await ask(http, "b")).status_code == (await http.get("/health")).status_code == 200
        go.set()
        assert sorted([(await one).status_code for one in slow]) == [200, 200, 429]

    run(scenario, max_queue=1)


def test_a_model_that_cannot_load_fails_alone_and_shows_no_path(run, paths, tmp_path, caplog):
    broken = write_model(tmp_path / "broken.gguf")

    async def scenario(app, http):
        whole = broken.read_bytes()
        broken.write_bytes(whole[:1000])
        stream = asyncio.ensure_future(http.post("/v1/completions", json={**ENDLESS, "model": "a"}))
        failed = await ask(http, "broken")
        assert (failed.status_code, failed.json()["error"]["code"]) == (500, "model_failed")
        assert str(tmp_path) in caplog.text and str(tmp_path) not in failed.text
        health = [await http.get(f"/health{query}") for query in ("", "?model=a", "?model=broken")]
        assert [answer.status_code for answer in health] == [200, 200, 503]
        assert '"length"' in (await stream).text
        broken.write_bytes(whole)
        assert (await ask(http, "broken")).status_code == 200
        assert (await http.get("/health?model=broken")).status_code == 200

    run(scenario, also=[paths["a"], broken])


def test_an_engine_that_has_died_is_opened_anew(run, monkeypatch):
    async def scenario(app, http):
        with monkeypatch.context() as patch:
            await ask(http, "a")
            patch.setattr("llamaloom.engine.core.EngineCore.ready", lambda _: 1 / 0)
            assert (await ask(http, "a")).status_code == 503
            while await loaded(http):
                await asyncio.sleep(0.005)
        assert (await http.get("/health?model=a")).status_code == 503
        assert (await ask(http, "a")).status_code == 200
        assert (await http.get("/health?model=a")).status_code == 200

    run(scenario)


def test_names_decide_only_among_several_models(paths, files):
    with TestClient(create_app(also=paths["a"], model_options=OPTIONS)) as http:
        assert http.post("/v1/completions", json={**TEXT, "model": "any"}).json()["model"] == "a"
    also = [paths["a"], paths["b"], files["embedder"], files["reranker"]]
    with TestClient(create_app(also=also, model_options=OPTIONS, api_key="k")) as http:
        assert [http.get(f"/health{query}").status_code for query in ("", "?model=x")] == [200, 401]
        http.headers["authorization"] = "Bearer k"
        cards = {card["id"]: card["kind"] for card in http.get("/v1/models").json()["data"]}
        assert list(cards.values()) == ["generator", "generator", "embedder", "reranker"]
        bodies = {
            **{route: (body, "b") for route, body in CHATS.items()},
            "/v1/embeddings": ({"input": "a"}, "embedder"),
            "/v1/rerank": ({"query": "a", "documents": ["b"]}, "reranker"),
            "/v1/messages/count_tokens": ({"messages": HELLO}, "b"),
            "/tokenize": ({"content": "a"}, "embedder"),
        }
        for route, (body, name) in bodies.items():
            answer = http.post(route, json={**body, "model": name})
            assert (answer.status_code, answer.json().get("model", name)) == (200, name)
            for unknown in ("gpt-4", str(paths["c"]), "org/repo"):
                refused = http.post(route, json={**body, "model": unknown})
                assert refused.status_code == 404
                assert "has a, b, embedder, reranker." in refused.json()["error"]["message"]
        assert http.post("/v1/completions", json=TEXT).json()["model"] == "a"
        assert http.post("/v1/completions", json={**TEXT, "model": 5}).status_code == 400
        wrong = http.post("/v1/completions", json={**TEXT, "model": "embedder"})
        assert (wrong.status_code, "This route has a, b." in wrong.text) == (404, True)


def test_the_only_generator_answers_to_any_name(paths, files):
    also = {"a": paths["a"], "embedder": files["embedder"]}
    with TestClient(create_app(also=also, model_options=OPTIONS)) as http:
        body = {"model": "claude-haiku-4-5", "messages": HELLO, "max_tokens": 1}
        assert http.post("/v1/messages", json=body).json()["model"] == "a"
        assert http.post("/v1/messages", json={**body, "model": "embedder"}).status_code == 404


def test_an_adapter_is_a_model_of_its_own_on_the_same_weights(paths, tmp_path):
    adapter = write_adapter(tmp_path / "adapter.gguf")
    with ll.LLM(paths["a"], **OPTIONS) as alone:
        right = {
            name: (
                alone.complete("Hello", max_tokens=8, lora=lora).text,
                alone.chat(HELLO, max_tokens=8, lora=lora).text,
                alone.score([256], ["Hello"], lora=lora)[0].logprobs,
            )
            for name, lora in (("a", None), ("tuned", adapter))
        }
    assert all(plain != tuned for plain, tuned in zip(*right.values(), strict=True))
    app = create_app(also=paths["a"], lora={"tuned": adapter}, model_options=OPTIONS)
    for loads in (1, 2):
        with TestClient(app) as http:
            for name, (text, reply, scores) in reversed(right.items()):
                answer = http.post("/v1/completions", json={**TEXT, "model": name}).json()
                assert (answer["model"], text_of(answer)) == (name, text)
                for route, body in CHATS.items():
                    assert text_of(http.post(route, json={**body, "model": name}).json()) == reply
                body = {**TEXT, "model": name, "echo": True, "logprobs": 0, "max_tokens": 0}
                (choice,) = http.post("/v1/completions", json=body).json()["choices"]
                assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(scores, abs=0.01)
            assert metrics(http.get("/metrics"))["model_loads_total a"] == loads


def test_the_whole_cache_is_served_and_no_request_downloads(paths, files, tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMALOOM_CACHE", str(tmp_path))
    monkeypatch.setattr("llamaloom.models.hub.list_files", lambda repo: pytest.fail(repo))
    root, weights = tmp_path / "v1", paths["a"].read_bytes()
    put(root, "Org/Talk", "imported/Q8_0.gguf", "imported/F16.gguf", data=weights)
    put(root, "Org/Vectors", "files/v.gguf", data=files["embedder"].read_bytes())
    put(root, "Org/Broken", "imported/Q8_0.gguf", data=b"<html>")
    put(root, "Org/Unfinished", "partial/model.safetensors")
    with TestClient(create_app(also="vec", all_cached=True, model_options=OPTIONS)) as http:
        names = [card["id"] for card in http.get("/v1/models").json()["data"]]
        assert names == ["Org/Vectors", "Org/Talk:F16", "Org/Talk"]
        (root / "hub/org/talk/imported/F16.gguf").unlink()
        asked = {"Org/Talk": 200, "Org/Talk:Q8_0": 200, "Org/Talk:F16": 500, "Org/Talk:Q4_0": 404}
        for name, status in asked.items():
            assert http.post("/v1/completions", json={**TEXT, "model": name}).status_code == status


def test_a_projector_is_downloaded_before_any_request(hub, tmp_path):  # noqa: F811
    (folder := tmp_path / "pair").mkdir()
    write_pair(folder, "tiles")
    hub.add_folder("Org/Sight", folder)
    app = create_app(also="Org/Sight", model_options=OPTIONS)
    hub.requests.clear()
    image = {"type": "image_url", "image_url": {"url": url_of(picture())}}
    body = {"messages": [{"role": "user", "content": [image]}], "max_tokens": 1}
    with TestClient(app) as http:
        assert http.post("/v1/chat/completions", json=body).status_code == 200
        assert metrics(http.get("/metrics"))["encoded_images_total"] == 1
    assert hub.requests == []


@pytest.mark.parametrize("seed", range(3))
def test_clients_that_leave_at_any_moment_leave_nothing_held(run, monkeypatch, seed):
    monkeypatch.setattr(pool, "_PATIENCE_SECONDS", 0.002)
    rng = random.Random(seed)

    async def scenario(app, http):
        async def client():
            for _ in range(8):
                call = Call(app, {**TEXT, "model": rng.choice("abc"), "n": rng.choice((1, 5))})
                if rng.random() < 0.6:
                    await asyncio.sleep(rng.uniform(0, 0.02))
                    await call.leave(rng.choice(("disconnect", "cancel")))
                else:
                    assert await call.status() == 200

        await asyncio.gather(*(client() for _ in range(6)))
        while await loaded(http):
            await asyncio.sleep(0.005)

    run(scenario, idle_seconds=0.005)


def test_stopping_ends_the_requests_that_wait_for_room(paths, room_for_two):
    app = create_app(also=paths, model_options=OPTIONS, limits=Limits(max_model_bytes=room_for_two))

    async def main():
        async with serving(app):
            busy = [await stalled(app, "a"), await stalled(app, "b")]
            waiting = Call(app, {**TEXT, "model": "c"})
            await asyncio.sleep(0.02)
        assert await waiting.status() == 503
        await asyncio.gather(*(call.leave() for call in busy))

    asyncio.run(main())


def test_stopping_during_a_load_ends_its_request_and_a_restart_loads_again(paths, monkeypatch):
    began, go, load = threading.Event(), threading.Event(), Weights.__init__

    def held(self, *arguments, **options):
        began.set()
        go.wait(60)
        load(self, *arguments, **options)

    monkeypatch.setattr(Weights, "__init__", held)
    app = create_app(also=paths, model_options=OPTIONS)

    async def main():
        async with serving(app):
            waiting = Call(app, {**TEXT, "model": "a"})
            await until(began.is_set)
            asyncio.get_running_loop().call_soon(go.set)
        assert await waiting.status() == 503
        async with serving(app) as http:
            assert await loaded(http) == ""
            assert ((await ask(http, "a")).status_code, await loaded(http)) == (200, "a")

    asyncio.run(main())


def test_bad_arguments(paths, files, tmp_path):
    adapter = write_adapter(tmp_path / "adapter.gguf")
    for options, message in [
        ({"also": [paths["a"], write_model(tmp_path / "a.gguf")]}, "Two models are named 'a'"),
        ({"also": paths, "lora": {"b": adapter}}, "Two models are named 'b'"),
        ({"also": paths, "lora": {"x": paths["a"]}}, "not a LoRA adapter"),
        ({"also": paths, "lora": adapter}, "lora must be a dict"),
        ({"also": files["embedder"], "lora": {"x": adapter}}, "needs a generating model"),
        ({"also": adapter}, "an adapter or a projector"),
        ({"also": {" ": paths["a"]}}, "is empty"),
        ({"also": [7]}, "not 7"),
        ({"also": paths, "idle_seconds": -1}, "idle_seconds"),
        ({"also": paths, "model_options": {"context_size": 0}}, "context_size"),
    ]:
        with pytest.raises(ll.Error, match=message):
            create_app(**options)


def test_the_command_closes_its_default_too_and_stays_healthy(paths, room_for_two, tmp_path):
    more = ["--also", paths["b"], "--also", f"third={paths['c']}", "--also", paths["a"]]
    more += ["--lora", f"tuned={write_adapter(tmp_path / 'adapter.gguf')}"]
    sizes = ["--context-size", 1024, "--sequences", 2, "--max-model-bytes", room_for_two]
    with ServerProcess("-m", paths["a"], *more, *sizes, "--idle-seconds", 600) as server:
        http = server.http
        names = [card["id"] for card in http.get("/v1/models").json()["data"]]
        assert names == ["a", "b", "third", "tuned"]
        for name in ("b", "third", "tuned"):
            assert (
                http.post("/v1/completions", json={**TEXT, "model": name}).json()["model"] == name
            )
            assert http.get("/health").status_code == 200
        counts = server.metrics()
        assert [counts[f"model_loads_total {name}"] for name in names[:3]] == [2, 1, 1]
        assert counts["http_requests_total tuned /v1/completions 200"] == 1
        foreign = http.post("/tokenize", content=json.dumps({"content": "a"}), headers=FOREIGN)
        assert foreign.json()["error"]["code"] == "host_not_allowed"
        server.process.terminate()
        # On Windows that kills the process.
        status = 1 if sys.platform == "win32" else 0
        assert (server.process.wait(60), server.log.count("\n")) == (status, 1)


@pytest.mark.parametrize("name", ["a", "adapted"])
@pytest.mark.parametrize("good_requests", [0, 1])
def test_a_model_that_failed_once_is_healthy_after_an_idle_close(
    paths, tmp_path, monkeypatch, name, good_requests
):
    lora = {"adapted": write_adapter(tmp_path / "adapter.gguf")}
    app = create_app(also={"a": paths["a"]}, lora=lora, model_options=OPTIONS, idle_seconds=0)

    def fail(*_):
        raise ComputeError("The device was lost.")

    async def main():
        async with serving(app) as http:
            with monkeypatch.context() as patch:
                patch.setattr(NativeContext, "launch", fail)
                assert (await ask(http, name)).status_code == 500
            for _ in range(good_requests):
                assert (await ask(http, name)).status_code == 200
            while await loaded(http):
                await asyncio.sleep(0.01)
            closing = asyncio.all_tasks() - {asyncio.current_task()}
            await asyncio.gather(*closing)
            assert (await http.get("/health", params={"model": name})).status_code == 200

    asyncio.run(main())
