"""How much the server takes on."""

from __future__ import annotations

from dataclasses import dataclass

from llamaloom.host import checks

MAX_NESTING = 128
# A body may be large for its images. As text or as values, the same bytes cost far more.
MAX_VALUES = 4 << 20
MAX_TOKENIZED_BYTES = 8 << 20
MAX_LOGPROBS = 20
# Text takes about 4. A prompt with more for each token of the context is not worth tokenizing.
MAX_BYTES_PER_TOKEN = 64
# For all the grammars of one request.
MAX_GRAMMAR_SECONDS = 30
# How long a load waits for busy models to give up their memory.
MAX_ROOM_SECONDS = 120
# Agents give up on a stream that is silent for minutes, as during a long prompt.
KEEP_ALIVE_SECONDS = 15.0
# A larger body is parsed on a thread, so that streams go on meanwhile.
SMALL_BODY = 64 << 10


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The server's limits. A request past one of them gets a 4xx before any model runs."""

    max_body_bytes: int = 32 << 20
    """The size of a request's body."""
    max_schema_bytes: int = 128 << 10
    """The size of one schema, tool definition or grammar."""
    max_n: int = 128
    """The choices for one prompt."""
    max_inputs: int = 2048
    """The messages, texts, documents, or prompts times `n`, in one request."""
    max_queue: int = 256
    """The requests that may wait for each model, however many choices they have."""
    stall_seconds: float = 60.0
    """How long a client may send nothing of its body, or read nothing of its answer."""
    max_stored_bytes: int = 64 << 20
    """The memory for stored responses. Past it, the least recently used are dropped."""
    max_answer_bytes: int = 32 << 20
    """The echoed prompts and the log-probabilities of one answer, at 64 bytes for each."""
    max_model_bytes: int | None = None
    """The memory for the models that the server loads. By default, most of what is available."""

    def __post_init__(self) -> None:
        for name in ("max_body_bytes", "max_schema_bytes", "max_n", "max_inputs"):
            checks.integer(name, getattr(self, name), 1)
        checks.integer("max_answer_bytes", self.max_answer_bytes, 1)
        if self.max_model_bytes is not None:
            checks.integer("max_model_bytes", self.max_model_bytes, 1)
        for name in ("max_queue", "max_stored_bytes"):
            checks.integer(name, getattr(self, name), 0)
        checks.number("stall_seconds", self.stall_seconds, 0.001)
