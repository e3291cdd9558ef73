"""The small files that describe a model that is to be imported."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llamaloom.errors import Error, ModelError
from llamaloom.models.header import describe_foreign

USE_A_GGUF = "Use a GGUF of this model."
USE_ANOTHER = "Choose another model."
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_DESCRIBES = re.compile(
    r"(config|generation_config|tokenizer|tokenizer_config|special_tokens_map|chat_template"
    r"|modules|sentence_bert_config|config_sentence_transformers|[0-9]+_Pooling/config"
    r"|(pre)?processor_config|[0-9]+_LogitScore/config"
    r"|model\.safetensors\.index)\.json|(chat_template|additional_chat_templates/[^/]+)\.jinja"
)


def describing_files(names: Collection[str]) -> list[str]:
    """Those of a repository's files that an import reads, apart from the weights."""
    index = f"{_weights_name(names)}.index.json"
    return sorted(name for name in names if _DESCRIBES.fullmatch(name) or name == index)


def has_weights(names: Collection[str]) -> bool:
    """Whether there is anything to import among `names`."""
    loose = {name for name in names if name.endswith(".safetensors") and "/" not in name}
    return bool(_weights_name(names) or loose - {"adapter_model.safetensors"})


def _weights_name(names: Collection[str]) -> str | None:
    return next((n for n in _WEIGHTS if n in names or f"{n}.index.json" in names), None)


@dataclass(frozen=True)
class Checkpoint:
    """A model's describing files, by their names in its repository or folder."""

    name: str
    files: Mapping[str, Path]

    def text(self, file: str) -> str:
        """The text of a file, in any encoding of Unicode that an editor may have saved."""
        data = self.files[file].read_bytes()
        try:
            return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
        except UnicodeDecodeError:
            raise ModelError(
                f"{file} of {self.name} is not UTF-8.", remedy="Save it as UTF-8."
            ) from None

    def json(self, file: str, *, required: bool = False) -> Any:
        """The value in a JSON file; `{}` for an optional file that is absent."""
        if file not in self.files:
            if required:
                raise self.refusal(f"it has no {file}")
            return {}
        text = self.text(file)
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            cause = f"is not valid JSON: {error}."
            if not text.lstrip().startswith(("{", "[")):
                cause = describe_foreign(text[:512].encode(), "JSON")
            raise ModelError(f"{file} of {self.name} {cause}") from None

    def weight_files(self, names: Collection[str]) -> list[str]:
        """Those of the repository's `names` that hold the weights."""
        whole = _weights_name(names)
        if whole is None:
            raise self.refusal("it has neither model.safetensors nor model.safetensors.index.json")
        if whole in names:
            return [whole]
        with self.reading(index := f"{whole}.index.json"):
            shards = sorted(set(self.json(index)["weight_map"].values()))
        missing = [str(shard) for shard in shards if shard not in names]
        if missing:
            raise ModelError(
                f"{self.name} lacks {len(missing)} of the {len(shards)} shards that its index "
                f"lists: {', '.join(missing[:5])}.",
                remedy="Download them.",
            )
        return shards

    def indexed_tensors(self, names: Collection[str]) -> list[str]:
        """The tensors that the index of sharded weights lists; none if they are not sharded."""
        with self.reading(index := f"{_weights_name(names)}.index.json"):
            return list(self.json(index).get("weight_map", ()))

    def refusal(self, cause: str, remedy: str = "Repair it, or download it again.") -> ModelError:
        """The error for a model that the importer would have to guess about."""
        return ModelError(f"{self.name} cannot be imported: {cause}.", remedy=remedy)

    @contextmanager
    def reading(self, what: str) -> Iterator[None]:
        """Report JSON of an unexpected shape, met inside the block, as a fault of `what`."""
        try:
            yield
        except Error:
            raise
        except KeyError as error:
            raise self.refusal(f"{what} has no {error}") from error
        except (TypeError, ValueError, AttributeError, IndexError, ArithmeticError) as error:
            raise self.refusal(f"{what} is malformed ({error})") from error
