from __future__ import annotations

import re
import runpy
from pathlib import Path

import pytest

import llamaloom as ll
from tests.conftest import SMOL
from tests.support.tiny_models import BOS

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


def test_steering_starts_with_bos_on_a_model_that_expects_it(tiny_paths, monkeypatch):
    fed, feed = [], ll.Sequence.feed
    monkeypatch.setattr(ll.Sequence, "feed", lambda seq, new: (fed.extend(new), feed(seq, new)))
    monkeypatch.setenv("LLAMALOOM_MODEL", str(tiny_paths["attention"]))
    runpy.run_path(str(EXAMPLES / "steering.py"), run_name="__main__")
    assert fed[0] == BOS and fed.count(BOS) == 1
