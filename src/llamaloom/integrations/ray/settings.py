"""The arguments of the Ray Serve application."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from llamaloom.api.llm.llm import MAX_SEQUENCES, LLMOptions
from llamaloom.api.options import check_keywords
from llamaloom.errors import InputError
from llamaloom.host import checks
from llamaloom.integrations.ray.resources import portable
from llamaloom.server import Limits


class Settings(BaseModel):
    """Numbers may be text, as they are on the command line of `serve run`."""

    model_config = ConfigDict(extra="forbid", frozen=True, protected_namespaces=())

    model: str | None = None
    embedding_model: str | None = None
    rerank_model: str | None = None
    model_name: str | None = None
    api_key: str | None = Field(None, pattern=r"\S", repr=False)
    cors_origins: str | list[str] = []
    allowed_hosts: str | list[str] | None = None
    limits: Limits = Limits()
    options: dict[str, Any] = {}
    replicas: int = Field(1, ge=1)
    max_replicas: int | None = None
    cpus: int | None = Field(None, ge=1)
    gpus: float | None = Field(None, ge=0)
    imbalance: int | None = Field(None, ge=1)

    @field_validator("model", "embedding_model", "rerank_model", mode="before")
    @classmethod
    def _portable(cls, source: Any) -> str | None:
        return None if source is None else portable(source)

    @property
    def sequences(self) -> int:
        """The most requests that one replica computes at once."""
        return checks.integer("sequences", self.options.get("sequences", 16), 1, MAX_SEQUENCES)


def read_settings(args: Any) -> Settings:
    """Check `args` where the application is built, so that no replica starts in vain."""
    if not isinstance(args, Mapping):
        raise InputError(f'build_app takes a dict such as {{"model": SOURCE}}, not {args!r:.80}.')
    try:
        settings = Settings.model_validate({"api_key": _key_in_environment(), **args})
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(
            f"{'.'.join(map(str, first['loc']))}: {first['msg'].rstrip('.')}. "
            f"build_app takes {', '.join(Settings.model_fields)}."
        ) from None
    if not (settings.model or settings.embedding_model or settings.rerank_model):
        raise InputError("There is nothing to serve. Pass model, embedding_model or rerank_model.")
    if settings.max_replicas is not None:
        checks.integer("max_replicas", settings.max_replicas, settings.replicas)
    options = check_keywords(settings.options, LLMOptions)
    for name in ("draft", "projector"):
        if isinstance(options.get(name), str | os.PathLike):
            options[name] = portable(options[name])
    return settings.model_copy(update={"options": options})


def _key_in_environment() -> str | None:
    return os.environ.get("LLAMALOOM_API_KEY") or None
