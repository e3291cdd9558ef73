"""The file names of a split GGUF: `name-00001-of-00003.gguf` and so on."""

from __future__ import annotations

import re

_SHARD = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})\.gguf", re.DOTALL)


def shard_names(name: str) -> list[str]:
    """The names of all the files of the model that `name` belongs to, in order."""
    match = _SHARD.fullmatch(name)
    if match is None or not 1 <= int(match[2]) <= int(match[3]):
        return [name]
    return [f"{match[1]}-{number:05}-of-{match[3]}.gguf" for number in range(1, int(match[3]) + 1)]


def model_stem(name: str) -> str:
    """`name` without its shard number and extension."""
    match = _SHARD.fullmatch(name)
    return match[1] if match else name[: -len(".gguf")]
