import json
import socket

import httpx
import openai
import pytest

from llamaloom.server import Limits
from llamaloom.server.openai.chat import _ChatBody
from tests.server.conftest import CONTEXT, HELLO, KEY

CHAT, TEXT, EMBED = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
RESPOND = "/v1/responses"
GOOD = {
    CHAT: {"messages": HELLO, "max_tokens": 2},
    TEXT: {"prompt": "a", "max_tokens": 2},
    EMBED: {"input": "a"},
    "/v1/rerank": {"query": "a", "documents": ["b"]},
    "/tokenize": {"content": "a"},
    "/detokenize": {"tokens": [97]},
    RESPOND: {"input": "a", "max_output_tokens": 2},
}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
HUGE_CALL = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": "9" * 5000}]}


def shaped(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def error_of(response, status=400):
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/json"
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (CHAT, {"messages": None}, "messages is required"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": ["hi"]}, "messages[0]"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content"),
        (CHAT, {"messages": [{"role": "king", "content": ""}]}, "'king'"),
        (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "reads only text"),
        (CHAT, {"messages": [{"role": "user", "content": "a" * CONTEXT}]}, "holds 2,048. Shorten"),
        (CHAT, {"messages": HELLO * 2049}, "the limit is 2,048"),
        (CHAT, {"messages": [{"role": "user", "content": "a" * 64 * CONTEXT}]}, "over 64 for"),
        (TEXT, {"prompt": ["a", "é" * 33 * CONTEXT]}, "135,168 bytes"),
        (CHAT, {"n": 129}, "the limit is 128"),
        (CHAT, {"n": True}, "n is True"),
        (CHAT, {"temperature": "1"}, "temperature"),
        (CHAT, {"temperature": 2.5}, "temperature is 2.5"),
        (CHAT, {"temprature": 0}, "Did you mean temperature?"),
        (CHAT, {"logit_bias": {str(2**31): 1}}, "2147483648"),
        (CHAT, {"logit_bias": {"-1": 1}}, "-1"),
        (CHAT, {"logit_bias": {"word": 1}}, "logit_bias"),
        (CHAT, {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, {"modalities": ["text", "audio"]}, "modalities is not supported"),
        (CHAT, {"functions": [{"name": "f"}]}, "functions is not supported"),
        (CHAT, {"lora": "adapter.gguf"}, "lora is not supported"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template is not supported"),
        (CHAT, {"grammar": 'root ::= "a"', "grammar_lazy": True}, "grammar_lazy is not supported"),
        (CHAT, {"messages": [*HELLO, HUGE_CALL]}, "not valid JSON"),
        (CHAT, {"reasoning_effort": "utmost"}, "reasoning_effort"),
        (CHAT, {"max_tokens": -2}, "or -1 for no limit"),
        (CHAT, {"tool_choice": "required"}, "no tools"),
        (CHAT, {"tools": [{"type": "custom", "custom": {}}]}, "name"),
        (CHAT, {"tools": [{"function": {"description": "a" * 140_000}}]}, "limit is 131,072"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        (CHAT, shaped({"enum": ["a" * 140_000]}), "the limit is 131,072"),
        (CHAT, shaped({"$ref": "other.json"}), "$ref"),
        (CHAT, shaped({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (CHAT, {**shaped({}), "regex": "a"}, "response_format and regex"),
        (TEXT, {"prompt": []}, "prompt"),
        (TEXT, {"prompt": [1, "a"]}, "prompt"),
        (TEXT, {"prompt": ["fine", [263]]}, "263"),
        (TEXT, {"prompt": [-1], "echo": True, "logprobs": 1, "max_tokens": 0}, "-1"),
        (TEXT, {"prompt": ["fine", "a" * CONTEXT], "echo": True, "logprobs": 1}, "2,049 tokens"),
        (TEXT, {"prompt": ["a"] * 17, "n": 128}, "2,176 choices"),
        (TEXT, {"best_of": 3}, "best_of"),
        (TEXT, {"echo": True, "suffix": "a"}, "suffix"),
        (RESPOND, {"input": None}, "input is required"),
        (RESPOND, {"input": [{"type": "function_call", "name": "f"}]}, "input[0]"),
        (RESPOND, {"input": [{"role": "user", "content": [IMAGE]}]}, "reads only text"),
        (RESPOND, {"input": HELLO * 2049}, "the limit is 2,048"),
        (RESPOND, {"input": "a" * CONTEXT}, "holds 2,048. Shorten"),
        (RESPOND, {"instructions": "a" * 64 * CONTEXT}, "over 64 for"),
        (RESPOND, {"background": True}, "background is not supported"),
        (RESPOND, {"previous_response_id": "resp_1"}, "'resp_1' is not stored"),
        (RESPOND, {"tools": [{"type": "function"}]}, "tools[0]"),
        (RESPOND, {"tool_choice": {"type": "web_search"}}, "'web_search'"),
        (RESPOND, {"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        (EMBED, {"input": []}, "input"),
        (EMBED, {"input": [2**40]}, str(2**40)),
        (EMBED, {"input": ["a"] * 2049}, "the limit is 2,048"),
        (EMBED, {"dimensions": 65}, "dimensions"),
        ("/v1/rerank", {"documents": [{"image": "a"}]}, "documents"),
        ("/v1/rerank", {"max_tokens_per_doc": 9}, "max_tokens_per_doc"),
        ("/detokenize", {"tokens": [263]}, "263"),
    ],
)
def test_a_bad_field_is_named_before_any_header(server, path, fields, named):
    for stream in (False, True):
        response = server.http.post(path, json={**GOOD[path], **fields, "stream": stream})
        error = error_of(response)
        assert named in error["message"]
        assert error["type"] == "invalid_request_error"


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b"{", b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', b'{"temperature": NaN}'],
)
def test_a_body_that_is_no_json_object(server, body):
    assert error_of(server.http.post(TEXT, content=body))["code"] == "invalid_json"


def test_nesting_is_limited(server):
    def send(levels):
        nested = "[" * (levels - 1) + "]" * (levels - 1)
        return server.http.post("/tokenize", content=f'{{"content": "", "x": {nested}}}')

    assert send(128).status_code == 200
    for levels in (129, 100_000):
        assert "128 levels" in error_of(send(levels))["message"]


def test_a_large_body_is_refused_whether_or_not_it_is_declared(server):
    assert error_of(server.http.post(TEXT, content=iter([b" " * (1 << 20)] * 33)), 413)
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
        head = f"POST {TEXT} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\n"
        connection.sendall(f"{head}Content-Length: {10**12}\r\n\r\n".encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_fields_that_change_nothing_are_accepted(server):
    harmless = {"user": "a", "store": True, "metadata": {"a": "b"}, "service_tier": "auto"}
    harmless |= {"verbosity": "low", "reasoning_effort": "low"}
    neutral = {"modalities": ["text"], "mirostat": 0, "audio": None, "tools": [], "stop": None}
    body = {**GOOD[CHAT], **harmless, **neutral, "some_future_field": 1, "cache_prompt": True}
    assert server.http.post(CHAT, content=json.dumps(body)).status_code == 200


@pytest.mark.parametrize(
    ("fields", "keyword", "value"),
    [
        ({"max_new_tokens": 3}, "max_tokens", 3),
        ({"num_predict": 3}, "max_tokens", 3),
        ({"think": False}, "think", False),
        ({"max_tokens": -1}, "max_tokens", None),
        ({"reasoning_effort": "low"}, "template_options", {"reasoning_effort": "low"}),
        ({"thinking_token_budget": 0}, "reasoning_budget", 0),
        ({"thinking_token_budget": -1}, "reasoning_budget", None),
        ({"thinking_token_budget": 9, "reasoning_budget": 5}, "reasoning_budget", 5),
        ({"enable_thinking": False}, "template_options", {"enable_thinking": False}),
    ],
)
def test_other_servers_names_for_a_field_are_honoured(fields, keyword, value):
    body = _ChatBody._checked({"messages": HELLO, **fields}, Limits())
    assert body.chat_keywords()[keyword] == value


def test_a_failure_during_a_stream_is_an_error_event(client):
    fields = {"logit_bias": {"97": -100}, "extra_body": {"regex": "a"}, "reasoning_effort": "none"}
    create = client.chat.completions.create
    with pytest.raises(openai.BadRequestError, match="logit_bias"):
        create(model="any", messages=HELLO, **fields)
    with pytest.raises(openai.APIError, match="logit_bias"):
        list(create(model="any", messages=HELLO, **fields, n=2, stream=True))


def test_wrong_routes_and_methods(server):
    assert "/v1" in error_of(server.http.post("/chat/completions", json={}), 404)["message"]
    listed = error_of(server.http.get("/v1/nowhere"), 404)["message"]
    assert all(f"POST {path}," in listed for path in [*GOOD, "/v1/messages"])
    assert error_of(server.http.get(CHAT), 405)
    assert error_of(server.http.get("/docs"), 404)


@pytest.mark.parametrize("header", [None, b"Bearer sk-tes", b"Basic sk-test", b"Bearer \xe9"])
def test_every_route_but_health_needs_the_key(server, header):
    headers = {"Authorization": header} if header else {}
    with httpx.Client(base_url=server.url, headers=headers, trust_env=False) as http:
        for path, body in GOOD.items():
            assert error_of(http.post(path, json=body), 401)["code"] == "invalid_api_key"
        for path in ("/v1/models", "/v1/models/tiny", "/metrics"):
            assert error_of(http.get(path), 401)
        assert http.get("/health").json() == {"status": "ok"}


def test_web_pages_are_kept_out_by_default(server):
    assert server.url.startswith("http://127.0.0.1:")
    origin = {"Origin": "https://page.example"}
    asked = server.http.options(CHAT, headers={**origin, "Access-Control-Request-Method": "POST"})
    assert "access-control-allow-origin" not in asked.headers
    simple = {**origin, "Content-Type": "text/plain"}
    assert error_of(server.http.post(CHAT, content=json.dumps(GOOD[CHAT]), headers=simple), 415)
