"""A grammar whose lexer wears out is compiled again while other requests go on."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import llamaloom as ll
from llamaloom.grammar.compiler import Program

# Following "!" uses up any lexer.
SOURCE = 'start: "!" /c{1000000000}/ | /a[0-9]{9}/'
WEARS, SPARES = {"logit_bias": {"!": 100}}, {"logit_bias": {"a": 100}, "seed": 1}


@pytest.fixture
def llm(tiny_paths, request):
    with ll.LLM(tiny_paths[request.param], threads=1, context_size=2048) as llm:
        yield llm


@pytest.mark.parametrize("llm", ["attention", "recurrent"], indirect=True)
@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("method", ["complete", "chat"])
def test_others_go_on_while_it_compiles(llm, monkeypatch, method, temperature):
    grammar, compiling, release = ll.Grammar.lark(SOURCE), threading.Event(), threading.Event()
    options = {"grammar": grammar, "temperature": temperature, **SPARES}
    right = getattr(llm, method)("Hi", **options).text
    compile_, rival, calls = Program._compile, grammar.start(llm.model), []

    def held(self):
        compiling.set()
        assert release.wait(60)
        return compile_(self)

    def wear(tokens, logits):
        calls.append(None)
        if len(calls) == 4:
            with pytest.raises(ll.GrammarError):
                rival.advance(ord("!"))

    monkeypatch.setattr(Program, "_compile", held)
    with ThreadPoolExecutor() as pool:
        worn = pool.submit(getattr(llm, method), "Hi", logits_processor=wear, **options)
        try:
            assert compiling.wait(60)
            other = pool.submit(llm.complete, "Ho", max_tokens=8)
            assert len(other.result(30).tokens) == 8
            assert not worn.done()
        finally:
            release.set()
        assert worn.result().text == right


@pytest.mark.parametrize("llm", ["attention"], indirect=True)
def test_a_request_that_wears_out_every_lexer_fails_and_the_engine_compiles_nothing(
    llm, monkeypatch
):
    renew, threads = Program.renew, set()

    def noted(self, worn):
        threads.add(threading.current_thread().name)
        return renew(self, worn)

    monkeypatch.setattr(Program, "renew", noted)
    grammar = ll.Grammar.lark(SOURCE)
    for _ in range(2):
        with pytest.raises(ll.GrammarError, match="cannot be followed"):
            llm.complete("Hi", grammar=grammar, **WEARS)
        assert len(llm.complete("Hi", grammar=grammar, **SPARES).text) == 10
    assert threads == {"llamaloom-renewal"}


@pytest.mark.parametrize("start", ["", "<|im_start|>"])
def test_the_quick_check_tells_a_worn_lexer_behind_a_control_token_too(tiny_models, start):
    grammar = ll.Grammar.lark(f'start: {start} ("?" /c{{1000000000}}/ | /a*/)')
    state = grammar.start(tiny_models["attention"])
    assert state._program.seems_sound(state._template)
    for token in state.forced():
        state.advance(token)
    state.joined(ord("?"))
    assert not state._program.seems_sound(state._template)
