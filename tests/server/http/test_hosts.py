"""The Host header. No name here is ever looked up or connected to."""

import contextlib

import pytest
from fastapi.testclient import TestClient
from hypothesis import given, settings
from hypothesis import strategies as st

import llamaloom as ll
from llamaloom.cli.commands.serve import _named
from llamaloom.server import create_app
from llamaloom.server.http.access import Access

ACCESS = Access(None, ["LLM.example.com:443", "*.corp.example"])


@pytest.mark.parametrize(
    "host",
    [
        *("localhost:8000", "LOCALHOST.", "127.0.0.1", "[::1]:8000", "[fe80::1%25eth0]", ""),
        *("my-box", "a.localhost", "box.local", "host.docker.internal:8000"),
        *("llm.example.com", "llm.example.com.:80", "a.b.corp.example"),
    ],
)
def test_names_that_no_stranger_can_have_are_allowed(host):
    assert ACCESS.allows_host(host)


@pytest.mark.parametrize(
    "host",
    [
        *("page.example", "page.example.:8000", "localhost.page.example", "127.0.0.1.page.example"),
        *("xcorp.example", "llm.example.com.page.example", "page.example@localhost", "a b", "."),
        *("page.example:80:localhost", "[page.example]", "page.example/.local", "localhost\n"),
    ],
)
def test_other_names_are_refused(host):
    assert not ACCESS.allows_host(host)
    assert Access(None, "*").allows_host(host)


@pytest.mark.parametrize(
    ("address", "options", "status"),
    [
        ("127.0.0.1", {}, 403),
        ("::1", {}, 403),
        ("::ffff:127.0.0.1", {}, 403),
        ("127.0.0.1", {"api_key": "k"}, 200),
        ("127.0.0.1", {"allowed_hosts": "*"}, 200),
        ("192.0.2.1", {}, 200),
    ],
)
def test_an_app_has_the_rule_of_serve(tiny_paths, address, options, status):
    app = create_app(also=[tiny_paths["attention"]], **options)

    async def reached_at_address(scope, receive, send):
        await app({**scope, "server": (address, 8000)}, receive, send)

    http = TestClient(reached_at_address)
    assert http.get("/health", headers={"Host": "page.example"}).status_code == status
    assert http.get("/health", headers={"Host": "localhost:8000"}).status_code == 200


def test_off_loopback_an_app_checks_only_if_asked(tiny_models):
    llm = ll.AsyncLLM(tiny_models["attention"], threads=1, context_size=256)
    with TestClient(create_app(llm), headers={"Host": "page.example"}) as http:
        assert http.get("/v1/models").status_code == 200
        guarded = TestClient(create_app(llm, allowed_hosts=[]))
        assert guarded.get("/v1/models").status_code == 200
        for method, route in (("GET", "/health"), ("POST", "/v1/messages")):
            refused = guarded.request(method, route, headers={"Host": "page.example"})
            assert (refused.status_code, "--allowed-host" in refused.text) == (403, True)
    with pytest.raises(ll.InputError, match="not a host's name"):
        create_app(llm, allowed_hosts=["https://llm.example.com/"])


def test_a_server_with_a_key_takes_any_name(server):
    assert server.http.get("/v1/models", headers={"Host": "page.example"}).status_code == 200


_PIECES = [*".:[]%*=~ \n\0é\udc80", "a", "::1", "127.0.0.1", "local", "page.example", "x" * 5000]
_TEXTS = st.lists(st.sampled_from(_PIECES), max_size=6).map("".join)


@settings(max_examples=300)
@given(_TEXTS, _TEXTS)
def test_any_text_is_judged_or_is_a_typed_error(before, after):
    assert not ACCESS.allows_host(f"{before}a.page.example")
    with contextlib.suppress(ll.InputError):
        assert Access(None, [before]).allows_host(after) in (True, False)
    with contextlib.suppress(ll.InputError):
        name, source = _named(before + after)
        assert source == before + after if name is None else name.encode() and source
