"""Keeps the tokenizer from overflowing its stack.

Some pre-tokenizers use std::regex, which recurses once for each character of a match.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Callable
from typing import TypeVar

from llamaloom.errors import InputError, InsufficientMemoryError
from llamaloom.host.interrupts import held_interrupts
from llamaloom.host.promise import Promise

MAX_RUN = 500_000
_SAFE_LENGTH = 256
# Built with GCC for x86-64, llama.cpp takes 323 bytes a character in every such pre-tokenizer.
_STACK_PER_CHARACTER = 1024
_MIB = 1 << 20
# A match ends with its word, except in EXAONE's pre-tokenizer, where it ends with its phrase.
_WORD_END = re.compile(r"\S |\w\n")
_PHRASE_END = re.compile(r"[!-@] |\w\n")

_T = TypeVar("_T")
_lock = threading.Lock()


def with_stack_for(text: str, tokenize: Callable[[], _T]) -> _T:
    """Call `tokenize` on a stack that is deep enough for `text`."""
    if len(text) <= _SAFE_LENGTH or (phrase := _longest(text, _PHRASE_END)) <= _SAFE_LENGTH:
        return tokenize()
    if (run := _longest(text, _WORD_END)) > MAX_RUN:
        raise InputError(
            f"The text has a run of {run:,} characters with no break between words; "
            f"the tokenizer's limit is {MAX_RUN:,}.",
            remedy="Split the text.",
        )
    result: Promise[_T] = Promise()
    thread = threading.Thread(target=result.fulfil, args=[tokenize], name="llamaloom-tokenizer")
    # This is address space: only the pages that a match reaches take memory.
    size = (max(run, phrase // 2) * _STACK_PER_CHARACTER // _MIB + 8) * _MIB
    try:
        start_with_stack(thread, size)
    except (RuntimeError, ValueError) as error:
        raise InsufficientMemoryError(
            f"A phrase of {phrase:,} characters needs a stack of {size // _MIB:,} MiB to "
            "tokenize, which the system refused.",
            remedy="Split the text.",
        ) from error
    return result.result()


def start_with_stack(thread: threading.Thread, size: int) -> None:
    """Start `thread` with a stack of `size` bytes. The setting is global, hence one lock."""
    with held_interrupts(), _lock:
        previous = threading.stack_size(size)
        try:
            thread.start()
        finally:
            threading.stack_size(previous)


def _longest(text: str, end: re.Pattern[str]) -> int:
    longest = start = 0
    for match in end.finditer(text):
        longest, start = max(longest, match.start() - start), match.end()
    return max(longest, len(text) - start)
