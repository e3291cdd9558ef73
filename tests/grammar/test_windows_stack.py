import threading

from llamaloom import Grammar
from tests.grammar.walks import BYTES


def test_a_grammar_compiles_where_a_stack_must_be_under_256_mib(monkeypatch):
    asked, stack_size = [], threading.stack_size

    def as_on_windows(size=0):
        asked.append(size)
        if size >= 256 << 20:
            raise ValueError(f"size not valid: {size} bytes")
        return stack_size(size)

    monkeypatch.setattr(threading, "stack_size", as_on_windows)
    assert not Grammar.regex("only on Windows").start(BYTES).complete
    assert max(asked) > 200 << 20
