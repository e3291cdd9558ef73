"""A bounded load on a server of its own, on loopback: `python -m benchmarks.load`.

A fifth of the requests disconnect and a tenth are malformed. It exits with 1 unless every request
is answered or refused properly, no sequence or place in the queue leaks, and memory stays flat.
`--costly` runs the mix in `costly.py` instead.
"""

from __future__ import annotations

import argparse
import json
import random
import socket
import string
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException, HTTPResponse
from pathlib import Path
from typing import Any

import psutil

from benchmarks import costly
from llamaloom.host.cpus import usable_cpus
from tests.support.server_process import ServerProcess
from tests.support.tiny_models import write_model

HOST, PATH = "127.0.0.1", "/v1/chat/completions"
# Fewer places than clients, so that the queue fills.
SEQUENCES, QUEUE = 16, 40
CACHE_BYTES = 4 << 20
MOST_GROWTH_MIB = 5
PROPER = ("answered", "refused as malformed", "disconnected")
MALFORMED: tuple[bytes | dict[str, Any], ...] = (
    b'{"messages": [',
    b"\xff\xfe",
    b"[" * 5000,
    {"messages": "hello"},
    {"temperature": -1},
    {"n": 10**6},
    {"logit_bias": {"2147483648": 1}},
    {"messages": [{"role": "user", "content": "a" * 5000}]},
    {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "nothing"}}}},
)


@dataclass(frozen=True)
class Report:
    """What a load came to. `memory` is the server's resident MiB after each quarter."""

    outcomes: Counter[str]
    retries: int
    memory: list[float]
    seconds: float
    leaked: bool
    log: str

    def faults(self) -> list[str]:
        """What went wrong. The first half fills the server's caches."""
        found = [f"{n} times {what}" for what, n in self.outcomes.items() if what not in PROPER]
        if self.leaked:
            found.append("a sequence or a place in the queue leaked")
        if (growth := self.memory[-1] - self.memory[1]) > MOST_GROWTH_MIB:
            found.append(f"memory grew by {growth:.1f} MiB")
        return [*found, f"the server logged: {self.log}"] if self.log else found

    def lines(self) -> list[str]:
        """The figures."""
        return [
            *(f"{count:6,} {outcome}" for outcome, count in self.outcomes.most_common()),
            f"{self.retries:6,} retries after a 429, in {self.seconds:.1f} s",
            f"MiB after each quarter: {', '.join(f'{size:.1f}' for size in self.memory)}",
        ]


def run(requests: int, clients: int) -> Report:
    """Start a server on a tiny model, load it, and stop it."""
    with ExitStack() as stack:
        model = write_model(Path(stack.enter_context(tempfile.TemporaryDirectory()), "tiny.gguf"))
        sizes = ["--sequences", SEQUENCES, "--max-queue", QUEUE, "--cache-bytes", CACHE_BYTES]
        server = stack.enter_context(ServerProcess("-m", model, *sizes))
        pool = stack.enter_context(ThreadPoolExecutor(clients))
        process, start = psutil.Process(server.process.pid), time.monotonic()
        results: list[tuple[str, int]] = []
        memory = []
        for quarter in range(4):
            numbers = range(requests * quarter // 4, requests * (quarter + 1) // 4)
            results += pool.map(lambda number: _request(server.port, number), numbers)
            server.idle()
            memory.append(process.memory_info().rss / 2**20)
        seconds = time.monotonic() - start
        leaked = not _has_all_its_room(server)
        outcomes, retries = Counter(what for what, _ in results), sum(n for _, n in results)
        return Report(outcomes, retries, memory, seconds, leaked, server.log.partition("\n")[2])


def _request(port: int, number: int) -> tuple[str, int]:
    """How request `number` ended, and how often a full queue sent it back first."""
    rng = random.Random(number)
    question = "".join(rng.choices(string.ascii_letters, k=rng.randrange(1, 200)))
    body: dict[str, Any] = {
        "messages": [
            {"role": "system", "content": f"Rules {number % 4}. " * 10},
            {"role": "user", "content": question},
        ],
        "max_tokens": rng.randrange(1, 32),
        "n": rng.choice((1, 1, 1, 2)),
        "stream": rng.random() < 0.5,
        "stream_options": {"include_usage": True},
        "ignore_eos": True,
        "seed": number,
    }
    for retries in range(200):
        try:
            with closing(HTTPConnection(HOST, port, timeout=120)) as connection:
                if number % 10 == 0:
                    outcome = _malformed(connection, body, MALFORMED[number // 10 % len(MALFORMED)])
                elif number % 10 in (3, 7):
                    outcome = _disconnect(connection, body, rng)
                else:
                    outcome = _complete(connection, body)
        except (OSError, HTTPException, ValueError, LookupError) as error:
            return repr(error), retries
        if outcome != "queue full":
            return outcome, retries
        # Sooner than Retry-After says, to keep the pressure on.
        time.sleep(0.2)
    return "never let in", retries


def _complete(connection: HTTPConnection, body: dict[str, Any]) -> str:
    connection.request("POST", PATH, json.dumps(body).encode())
    if (response := connection.getresponse()).status != 200:
        return _refusal(response)
    data = response.read()
    if body["stream"]:
        *_, data, done = (line.removeprefix(b"data: ") for line in data.splitlines() if line)
        if done != b"[DONE]":
            return "a stream with no end"
    whole = json.loads(data)["usage"]["completion_tokens"] == body["n"] * body["max_tokens"]
    return "answered" if whole else "an answer of the wrong length"


def _malformed(
    connection: HTTPConnection, body: dict[str, Any], fault: bytes | dict[str, Any]
) -> str:
    data = fault if isinstance(fault, bytes) else json.dumps(body | fault).encode()
    connection.request("POST", PATH, data)
    outcome = _refusal(connection.getresponse())
    return "refused as malformed" if outcome == "status 400" else outcome


def _disconnect(connection: HTTPConnection, body: dict[str, Any], rng: random.Random) -> str:
    """Leave halfway through the body, while waiting, or once some text has come."""
    when = rng.choice(("sending", "waiting", "reading"))
    body = {**body, "max_tokens": 3000, "stream": body["stream"] or when == "reading"}
    data = json.dumps(body).encode()
    sent = data[: len(data) // 2] if when == "sending" else data
    connection.request("POST", PATH, sent, {"Content-Length": str(len(data))})
    if when == "waiting":
        time.sleep(rng.uniform(0, 0.3))
    elif when == "reading":
        with connection.getresponse() as response:
            if response.status != 200:
                return _refusal(response)
            for _ in range(8):
                response.readline()
    return "disconnected"


def _refusal(response: HTTPResponse) -> str:
    if response.status == 200 or not json.load(response)["error"]["message"]:
        return f"status {response.status} with no error"
    if response.status == 429 and response.getheader("retry-after"):
        return "queue full"
    return f"status {response.status}"


def _has_all_its_room(server: ServerProcess) -> bool:
    """Whether every sequence can run again, with every place in the queue taken."""
    data = json.dumps({"prompt": "a", "max_tokens": 4000, "ignore_eos": True}).encode()
    head = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n"
    with ExitStack() as stack:
        for _ in range(SEQUENCES + QUEUE):
            connection = stack.enter_context(socket.create_connection((HOST, server.port)))
            connection.sendall(head % len(data) + data)
        try:
            server.wait_for(requests_running=SEQUENCES, requests_queued=QUEUE)
        except TimeoutError:
            return False
    return True


def main() -> None:
    """Run the load and print what came of it."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--costly", type=float, nargs="?", const=80, metavar="SECONDS")
    parser.add_argument("--model", default=costly.MODEL, help='For --costly; or "tiny".')
    parser.add_argument("--threads", type=int, default=usable_cpus(), help="For --costly.")
    arguments = parser.parse_args()
    report = (
        costly.run(arguments.costly, arguments.model, arguments.threads)
        if arguments.costly
        else run(arguments.requests, arguments.clients)
    )
    print("\n".join(report.lines()))
    faults = report.faults()
    print("\n".join(f"FAULT: {fault}" for fault in faults) or "No faults.")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
