"""Keeps the tokenizer from overflowing its stack.

Some pre-tokenizers use std::regex, which recurses once for each character of a match.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from llamaloom.errors import InputError, InsufficientMemoryError

MAX_RUN = 500_000
_SAFE_RUN = 100
_STACK_PER_CHARACTER = 4096
_MIB = 1 << 20
# No pre-tokenizer matches across the end of a word that a space or a line break follows.
_BREAK = re.compile(r"\S |\w\n")

_T = TypeVar("_T")
_lock = threading.Lock()


def with_stack_for(text: str, tokenize: Callable[[], _T]) -> _T:
    """Call `tokenize` on a stack that is deep enough for `text`."""
    run = len(text) if len(text) <= _SAFE_RUN else max(map(len, _BREAK.split(text)))
    if run <= _SAFE_RUN:
        return tokenize()
    if run > MAX_RUN:
        raise InputError(
            f"The text has a run of {run:,} characters with no break between words; "
            f"the tokenizer's limit is {MAX_RUN:,}. Split the text."
        )
    result: Future[_T] = Future()

    def work() -> None:
        try:
            result.set_result(tokenize())
        except BaseException as error:
            result.set_exception(error)

    size = (run * _STACK_PER_CHARACTER // _MIB + 8) * _MIB
    with _lock:
        previous = threading.stack_size()
        try:
            threading.stack_size(size)
            threading.Thread(target=work, name="llamaloom-tokenizer").start()
        except (RuntimeError, ValueError) as error:
            raise InsufficientMemoryError(
                f"A run of {run:,} characters with no break between words needs a stack of "
                f"{size // _MIB:,} MiB to tokenize, which the system refused. Split the text."
            ) from error
        finally:
            threading.stack_size(previous)
    return result.result()
