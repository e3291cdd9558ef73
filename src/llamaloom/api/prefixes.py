"""Takes state out of an `LLM`'s prefix cache and puts it back, so that it outlives the process."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, BinaryIO

from llamaloom.api.drivers.flow import Blocking, Flow
from llamaloom.api.runtime import Runtime
from llamaloom.engine.kv import statefile
from llamaloom.engine.kv.tape import Key, Tape


def export_prefix(
    runtime: Runtime, tokens: list[int], options: Mapping[str, Any], file: BinaryIO
) -> Flow[None]:
    """Write the cached state of the longest prefix of `tokens`, as a state file.

    `options` may have the `lora` and the `cache_salt` that it was computed with.
    """
    key: Key = yield Blocking(lambda: runtime.key(options))
    tape = yield runtime.engine.call(lambda: runtime.batcher.admission.export(Tape(tokens, key)))
    yield Blocking(lambda: statefile.dump(file, tape, runtime.identity(key)))


def import_prefix(
    runtime: Runtime, options: Mapping[str, Any], file: BinaryIO, name: str
) -> Flow[None]:
    """Undo `export_prefix`, reading `file` from its position to its end."""
    key: Key = yield Blocking(lambda: runtime.key(options))
    tape: Tape = yield Blocking(lambda: statefile.parse(file, name, runtime.identity(key)))
    tape.key, tape.awaited = key, True
    yield runtime.engine.call(lambda: runtime.batcher.cache.publish(tape))
