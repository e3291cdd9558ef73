"""The real engine and server over the stand-in: how busy they keep it, and what a request costs."""

from __future__ import annotations

import asyncio
import json
import random
import socket
import statistics
import sys
import time

import numpy as np
import uvicorn

import llamaloom as ll
from benchmarks.host.device import STEP_SECONDS, model_path, standing_in
from llamaloom.server import create_app

ROUNDS, TOKENS, PREFIX = 3, 200, 6000
TOP_K = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "ignore_eos": True, "max_tokens": TOKENS}
# A client of its own process that only reads, so that it takes little of a small machine.
_CLIENT = """
import socket, sys
from selectors import DefaultSelector, EVENT_READ
port, count, body = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3].encode()
head = b"POST /v1/chat/completions HTTP/1.1\\r\\nHost: 127.0.0.1\\r\\nConnection: close\\r\\n"
head += b"Content-Type: application/json\\r\\nContent-Length: %d\\r\\n\\r\\n" % len(body)
streams = DefaultSelector()
for _ in range(count):
    stream = socket.create_connection(("127.0.0.1", port))
    stream.sendall(head + body)
    streams.register(stream, EVENT_READ)
while streams.get_map():
    for key, _ in streams.select():
        if not key.fileobj.recv(1 << 16):
            streams.unregister(key.fileobj)
"""


async def _one_stream(llm: ll.AsyncLLM, port: int) -> int:
    async for _ in llm.stream_chat("Tell me a story.", **TOP_K):
        pass
    return 1


async def _http_streams(llm: ll.AsyncLLM, port: int) -> int:
    messages = [{"role": "user", "content": "Tell me a story."}]
    body = json.dumps({"model": "any", "messages": messages, "stream": True, **TOP_K})
    client = await asyncio.create_subprocess_exec(
        sys.executable, "-c", _CLIENT, str(port), "16", body
    )
    await client.wait()
    return 16


async def _requests(llm: ll.AsyncLLM, port: int) -> int:
    await asyncio.gather(*(llm.chat(f"Tell me story {n}.", **TOP_K) for n in range(64)))
    return 64


async def busy() -> None:
    """The stand-in's share of the time from the first step to the last, in the median round."""
    loads = {
        "1 stream": _one_stream,
        "16 streams over HTTP": _http_streams,
        "64 requests in process": _requests,
    }
    with standing_in() as made:
        llm = await ll.AsyncLLM(model_path(), sequences=64, pool_size=32768)
    launches = made[0].launches
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        config = uvicorn.Config(create_app(llm), lifespan="off", http="h11", log_config=None)
        server = uvicorn.Server(config)
        serving = asyncio.ensure_future(server.serve([listener]))
        print("| Load | Busy | Between steps, 99th percentile |\n|---|---|---|")
        for name, load in loads.items():
            rounds = []
            for _ in range(ROUNDS):
                await llm.clear_cache()
                launches.clear()
                before = llm.stats().generated_tokens
                count = await load(llm, listener.getsockname()[1])
                assert llm.stats().generated_tokens - before == count * TOKENS
                gaps = np.diff(launches)
                rounds.append((STEP_SECONDS / gaps.mean(), np.percentile(gaps, 99)))
            share, gap = statistics.median_low(rounds)
            print(f"| {name} | {share:.1%} | {gap * 1000:.1f} ms |")
        server.should_exit = True
        await serving
    await llm.close()


async def admission() -> None:
    """The whole process's CPU time for each request of a wave behind one cached prefix."""
    draw = random.Random(0)

    def tokens(count: int) -> list[int]:
        return [draw.randrange(256, 20_000) for _ in range(count)]

    prefix, options = tokens(PREFIX), {**TOP_K, "max_tokens": 4}
    with standing_in():
        llm = await ll.AsyncLLM(model_path(), sequences=192, pool_size=32768, dispatch=0.05)
    print("| In flight | CPU time for a request |\n|---|---|")
    for count in (19, 190):
        rounds = []
        for _ in range(ROUNDS):
            await llm.clear_cache()
            await llm.complete(prefix, **options)
            # Each prompt has ints of its own, as one that was parsed or tokenized has.
            prompts = [np.array(prefix + tokens(8)).tolist() for _ in range(count)]
            start = time.process_time()
            results = await asyncio.gather(*(llm.complete(each, **options) for each in prompts))
            rounds.append((time.process_time() - start) / count)
            assert all(result.usage.cached_tokens >= PREFIX for result in results)
        print(f"| {count} | {statistics.median(rounds) * 1000:.2f} ms |")
    await llm.close()
