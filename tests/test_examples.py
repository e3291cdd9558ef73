from __future__ import annotations

import re
import runpy
from pathlib import Path

import pytest

import llamaloom as ll
from tests.conftest import SMOL

EXAMPLES = Path(__file__).parents[1] / "examples"
PRINTS = {
    "agent": r"count_stock\(\{'product': '(\w+)'\}\) -> There are \d+ \1 in stock\.\n.*\S",
    "extraction": r"(Order\(customer=.*quantity=\d+\)\n){3}",
    "retrieval": r"Source: Laptops are lent for four hours.*\nAnswer: \S",
    "steering": r"Free: ((?!clockwork).)*\nSteered: Once.* a clockwork dragon.{20}",
}


@pytest.mark.parametrize("name", sorted(path.stem for path in EXAMPLES.glob("*.py")))
def test_each_example_prints_what_it_promises(name, monkeypatch, capsys):
    monkeypatch.setenv("LLAMALOOM_MODEL", SMOL)
    ll.set_thread_limit(1)
    try:
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    finally:
        ll.set_thread_limit(None)
    printed = capsys.readouterr().out
    assert re.match(PRINTS[name], printed, re.DOTALL), printed
