"""Many callers on one encoder, and its life from open to close."""

import asyncio
import gc
import itertools
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from numpy.testing import assert_allclose

import llamaloom as ll
from llamaloom.engine.cpu.threads import Claim
from llamaloom.native.encoder import NativeEncoder

CORPUS = [f"text number {n}" for n in range(500)]


async def queued(embedder, count):
    """Wait until `count` calls are behind the batch that the gate holds."""
    while embedder._inner._engine._inbox.qsize() < count:
        await asyncio.sleep(0.001)


def behind_a_held_batch(path, gate, first, then):
    async def scenario():
        async with ll.AsyncEmbedder(path, threads=1) as embedder:
            task = asyncio.create_task(embedder.embed(first))
            await asyncio.to_thread(gate.entered.wait)
            return await then(embedder, task)

    return asyncio.run(scenario())


def test_concurrent_callers_share_a_batch_and_get_their_own_vectors(files, gate):
    async def then(embedder, first):
        calls = asyncio.gather(*(embedder.embed(text) for text in CORPUS[:10]))
        await queued(embedder, 10)
        gate.opened.set()
        vectors = await calls
        assert embedder.stats().steps == 2
        assert_allclose(vectors, await embedder.embed(CORPUS[:10]), atol=3e-3)

    behind_a_held_batch(files["encoder"], gate, ["first"], then)


@pytest.mark.usefixtures("cpu_sizes")
def test_a_query_does_not_wait_for_another_callers_corpus(files, gate):
    async def then(embedder, corpus):
        query = asyncio.create_task(embedder.embed([[7] * 250]))
        await queued(embedder, 1)
        gate.opened.set()
        await asyncio.gather(query, corpus)

    behind_a_held_batch(files["encoder"], gate, CORPUS, then)
    assert gate.batches.index([[7] * 250]) <= 2 < 30 < len(gate.batches)


@pytest.mark.parametrize(("name", "texts"), [("encoder", CORPUS), ("decoder", ["x" * 1000])])
def test_a_cancelled_call_stops_within_one_batch(files, gate, name, texts):
    async def then(embedder, task):
        task.cancel()
        await asyncio.wait([task])
        gate.opened.set()
        await embedder.embed("next")
        assert embedder.stats().steps == 2

    behind_a_held_batch(files[name], gate, texts, then)


@pytest.mark.cpu
def test_full_batches_run_side_by_side_and_a_lone_one_gets_every_thread(files, gate):
    gate.opened.set()
    with ll.Embedder(files["encoder"], threads=2) as embedder:
        alone = embedder.embed(CORPUS[:3])
        assert (gate.threads, len(gate.encoders)) == ([2], 1)
        assert_allclose(embedder.embed(CORPUS[:100])[:3], alone, atol=3e-3)
        assert (gate.threads[1:7], len(gate.encoders)) == ([1] * 6, 2)


@pytest.mark.cpu
def test_a_slow_lane_holds_up_no_other(files, monkeypatch):
    compute, calls, others_done = NativeEncoder.compute, itertools.count(), threading.Event()

    def first_is_slow(encoder, pieces, threads):
        number = next(calls)
        if number == 9:
            others_done.set()
        assert number or others_done.wait(30)
        return compute(encoder, pieces, threads)

    monkeypatch.setattr(NativeEncoder, "compute", first_is_slow)
    with ll.Embedder(files["encoder"], threads=2) as embedder:
        vectors = embedder.embed([[7 + n] * 256 for n in range(10)])
        assert embedder.stats().steps == 10
        assert_allclose(vectors[3], embedder.embed([[10] * 256])[0], atol=3e-3)


@pytest.mark.cpu
def test_busy_lanes_give_way_to_another_user_of_the_threads(files, gate):
    ll.set_thread_limit(2)
    try:
        with ll.Embedder(files["encoder"], threads=2) as embedder, ThreadPoolExecutor(2) as pool:
            corpus, claim = pool.submit(embedder.embed, CORPUS), Claim(2)
            gate.entered.wait()

            def batches_before_my_turn():
                with claim.batch():
                    claim.rest()
                    return len(gate.batches)

            turn = pool.submit(batches_before_my_turn)
            while not claim._budget._turns:
                gate.opened.wait(0.001)
            gate.opened.set()
            assert turn.result() <= 3
            assert len(corpus.result()) == len(CORPUS) and len(gate.batches) > 30
    finally:
        ll.set_thread_limit(None)


def test_closing_the_model_fails_the_calls_in_progress(files, gate):
    model = ll.Model(files["encoder"])
    embedder = ll.Embedder(model, threads=1)
    with ThreadPoolExecutor(2) as pool:
        call = pool.submit(embedder.embed, CORPUS)
        gate.entered.wait()
        closing = pool.submit(model.close)
        while not embedder._engine._closing:
            gate.opened.wait(0.001)
        gate.opened.set()
        closing.result()
        assert isinstance(call.exception(), ll.ClosedError)
    assert embedder.closed and len(gate.batches) == 1
    with pytest.raises(ll.ClosedError):
        embedder.embed("a")


def test_only_a_model_that_it_opened_closes_with_it(files):
    with ll.Embedder(files["encoder"]) as own, ll.Embedder(own.model) as guest:
        guest.close()
        assert not own.model.closed
    assert own.model.closed


def test_a_forgotten_embedder_ends_its_threads(files):
    before = set(threading.enumerate())
    embedder = ll.Embedder(files["encoder"], threads=1)
    embedder.embed("a")
    started = set(threading.enumerate()) - before
    with pytest.raises(ll.StateError, match="spawn"):
        pickle.dumps(embedder)
    del embedder
    gc.collect()
    for thread in started:
        thread.join(30)
    assert started and not any(thread.is_alive() for thread in started)


def test_the_async_reranker_equals_the_sync_one(files):
    async def rerank():
        async with await ll.AsyncReranker.open(files["cross-encoder"], threads=1) as reranker:
            return await reranker.rerank("q", CORPUS[:5])

    with ll.Reranker(files["cross-encoder"], threads=1) as reranker:
        assert asyncio.run(rerank()) == reranker.rerank("q", CORPUS[:5])


SCRIPT = """
import os, sys, threading, warnings
import llamaloom as ll
warnings.simplefilter("ignore", DeprecationWarning)
embedder = ll.Embedder(sys.argv[1], threads=1)
if hasattr(os, "fork"):
    if not (child := os.fork()):
        try:
            embedder.embed("a")
        except ll.StateError as error:
            os._exit("spawn" not in str(error))
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
def work():
    try:
        embedder.embed(["x" * 200] * 5000)
    except ll.ClosedError:
        pass
threading.Thread(target=work, daemon=True).start()
while not embedder.stats().steps:
    threading.Event().wait(0.01)
"""


def test_a_fork_is_refused_and_an_exit_in_mid_call_is_clean(files):
    done = subprocess.run([sys.executable, "-c", SCRIPT, files["encoder"]], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
