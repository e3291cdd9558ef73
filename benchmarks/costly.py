"""Plain requests, alone and then beside clients that send small requests of great cost.

`python -m benchmarks.load --costly` runs it, on a server of its own under a cap on its memory.
"""

from __future__ import annotations

import itertools
import json
import statistics
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import psutil

from tests.support.server_process import ServerProcess
from tests.support.tiny_encoders import write_bert
from tests.support.tiny_models import CHATML, write_model

HOST, CHAT, TEXT = "127.0.0.1", "/v1/chat/completions", "/v1/completions"
# On a tiny model a batch saves nothing, so each row beside a request adds its whole cost.
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEMORY_CAP = 3 << 30
MOST_SLOWDOWN = 3
MOST_REFUSAL_SECONDS = 1
MOST_GROWTH = 1.1
# Like Mistral's, it ends every turn with a variable that a client can set.
TEMPLATE = CHATML.replace("{% endfor %}", "{{ turn_end }}{% endfor %}")
HELLO = [{"role": "user", "content": "Hello"}]


@dataclass(frozen=True)
class Costly:
    """`clients` each send it again, a second after an answer or after they have left.

    `refusal` is what the error must say, where it must be refused.
    """

    name: str
    path: str
    body: Callable[[int], dict[str, Any]]
    clients: int = 1
    refusal: str | None = None
    patience: float = 5
    headers: dict[str, str] = field(default_factory=dict)


def patterns(number: int, *counts: int) -> dict[str, Any]:
    """A chat with a schema that no other number gives. Its parts describe the same object."""
    parts = [
        {"patternProperties": {f"^k{number}_{part}_{i}_[a-z]+$": {} for i in range(count)}}
        for part, count in enumerate(counts)
    ]
    schema = {"type": "object", "allOf": parts}
    shape = {"type": "json_schema", "json_schema": {"schema": schema}}
    return {"messages": HELLO, "max_tokens": 4, "response_format": shape}


def _repeated(_: int) -> dict[str, Any]:
    turns = [{"role": ("user", "assistant")[i % 2], "content": "a"} for i in range(1001)]
    return {"messages": turns, "chat_template_kwargs": {"turn_end": "x " * 4000}}


def _ranking(_: int) -> dict[str, Any]:
    documents = [f"Document {index}" for index in range(50)]
    return {"query": "a query " * 12_500, "documents": documents, "truncate": True}


def _echo(_: int) -> dict[str, Any]:
    return {"prompt": "Say it all again. " * 110, "echo": True, "logprobs": 20, "n": 128}


def _choices(number: int) -> dict[str, Any]:
    prompts = [f"Story {number}.{index}:" for index in range(3)]
    return {"prompt": prompts, "n": 128, "max_tokens": 64, "ignore_eos": True}


MIX = (
    Costly("a variable that the template repeats", CHAT, _repeated, refusal="the limit"),
    Costly("300 patternProperties", CHAT, lambda n: patterns(n, 300), 6, "the limit is 128"),
    Costly("schemas that time out", CHAT, lambda n: patterns(n, *[120] * 6), 12, patience=15),
    Costly("a long query, whose client leaves", "/v1/rerank", _ranking, patience=0.05),
    Costly("384 choices", TEXT, _choices, patience=15),
    Costly("an echo with log-probabilities", TEXT, _echo, refusal="the limit is 33,554,432"),
    Costly(
        "a foreign Host", TEXT, _choices, refusal="--allowed-host", headers={"Host": "a.example"}
    ),
)


@dataclass(frozen=True)
class Report:
    """Seconds of plain requests and of refusals; the most threads and MiB in each quarter."""

    alone: list[float]
    beside: list[float]
    outcomes: Counter[tuple[str, str]]
    refusals: list[float]
    threads: list[int]
    memory: list[float]
    log: str

    @property
    def slowdown(self) -> float:
        """Of the median plain request."""
        return statistics.median(self.beside) / statistics.median(self.alone)

    def wrong_answers(self) -> list[str]:
        """The faults that do not depend on the machine's speed."""
        found = [f"{name}: {what}" for name, what in self.outcomes if what.startswith("wrong")]
        return [*found, f"the server logged: {self.log}"] if self.log else found

    def faults(self) -> list[str]:
        """What went wrong. The first half fills the server's caches and starts its threads."""
        found = self.wrong_answers()
        if self.slowdown > MOST_SLOWDOWN:
            found.append(f"a plain request took {self.slowdown:.1f} times as long")
        if max(self.refusals) > MOST_REFUSAL_SECONDS:
            found.append(f"a refusal took {max(self.refusals):.1f} s")
        for what, levels in (("threads", self.threads), ("memory", self.memory)):
            if levels[-1] > max(levels[:2]) * MOST_GROWTH + 2:
                found.append(f"{what} kept growing")
        return found

    def lines(self) -> list[str]:
        """The figures."""
        return [
            *(
                f"{count:6,} {name}: {what}"
                for (name, what), count in sorted(self.outcomes.items())
            ),
            f"Plain, alone: {_spread(self.alone)}",
            f"Plain, beside them: {_spread(self.beside)}; {self.slowdown:.2f} times as long",
            f"Refusals: {_spread(self.refusals)}",
            f"Most threads in each quarter: {', '.join(map(str, self.threads))}",
            f"Most MiB in each quarter: {', '.join(f'{size:.0f}' for size in self.memory)}",
        ]


def run(seconds: float, model: str = "tiny", threads: int = 1) -> Report:
    """Start a server, by default on a tiny model, send it the mix for `seconds`, and stop it."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "template").write_text(TEMPLATE)
        source = write_model(folder / "tiny.gguf") if model == "tiny" else model
        arguments = ["-m", source, "--threads", threads]
        arguments += ["--rerank-model", write_bert(folder / "rank.gguf", pooling=None, labels=1)]
        arguments += ["--chat-template", folder / "template", "--cache-bytes", 4 << 20]
        server = stack.enter_context(ServerProcess(*arguments))
        process = psutil.Process(server.process.pid)
        if hasattr(process, "rlimit"):
            process.rlimit(psutil.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
        numbers, over = itertools.count(), threading.Event()
        alone = _plain_for(seconds / 8, server.port, numbers.__next__, process)[0]
        outcomes: list[tuple[Costly, str, float]] = []

        def client(costly: Costly) -> None:
            while not over.is_set():
                outcomes.append((costly, *_send(server.port, costly, next(numbers))))
                over.wait(1)

        senders = [costly for costly in MIX for _ in range(costly.clients)]
        pool = stack.enter_context(ThreadPoolExecutor(len(senders)))
        clients = [pool.submit(client, costly) for costly in senders]
        try:
            quarters = [
                _plain_for(seconds / 4, server.port, numbers.__next__, process) for _ in range(4)
            ]
        finally:
            over.set()
            ended, log = list(outcomes), server.log.partition("\n")[2]
            server.process.kill()
        for one in clients:
            one.result()
        return Report(
            alone,
            [taken for times, _, _ in quarters for taken in times],
            Counter((costly.name, what) for costly, what, _ in ended),
            [taken for costly, _, taken in ended if costly.refusal],
            [most for _, most, _ in quarters],
            [most for _, _, most in quarters],
            log,
        )


def _plain_for(
    seconds: float, port: int, number: Callable[[], int], process: psutil.Process
) -> tuple[list[float], int, float]:
    """The seconds of each plain request, and the most threads and MiB seen between them."""
    plain = Costly("plain", CHAT, _question, patience=120)
    times, threads, memory, end = [], 0, 0.0, time.monotonic() + seconds
    while not times or time.monotonic() < end:
        outcome, taken = _send(port, plain, number())
        if outcome != "answered":
            raise RuntimeError(f"A plain request failed: {outcome}")
        times.append(taken)
        threads = max(threads, process.num_threads())
        memory = max(memory, process.memory_info().rss / 2**20)
        time.sleep(0.05)
    return times, threads, memory


def _question(number: int) -> dict[str, Any]:
    messages = [{"role": "user", "content": f"Tell me about the number {number}."}]
    return {"messages": messages, "max_tokens": 32, "ignore_eos": True, "seed": number}


def _send(port: int, costly: Costly, number: int) -> tuple[str, float]:
    data = json.dumps(costly.body(number)).encode()
    start = time.monotonic()
    try:
        with closing(HTTPConnection(HOST, port, timeout=costly.patience)) as connection:
            connection.request("POST", costly.path, data, costly.headers)
            response = connection.getresponse()
            status, text = response.status, response.read().decode()
    except TimeoutError:
        return "wrong: no refusal" if costly.refusal else "left", costly.patience
    except OSError as error:
        return f"wrong: {error!r}", 0
    if status == 200 and not costly.refusal:
        outcome = "answered"
    elif 400 <= status < 500 and (costly.refusal or "10 seconds") in text:
        outcome = f"refused with {status}"
    else:
        outcome = f"wrong: {status} {text:.200}"
    return outcome, time.monotonic() - start


def _spread(seconds: list[float]) -> str:
    ordered = sorted(seconds)
    middle, late, worst = (1000 * ordered[int(at * (len(ordered) - 1))] for at in (0.5, 0.95, 1))
    return f"{len(ordered)} at a median of {middle:.0f} ms, 95% in {late:.0f}, all in {worst:.0f}"
