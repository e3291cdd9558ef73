"""Puts a job through a contestant. All contestants are driven by this same code."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count, pairwise
from queue import Empty, SimpleQueue
from random import Random
from statistics import fmean, median

from benchmarks import grading, pictures
from benchmarks.contestants.base import Contestant, Messages, Reply
from benchmarks.jobs import ChatJob, EmbedJob, Job, LatencyJob, ScoreJob

_WARM_UP = [{"role": "system", "content": "Zebra."}, {"role": "user", "content": "Count up."}]


@dataclass(frozen=True)
class Outcome:
    """`work` units were done in `seconds`. Grading is not part of that time."""

    seconds: float
    work: int
    figures: dict[str, float]
    replies: list[str] = field(default_factory=list)


def warm_up(contestant: Contestant, job: Job) -> None:
    """Page the weights in and run one-off set-up, on text that no job contains."""
    if isinstance(job, EmbedJob):
        contestant.embed(["Zebra.", "Count up."])
    elif isinstance(job, ScoreJob):
        contestant.score([("Zebra, zebra,", [" zebra again", " horse"])])
    else:
        contestant.chat(_WARM_UP, 4, None)
        if isinstance(job, ChatJob) and job.schema is not None:
            contestant.chat(_WARM_UP, 8, {"type": "boolean"})
        if isinstance(job, ChatJob) and not isinstance(job.conversations[0][0], str):
            content = [pictures.part(pictures.picture(Random(0), (256, 48)))]
            contestant.chat([{"role": "user", "content": content}], 1, None)


def drive(contestant: Contestant, job: Job) -> Outcome:
    """Do the job and time it."""
    if isinstance(job, ChatJob):
        return _chat(contestant, job)
    if isinstance(job, LatencyJob):
        return _latency(contestant, job)
    if isinstance(job, ScoreJob):
        return _score(contestant, job)
    return _embed(contestant, job)


def converse(chat: Callable[[Messages], Reply], job: ChatJob, in_flight: int) -> list[list[Reply]]:
    """Each conversation's replies. One that has had its reply rejoins the back of the queue."""
    replies: list[list[Reply]] = [[] for _ in job.conversations]
    waiting: SimpleQueue[int] = SimpleQueue()
    for index in range(len(replies)):
        waiting.put(index)

    def turn(index: int) -> None:
        messages = [] if job.system is None else [{"role": "system", "content": job.system}]
        turns, earlier = job.conversations[index], replies[index]
        for question, reply in zip(turns, earlier, strict=False):
            messages.append({"role": "user", "content": question})
            messages.append({"role": "assistant", "content": reply.text})
        earlier.append(chat([*messages, {"role": "user", "content": turns[len(earlier)]}]))

    def work() -> None:
        with suppress(Empty):
            while True:
                index = waiting.get_nowait()
                turn(index)
                if len(replies[index]) < len(job.conversations[index]):
                    waiting.put(index)

    with ThreadPoolExecutor(in_flight) as pool:
        for worker in [pool.submit(work) for _ in range(in_flight)]:
            worker.result()
    return replies


def _chat(contestant: Contestant, job: ChatJob) -> Outcome:
    started = time.perf_counter()
    talks = converse(
        lambda messages: contestant.chat(messages, job.max_tokens, job.schema),
        job,
        job.in_flight if contestant.concurrent else 1,
    )
    seconds = time.perf_counter() - started
    replies = [reply for talk in talks for reply in talk]
    texts = [reply.text for reply in replies]
    prompt = sum(reply.prompt_tokens for reply in replies)
    output = sum(reply.output_tokens for reply in replies)
    figures: dict[str, float] = {"prompt_tokens": prompt, "output_tokens": output}
    if None not in (cached := [reply.cached_tokens for reply in replies]):
        figures["computed_tokens"] = prompt + output - sum(cached)
    if job.schema is not None and job.answers is not None:
        figures |= grading.grade_records(texts, job.answers, job.schema)
        return Outcome(seconds, len(replies), figures, texts)
    if any(reply.output_tokens < job.max_tokens for reply in replies):
        raise RuntimeError(f"A reply ended before its {job.max_tokens} tokens: not the same job.")
    figures["repetition"] = grading.repetition(texts)
    return Outcome(seconds, len(replies) * job.max_tokens, figures, texts)


def _latency(contestant: Contestant, job: LatencyJob) -> Outcome:
    delivered, due = count(1), threading.Event()

    def waits(prompt: str, max_tokens: int) -> list[float]:
        times = [time.perf_counter()]
        for _ in contestant.stream([{"role": "user", "content": prompt}], max_tokens):
            times.append(time.perf_counter())
            if next(delivered) >= job.arrives_after:
                due.set()
        return [(later - earlier) * 1000 for earlier, later in pairwise(times)]

    started = time.perf_counter()
    with ThreadPoolExecutor(job.in_flight) as pool:
        futures = [pool.submit(waits, prompt, job.max_tokens) for prompt in job.prompts]
        # If the streams fail, nothing else would end the wait.
        futures[-1].add_done_callback(lambda _: due.set())
        due.wait()
        long = waits(job.long_prompt, 8)
        streams = [future.result() for future in futures]
    seconds = time.perf_counter() - started
    firsts = [stream[0] for stream in streams]
    gaps = [gap for stream in streams for gap in stream[1:]]
    figures = {
        "first_median_ms": median(firsts),
        "first_p99_ms": grading.percentile(firsts, 0.99),
        "first_long_ms": long[0],
        "gap_median_ms": median(gaps),
        "gap_p99_ms": grading.percentile(gaps, 0.99),
        "gap_max_ms": max(gaps),
    }
    return Outcome(seconds, len(streams) * job.max_tokens + 8, figures)


def _score(contestant: Contestant, job: ScoreJob) -> Outcome:
    started = time.perf_counter()
    totals = contestant.score(job.items)
    seconds = time.perf_counter() - started
    figures = {
        "accuracy": grading.choice_accuracy(totals, job.answers),
        "mean_logprob": fmean(total for row in totals for total in row),
    }
    return Outcome(seconds, len(totals), figures)


def _embed(contestant: Contestant, job: EmbedJob) -> Outcome:
    started = time.perf_counter()
    vectors = contestant.embed(job.texts)
    seconds = time.perf_counter() - started
    # Equal across contestants only if the vectors, and their order, are.
    neighbours = float((vectors[1:] * vectors[:-1]).sum(axis=1).mean())
    return Outcome(seconds, len(vectors), {"neighbour_cosine": neighbours})
