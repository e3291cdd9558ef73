from __future__ import annotations

import gc
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from llamaloom.errors import GrammarError
from llamaloom.grammar import Grammar, compiler, worker
from llamaloom.grammar.request import from_keywords
from tests.grammar.walks import BYTES, ByteVocabulary, matches


@pytest.fixture
def compiled(monkeypatch):
    """The sources that llguidance is asked to compile."""
    sources = []
    real = compiler.Program._compile

    def record(program):
        sources.append(program._source)
        return real(program)

    monkeypatch.setattr(compiler.Program, "_compile", record)
    return sources


def test_threads_that_start_together_compile_and_read_the_vocabulary_once(compiled):
    vocabulary, grammar = ByteVocabulary(), Grammar.regex("[a-z]{3}")
    with ThreadPoolExecutor(8) as pool:
        states = list(pool.map(grammar.start, [vocabulary] * 32))
    Grammar.json().start(vocabulary)
    assert (len(compiled), vocabulary.pieces_read) == (2, vocabulary.size)
    states[0].advance(ord("a"))
    assert [state.allowed_length(b"abc") for state in states[:2]] == [2, 3]


def test_the_cache_drops_the_grammar_that_was_used_longest_ago(compiled, monkeypatch):
    monkeypatch.setattr(compiler, "CACHED_PROGRAMS", 2)
    vocabulary = ByteVocabulary()
    for pattern in "abacab":
        Grammar.regex(pattern).start(vocabulary)
    assert compiled == [Grammar.regex(pattern).source for pattern in "abcb"]


def test_a_repeated_schema_is_not_rebuilt_but_a_changed_one_is():
    schema = {"type": "integer"}
    first = from_keywords(schema=schema)
    assert from_keywords(schema=dict(schema)) is first
    assert from_keywords(schema=list[int]) is from_keywords(schema=list[int])
    schema["type"] = "null"
    assert matches(from_keywords(schema=schema), "null") and matches(first, "1")


def test_a_slow_compilation_holds_up_no_other_grammar_and_times_out(monkeypatch):
    slow, quick = Grammar.regex("slow"), Grammar.regex("quick")
    entered, release = threading.Event(), threading.Event()
    real = compiler.Program._compile

    def stall(program):
        if program._source == slow.source:
            entered.set()
            release.wait()
        return real(program)

    monkeypatch.setattr(compiler.Program, "_compile", stall)
    vocabulary = ByteVocabulary()
    with ThreadPoolExecutor(1) as pool:
        try:
            waiting = pool.submit(slow.start, vocabulary)
            entered.wait()
            assert quick.start(vocabulary).forced() == list(b"quick")
            assert not waiting.done()
            monkeypatch.setattr(worker, "COMPILE_SECONDS", 0)
            with pytest.raises(GrammarError, match="did not compile within"):
                slow.start(ByteVocabulary())
        finally:
            release.set()
        assert waiting.result().forced() == list(b"slow")


def test_retries_after_a_timeout_start_no_second_compilation(monkeypatch):
    monkeypatch.setattr(worker, "COMPILE_SECONDS", 0)
    release, threads = threading.Event(), set(threading.enumerate())
    try:
        for _ in range(5):
            with pytest.raises(GrammarError, match="did not compile within"):
                worker.compile_once("endless", release.wait)
        (thread,) = set(threading.enumerate()) - threads
    finally:
        release.set()
    thread.join()
    monkeypatch.undo()
    assert worker.compile_once("endless", lambda: "again") == "again"


def test_neither_the_cache_nor_a_state_keeps_a_vocabulary_alive():
    vocabulary = ByteVocabulary()
    state = Grammar.regex("[ab]xyz").start(vocabulary)
    alive = weakref.ref(vocabulary)
    del vocabulary
    gc.collect()
    assert alive() is None
    state.advance(ord("a"))
    assert state.allows(ord("x")) and state.mask().sum() == 1


@pytest.mark.parametrize("text", ['start: "a" start', "start: start", 'start: "a"{1000000000}'])
def test_a_grammar_that_can_never_end_is_refused_before_any_token(text):
    with pytest.raises(GrammarError, match="cannot be"):
        Grammar.lark(text).start(BYTES)


def run_in_child(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def test_importing_loads_neither_llguidance_nor_the_engine():
    code = (
        "import sys, llamaloom.grammar.request\n"
        "print(*{'llguidance', 'llama_cpp'} & sys.modules.keys())"
    )
    assert run_in_child(code) == []


EXTREMES = """
import functools, threading
from llamaloom.errors import GrammarError
from llamaloom.grammar import Grammar
from tests.grammar.walks import BYTES

def nested(depth):
    return functools.reduce(lambda inner, _: {"items": inner}, range(depth), {})

def chain(length):
    steps = {f"s{n}": {"items": {"$ref": f"#/$defs/s{n + 1}"}} for n in range(length)}
    return {"$ref": "#/$defs/s0", "$defs": steps | {f"s{length}": {}}}

def rules(prefix, length):
    lines = [f'{prefix}{n}: "a" {prefix}{n + 1} | "b"' for n in range(length)]
    return "\\n".join([f"start: {prefix}0", *lines, f'{prefix}{length}: "a"'])

def doubling(wrap, depth):
    steps = {f"s{n}": wrap({"$ref": f"#/$defs/s{n + 1}"}) for n in range(depth)}
    return {"$ref": "#/$defs/s0", "$defs": steps | {f"s{depth}": {"type": "null"}}}

def pair(part):
    return {"prefixItems": [part, part], "items": False, "minItems": 2}

def either(n):
    return {"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]}

tagged = {"anyOf": [{"properties": {"k": {"const": n}}, "required": ["k"]} for n in range(250)]}
unions = [{"oneOf": [{"$ref": "#/$defs/tagged"}, {"type": "null"}]}] * 3000
cycle = {}
cycle["items"] = cycle
wide = {f"p{n}": {"type": "null"} for n in range(3000)}
cases = [
    (Grammar.json_schema, nested(95)),
    (Grammar.json_schema, chain(1900)),
    (Grammar.json_schema, {"properties": wide, "required": list(wide)}),
    (Grammar.lark, rules("R", 5000)),
    (Grammar.json_schema, doubling(lambda part: {"anyOf": [part, part]}, 40)),
    (Grammar.json_schema, doubling(pair, 40)),
    (Grammar.json_schema, functools.reduce(lambda part, _: pair(part), range(40), {})),
    (Grammar.json_schema, {"allOf": [either(n) for n in range(25)]}),
    (Grammar.json_schema, {"prefixItems": unions, "$defs": {"tagged": tagged}}),
    (Grammar.json_schema, {"properties": wide}),
    (Grammar.gbnf, "root ::= " + '"a"? "b"? ' * 20_000),
    (Grammar.json_schema, nested(101)),
    (Grammar.json_schema, nested(100_000)),
    (Grammar.json_schema, cycle),
    (Grammar.json_schema, chain(2100)),
    (Grammar.json_schema, {"description": "x" * 600_000}),
    (Grammar.regex, "(" * 4000 + "a" + ")" * 4000),
    (Grammar.regex, "a?b?" * 50_000),
    (Grammar.regex, "((a{1000}){1000}){1000}"),
    (Grammar.lark, "start: " + "(" * 5000 + '"a"' + ")" * 5000),
    (Grammar.lark, "start: %json " + '{"items":' * 5000 + "{}" + "}" * 5000),
]

def run():
    for make, source in cases:
        try:
            make(source).start(BYTES).mask()
            print("works")
        except GrammarError:
            print("refused")

threading.stack_size(1 << 20)
threading.Thread(target=run).start()
"""


def test_extreme_grammars_work_or_are_refused_on_a_small_stack():
    assert run_in_child(EXTREMES) == ["works"] * 5 + ["refused"] * 16
