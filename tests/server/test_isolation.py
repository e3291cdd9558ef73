"""One client must not hurt the others."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
import threading
import time

import numpy as np
import openai
import psutil
import pytest
from fastapi.testclient import TestClient

import llamaloom as ll
from benchmarks.costly import TEMPLATE, patterns
from llamaloom.chat.tools.arguments.shapes import Shapes
from llamaloom.errors import GrammarError, OverloadedError
from llamaloom.grammar import faults, trial, worker
from llamaloom.grammar.limits import LARGE_SOURCE, MAX_COMPILES
from llamaloom.native.context import NativeContext
from llamaloom.native.vocabulary import NativeVocabulary
from llamaloom.server import Limits, create_app
from llamaloom.server.generation import chat_fields
from tests.conftest import WINE
from tests.server.conftest import HELLO, KEY
from tests.server.test_clients import LONG, Call, Gate, run, until  # noqa: F401
from tests.support.tiny_encoders import RERANK_TEMPLATE, write_bert

CHAT = {"path": "/v1/chat/completions", "messages": HELLO, "max_tokens": 2}
PLAIN = {"prompt": "b", "max_tokens": 5}
TURNS = [{"role": ("user", "assistant")[index % 2], "content": "a"} for index in range(1001)]


def answer_of(call):
    return json.loads(call.sent[1]["body"])


def children():
    found = []
    for one in psutil.Process().children():
        # It may end at any moment, and another test's child may not be reaped yet.
        with contextlib.suppress(psutil.NoSuchProcess):
            if trial.__file__ in one.cmdline():
                found.append(one)
    return found


@pytest.fixture
def http(tiny_models):
    options = {"threads": 1, "context_size": 4096, "sequences": 2, "chat_template": TEMPLATE}
    with TestClient(create_app(ll.AsyncLLM(tiny_models["attention"], **options))) as http:
        yield http


@pytest.fixture
def tokenized(monkeypatch):
    """The length of each text that is tokenized."""
    lengths, tokenize = [], NativeVocabulary.tokenize

    def counted(self, text, **options):
        lengths.append(len(text))
        return tokenize(self, text, **options)

    monkeypatch.setattr(NativeVocabulary, "tokenize", counted)
    return lengths


@pytest.fixture
def stuck(monkeypatch):
    """Grammars with the word "stuck" compile until the event is set."""
    free, find = threading.Event(), faults.faults_in

    def slow(source, limits):
        if "stuck" in source:
            free.wait(60)
        return find(source, limits)

    monkeypatch.setattr(faults, "faults_in", slow)
    yield free
    free.set()
    for thread in compilers():
        thread.join()


def compilers():
    return [thread for thread in threading.enumerate() if thread.name == "llamaloom-grammar"]


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/messages/count_tokens"])
def test_a_variable_that_the_template_repeats_is_refused_untokenized(http, tokenized, route):
    body = {"messages": TURNS, "chat_template_kwargs": {"turn_end": "x " * 4000}}
    refused = http.post(route, json=body)
    assert refused.status_code == 400
    assert "more than 262,144 characters" in refused.json()["error"]["message"]
    assert sum(tokenized) < 1000


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages %}{{ end }}{% endfor %}",
        "{% set s = namespace(t='') %}{% for m in messages %}{% set s.t = s.t + end %}{% endfor %}",
        "{% macro all() %}{% for m in messages %}{{ end }}{% endfor %}{% endmacro %}{{ all()[0] }}",
    ],
)
def test_a_templates_text_is_bounded_as_it_is_made(tiny_models, source):
    with ll.LLM(tiny_models["attention"], chat_template=source + "Hi", threads=1) as llm:
        with pytest.raises(ll.ContextOverflowError, match="template makes more than"):
            llm.chat(TURNS, template_options={"end": "x" * 8000})
        assert llm.chat(TURNS, template_options={"end": "x"}, max_tokens=1).tokens


def test_an_ollama_chat_of_several_turns_is_tokenized_once(http, tokenized):
    body = {"messages": TURNS[:21], "stream": False, "options": {"num_predict": 1}}
    assert http.post("/api/chat", json=body).status_code == 200
    assert tokenized.count(max(tokenized)) == 1


def test_slow_grammars_hold_no_thread_that_other_requests_need(run, stuck):  # noqa: F811
    async def scenario(app, llm):
        assert await Call(app, {**CHAT, "regex": "known"}).status() == 200
        slow = [Call(app, {**CHAT, "regex": f"stuck{index % 2}"}) for index in range(20)]
        await until(lambda: len(compilers()) == 2)
        for fields in ({}, {"regex": "known"}, {"regex": "new"}):
            assert await Call(app, {**CHAT, **fields}).status() == 200
        assert not any(call.sent for call in slow)
        stuck.set()
        assert {await call.status() for call in slow} == {200}

    run(scenario)


@pytest.mark.parametrize("kind", ["function", "custom"])
def test_a_request_that_waits_for_its_tools_is_rendered_once(run, stuck, tokenized, kind):  # noqa: F811
    word = f"stuck{kind}"
    tool = {
        "function": {"name": "f", "parameters": {"properties": {word: {"type": "string"}}}},
        "custom": {"name": "f", "format": {"syntax": "regex", "definition": word}},
    }[kind]
    body = {**CHAT, "tools": [{"type": kind, kind: tool}]}

    async def scenario(app, llm):
        slow = [Call(app, body) for _ in range(20)]
        await until(lambda: [t.waiters for t in list(worker._tasks.values()) if t.is_build] == [20])
        assert await Call(app, {**CHAT, "regex": "other"}).status() == 200
        stuck.set()
        assert {await call.status() for call in slow} == {200}
        assert tokenized.count(max(tokenized)) == 20

    run(scenario)


def test_with_every_thread_taken_a_known_grammar_is_served_and_others_time_out(
    run,  # noqa: F811
    stuck,
    monkeypatch,
):
    async def scenario(app, llm):
        assert await Call(app, {**CHAT, "regex": "familiar"}).status() == 200
        held = [Call(app, {**CHAT, "regex": f"stuck too{n}"}) for n in range(MAX_COMPILES)]
        await until(lambda: len(compilers()) == MAX_COMPILES)
        with monkeypatch.context() as patch:
            patch.setattr(worker, "COMPILE_SECONDS", 0.01)
            assert await Call(app, {**CHAT, "regex": "unfamiliar"}).status() == 429
        monkeypatch.setattr("llamaloom.server.context.MAX_GRAMMAR_SECONDS", 0.01)
        for regex, status in {"familiar": 200, "stuck too0": 400}.items():
            assert await Call(app, {**CHAT, "regex": regex}).status() == status
        stuck.set()
        assert {await call.status() for call in held} == {200}

    run(scenario)


def test_a_tool_that_compiles_too_slowly_is_held_only_to_its_names(http, stuck, monkeypatch):
    monkeypatch.setattr(worker, "COMPILE_SECONDS", 0.5)
    tool = {"name": "f", "parameters": {"properties": {"a": {"enum": ["stuck value"]}}}}
    assert http.post(CHAT["path"], json={**CHAT, "tools": [tool]}).status_code == 200
    assert len(compilers()) == 1


def test_a_slow_check_is_made_once_and_kept_only_for_its_request(run, monkeypatch):  # noqa: F811
    checked, find = [], faults.faults_in

    def slow(source, limits):
        checked.append(source)
        time.sleep(0.02)
        return find(source, limits)

    monkeypatch.setattr(faults, "faults_in", slow)
    before = set(worker._tasks)

    async def scenario(app, llm):
        assert await Call(app, {**CHAT, "grammar": "start: missing"}).status() == 400
        await until(lambda: set(worker._tasks) <= before)

    run(scenario)
    assert len(checked) == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_is_not_checked_on_the_event_loop(scripted, monkeypatch, stream):
    may_fit, loops = Shapes.may_fit, []

    def noted(self, schema):
        loops.append(asyncio._get_running_loop())
        return may_fit(self, schema)

    monkeypatch.setattr(Shapes, "may_fit", noted)
    # The schema is large, and the call lies in the reasoning, where no grammar has held it.
    schema = {"properties": {"n": {"enum": [3, "a" * LARGE_SOURCE]}}}
    body = {"messages": HELLO, "tools": [{"name": "wait", "parameters": schema}], "think": True}
    scripted.say('<think>Hm.<tool_call>\n{"name": "wait", "arguments": {"n": 3}}\n</tool_call>')
    with openai.OpenAI(base_url=f"{scripted.url}/v1", api_key=KEY, max_retries=0) as client:
        answer = client.post("/chat/completions", cast_to=str, body={**body, "stream": stream})
    assert '"finish_reason":"tool_calls"' in answer
    assert set(loops) == {None}


def test_grammars_that_time_out_take_few_threads(stuck, monkeypatch):
    monkeypatch.setattr(worker, "COMPILE_SECONDS", 0.01)
    errors = []
    for index in range(12):
        size = LARGE_SOURCE if index < 6 else 0
        with pytest.raises((GrammarError, OverloadedError)) as raised:
            ll.Grammar.choice([f"stuck{index}", "a" * size])
        errors.append(raised.type)
    assert errors == 2 * (2 * [GrammarError] + 4 * [OverloadedError])
    assert len(compilers()) == MAX_COMPILES
    assert f"limit is {MAX_COMPILES} at once" in str(raised.value)


@pytest.mark.skipif(WINE, reason="Wine does not give psutil a child's command line.")
@pytest.mark.parametrize("ending", ["leaves", "waits"])
def test_the_check_of_a_large_schema_is_stopped(run, monkeypatch, ending):  # noqa: F811
    monkeypatch.setattr(worker, "COMPILE_SECONDS", 60 if ending == "leaves" else 0.3)

    async def scenario(app, llm):
        call = Call(app, {**CHAT, **patterns(0, *[128] * 16)})
        await until(children)
        if ending == "leaves":
            await call.leave()
        else:
            assert await call.status() == 400
            assert "did not compile within" in answer_of(call)["error"]["message"]
        await until(lambda: not compilers())
        assert not children()

    run(scenario)


@pytest.mark.parametrize("python", [sys.executable, "", os.devnull])
def test_a_large_grammar_is_judged_alike_with_or_without_a_child(http, monkeypatch, python):
    monkeypatch.setattr(sys, "executable", python)
    good = f'start: "é{len(python)}" | "{"b" * LARGE_SOURCE}"'
    body = {"prompt": "a", "logit_bias": {"98": -100}}
    answer = http.post("/v1/completions", json={**body, "grammar": good}).json()
    assert answer["choices"][0]["text"] == f"é{len(python)}"
    refused = http.post("/v1/completions", json={**body, "grammar": f"{good} | missing"})
    assert (refused.status_code, "missing" in refused.text) == (400, True)


def test_a_child_that_dies_fails_its_grammar(monkeypatch):
    code = r"import os, sys; sys.stdin.read(); os.write(1, b'ready\n'); sys.exit(1)"
    real = subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda _, **k: real([sys.executable, "-c", code], **k))
    (fault,) = trial.faults_in_child("start: /a/", {}, 1 << 20, 1, lambda: None)
    assert "too large or too complex" in faults.explain(fault)


def test_too_many_pattern_properties_are_refused_before_the_compiler(http):
    refused = http.post("/v1/chat/completions", json=patterns(0, 300))
    assert (refused.status_code, "the limit is 128" in refused.text) == (400, True)


@pytest.mark.parametrize("metadata", [{}, {"tokenizer.chat_template.rerank": RERANK_TEMPLATE}])
def test_a_long_query_is_tokenized_once(tmp_path, tokenized, metadata):
    path = write_bert(tmp_path / "rank.gguf", pooling=None, labels=1, metadata=metadata)
    query, documents = "a query " * 12_500, [f"Document {index}" for index in range(50)]
    with ll.Reranker(path, threads=1, max_length=64) as reranker:
        ranked = reranker.rerank(query, documents, truncate=True)
        assert sum(length > 200 for length in tokenized) == 1
        assert ranked == reranker.rerank(query[:100], documents, truncate=True)


@pytest.mark.parametrize(
    "fields",
    [
        {"path": "/v1/rerank", "query": "a", "documents": ["held"] * 50},
        {"path": "/v1/embeddings", "input": ["held"] * 50},
        {"prompt": ["held"] * 50},
    ],
    ids=["rerank", "embed", "complete"],
)
def test_tokenizing_stops_when_its_client_leaves(files, monkeypatch, fields):
    seen, free, tokenize = [], threading.Event(), NativeVocabulary.tokenize

    def held(self, text, **options):
        if text == "held":
            seen.append(threading.current_thread())
            free.wait(60)
        return tokenize(self, text, **options)

    monkeypatch.setattr(NativeVocabulary, "tokenize", held)
    app = create_app(also=files, model_options={"threads": 1})

    async def scenario():
        async with app.router.lifespan_context(app):
            call = Call(app, fields)
            await until(lambda: seen)
            await call.leave()
            free.set()
            await until(lambda: sys._current_frames()[seen[0].ident].f_code.co_name == "_worker")

    asyncio.run(scenario())
    assert len(seen) == 1


def test_an_encoders_input_that_cannot_fit_is_cut_or_refused_untokenized(files, tokenized):
    with TestClient(create_app(also=files, model_options={"threads": 1})) as http:
        for route, body in {
            "/v1/embeddings": {"input": "a " * 100_000},
            "/v1/rerank": {"query": "a " * 100_000, "documents": ["b " * 100_000]},
        }.items():
            assert "over 64 for each of the 512" in http.post(route, json=body).text
            assert http.post(route, json={**body, "truncate": True}).status_code == 200
    assert max(tokenized) == 64 * 512


@pytest.mark.parametrize("stream", [False, True])
def test_a_plain_request_does_not_wait_for_anothers_choices(run, stream):  # noqa: F811
    steps = []

    class Watched(Gate):
        def __call__(self, demands, budget):
            steps.append(plan := super().__call__(demands, budget))
            return plan

    gate = Watched(at=20)

    async def scenario(app, llm):
        many = Call(app, {**LONG, "prompt": list("xyz"), "n": 128, "stream": stream})
        await until(gate.reached.is_set)
        plain = Call(app, {**PLAIN, "stream": True})
        await until(lambda: plain.sent)
        gate.opened.set()
        assert await plain.status() == 200
        assert llm.stats().requests <= 2 * 4 + 1
        await many.leave()

    run(scenario, gate=gate, sequences=4, max_queue=0)
    # It ran from the very next step, beside the other's first choice and one more.
    newest = max(steps[20])
    assert [len(plan) for plan in steps if newest in plan] == [3] * 5
    assert all(newest not in plan for plan in steps[:20])


def test_choices_that_took_turns_are_those_of_a_request_alone(run):  # noqa: F811
    body = {"prompt": ["a", "b"], "n": 6, "max_tokens": 6, "seed": 1, "top_k": 2}

    async def scenario(app, llm):
        await (alone := Call(app, body)).status()
        calls = [Call(app, fields) for fields in (body, PLAIN, body, PLAIN)]
        assert {await call.status() for call in calls} == {200}
        for call in calls[::2]:
            assert answer_of(call)["choices"] == answer_of(alone)["choices"]

    run(scenario, sequences=3)


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("/v1/completions", {"prompt": "a b " * 500, "echo": True, "logprobs": 20}),
        ("/v1/completions", {"prompt": "a", "max_tokens": 1000, "logprobs": 20}),
        ("/v1/chat/completions", {"messages": HELLO, "logprobs": True, "top_logprobs": 20}),
    ],
)
def test_an_answer_past_its_limit_is_refused_before_any_work(http, route, fields):
    for stream in (False, True):
        refused = http.post(route, json={**fields, "n": 128, "stream": stream})
        assert (refused.status_code, "the limit is 33,554,432" in refused.text) == (400, True)
    assert "llamaloom_steps_total 0.0" in http.get("/metrics").text


def test_choices_with_no_end_share_the_answers_limit(run):  # noqa: F811
    async def scenario(app, llm):
        call = Call(app, {**CHAT, "max_tokens": -1, "n": 2, "logprobs": True, "ignore_eos": True})
        assert await call.status() == 200
        assert answer_of(call)["usage"]["completion_tokens"] == 2 * 300
        assert await Call(app, {"prompt": "a" * 500, "n": 100, "echo": True}).status() == 400

    run(scenario, max_answer_bytes=2 * 300 * 64)


def test_a_large_body_is_no_way_around_the_limits_on_text_and_values(http):
    assert "limit is 8,388,608" in http.post("/tokenize", json={"content": "a" * (9 << 20)}).text
    values = b'{"prompt": [%b1]}' % (b"1," * (4 << 20))
    assert "limit is 4,194,304" in http.post("/v1/completions", content=values).text


def _not_numbers(patch):
    collect = NativeContext.collect
    patch.setattr(NativeContext, "collect", lambda self: np.full_like(collect(self), np.nan))


def _device_failure(patch):
    process = NativeContext._process
    patch.setattr(NativeContext, "_process", lambda s, _, b, **k: process(s, lambda *_: -3, b, **k))


@pytest.mark.parametrize("fail", [_not_numbers, _device_failure])
@pytest.mark.parametrize("fields", [{}, {"echo": True, "logprobs": 1, "max_tokens": 0}])
def test_a_failure_to_compute_is_a_logged_500_and_shows_in_health(
    http, monkeypatch, caplog, fail, fields
):
    with monkeypatch.context() as patch:
        fail(patch)
        failed = http.post("/v1/completions", json={"prompt": "abc", **fields})
        assert (failed.status_code, failed.json()["error"]["code"]) == (500, "model_failed")
        assert "failed to compute" in caplog.text
        assert http.get("/health").status_code == 503
    assert http.get("/health").status_code == 200


def test_limits_are_checked():
    for name in ("max_answer_bytes", "max_model_bytes"):
        with pytest.raises(ll.InputError, match=name):
            Limits(**{name: 0})


@pytest.mark.parametrize(
    "route", ["chat/completions", "responses", "messages", "messages/count_tokens"]
)
def test_a_body_of_many_blocks_is_not_walked_on_the_event_loop(http, monkeypatch, route):
    is_image_part, threads = chat_fields.is_image_part, set()

    def noted(part):
        threads.add(threading.current_thread().name.partition("_")[0])
        return is_image_part(part)

    monkeypatch.setattr(chat_fields, "is_image_part", noted)
    messages = [{"role": "user", "content": [{"type": "text", "text": "a" * 30}] * 5000}]
    body = {"input" if route == "responses" else "messages": messages}
    http.post(f"/v1/{route}", json=body)
    assert threads == {"llamaloom-large"}
