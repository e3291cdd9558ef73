"""The jobs, as plain data. The same name and seed give every contestant the same work."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Any

from benchmarks import pictures
from benchmarks.texts import edits, prose, quiz, records

GENERATOR = "HuggingFaceTB/SmolLM2-360M-Instruct"
VIEWER = "HuggingFaceTB/SmolVLM-256M-Instruct"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


@dataclass(frozen=True, kw_only=True)
class ChatJob:
    """Conversations, each given as its user's turns, which are text or lists of parts.

    Sampling is greedy. Without a schema, end tokens are banned and every reply has `max_tokens`.
    """

    conversations: list[list[Any]]
    max_tokens: int
    in_flight: int = 1
    system: str | None = None
    schema: dict[str, Any] | None = None
    answers: list[dict[str, Any]] | None = None


@dataclass(frozen=True, kw_only=True)
class LatencyJob:
    """Streamed replies, with a long prompt arriving once `arrives_after` tokens are out."""

    prompts: list[str]
    max_tokens: int
    in_flight: int
    long_prompt: str
    arrives_after: int


@dataclass(frozen=True, kw_only=True)
class ScoreJob:
    """Contexts, each with its continuations, and the index of each right continuation."""

    items: list[tuple[str, list[str]]]
    answers: list[int]


@dataclass(frozen=True, kw_only=True)
class EmbedJob:
    """Texts to embed."""

    texts: list[str]


Job = ChatJob | LatencyJob | ScoreJob | EmbedJob


def _one_turn(prompts: list[str]) -> list[list[str]]:
    return [[prompt] for prompt in prompts]


def _single(random: Random) -> Job:
    return ChatJob(conversations=_one_turn(prose.questions(random, 1)), max_tokens=128)


def _parallel(random: Random) -> Job:
    prompts = prose.questions(random, 16)
    return ChatJob(conversations=_one_turn(prompts), max_tokens=64, in_flight=16)


def _shared_prefix(random: Random) -> Job:
    return ChatJob(
        conversations=_one_turn(prose.enquiries(random, 32)),
        system=prose.house_rules(random, 500),
        max_tokens=64,
        in_flight=16,
    )


def _extract(random: Random) -> Job:
    orders = [records.order(random) for _ in range(32)]
    return ChatJob(
        conversations=_one_turn([text for text, _ in orders]),
        answers=[fields for _, fields in orders],
        system=records.instruction(random),
        schema=records.SCHEMA,
        max_tokens=160,
        in_flight=16,
    )


def _edit(random: Random) -> Job:
    return ChatJob(conversations=_one_turn(edits.edits(random, 2)), max_tokens=150)


def _long(random: Random) -> Job:
    prompt = prose.chronicle(random, 4000) + "\n\nSummarise this chronicle."
    return ChatJob(conversations=_one_turn([prompt]), max_tokens=128)


def _conversations(random: Random) -> Job:
    openings = prose.questions(random, 12)
    return ChatJob(
        conversations=[[opening, *random.sample(prose.FOLLOW_UPS, 3)] for opening in openings],
        system=prose.house_rules(random, 200),
        max_tokens=24,
        in_flight=4,
    )


def _images(random: Random) -> Job:
    shown = [pictures.part(pictures.picture(random)) for _ in range(4)]
    asked = [{"type": "text", "text": question} for question in pictures.QUESTIONS]
    conversations = [[[picture, question]] for picture in shown for question in asked]
    return ChatJob(conversations=conversations, max_tokens=24, in_flight=8)


def _score(random: Random) -> Job:
    preamble = prose.house_rules(random, 300)
    questions = quiz.quiz(random, 20)
    return ScoreJob(
        items=[
            (f"{preamble}\n\nQuestion: {question}\nAnswer:", [f" {each}" for each in choices])
            for question, choices, _ in questions
        ],
        answers=[answer for _, _, answer in questions],
    )


def _embed(random: Random) -> Job:
    # Lengths vary around the mean, as in a real corpus.
    makers: list[Callable[[], str]] = [
        lambda: prose.sentence(random),
        lambda: prose.enquiries(random, 1)[0],
        lambda: records.order(random)[0],
        lambda: random.choice(prose.RULES),
    ]
    return EmbedJob(texts=[f"{index}. {random.choice(makers)()}" for index in range(512)])


def _embed_long(random: Random) -> Job:
    return EmbedJob(texts=[prose.chronicle(random, 240) for _ in range(96)])


def _latency(random: Random) -> Job:
    return LatencyJob(
        prompts=prose.questions(random, 8),
        max_tokens=48,
        in_flight=4,
        long_prompt=prose.chronicle(random, 1000) + "\n\nSummarise this chronicle.",
        arrives_after=64,
    )


_SERVER, _HTTP, _DEFAULTS = "llama-server", "llamaloom-http", "llama-server-defaults"
_OPENVINO = "openvino"


@dataclass(frozen=True)
class Entry:
    """How a job is made, what its rate counts, and who runs it.

    `peers` run in every round, `side` in the first few only, and `others` only when asked for.
    """

    make: Callable[[Random], Job]
    unit: str
    peers: tuple[str, ...]
    side: tuple[str, ...] = ()
    others: tuple[str, ...] = ("llamaloom-plain", "llamaloom-stock", _HTTP, _DEFAULTS, "Llama")
    subject: str = "llamaloom"
    model: str = GENERATOR

    @property
    def contestants(self) -> set[str]:
        """Everyone who can do the job."""
        return {self.subject, *self.peers, *self.side, *self.others}


JOBS = {
    "single": Entry(_single, "tokens", (_SERVER, _OPENVINO, "llamaloom-plain", "Llama")),
    "parallel": Entry(_parallel, "tokens", (_SERVER, _OPENVINO, "llamaloom-plain"), ("Llama",)),
    "shared-prefix": Entry(_shared_prefix, "tokens", (_SERVER,), (_OPENVINO,)),
    "extract": Entry(_extract, "records", (_SERVER,), (_OPENVINO,)),
    "edit": Entry(_edit, "tokens", (_SERVER, _OPENVINO, _DEFAULTS)),
    "long": Entry(_long, "tokens", (_SERVER,), (_OPENVINO,)),
    "conversations": Entry(_conversations, "tokens", (_SERVER,), (_OPENVINO,)),
    "images": Entry(
        _images,
        "tokens",
        (_SERVER,),
        others=("llamaloom-stock", _HTTP, _DEFAULTS),
        model=f"{VIEWER}:Q8_0",
    ),
    "score": Entry(_score, "questions", ("Llama",), others=()),
    "embed": Entry(
        _embed,
        "texts",
        ("onnxruntime", _SERVER, "transformers"),
        others=("llamaloom-stock", _HTTP, _DEFAULTS, "Llama"),
        model=ENCODER,
    ),
    "embed-long": Entry(_embed_long, "texts", ("onnxruntime",), others=(), model=ENCODER),
    "latency": Entry(_latency, "tokens", (_SERVER,), others=(_DEFAULTS,), subject=_HTTP),
}


def make_job(name: str, seed: int) -> Job:
    """The job of this name, with the text that `seed` selects."""
    return JOBS[name].make(Random(f"{name} {seed}"))
