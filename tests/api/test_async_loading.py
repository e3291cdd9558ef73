import asyncio
import threading

import pytest

import llamaloom as ll


class Held:
    """An `on_progress` that holds each load at its first report."""

    def __init__(self):
        self.begun, self.go, self.finished = threading.Event(), threading.Event(), 0

    def __call__(self, progress):
        self.begun.set()
        assert self.go.wait(60)
        self.finished += progress.fraction == 1

    async def tasks(self, llm, count):
        tasks = [asyncio.ensure_future(llm) for _ in range(count)]
        await asyncio.to_thread(self.begun.wait, 60)
        return tasks


@pytest.mark.parametrize("cancel_first", [False, True])
def test_tasks_that_await_one_llm_load_it_once(tiny_paths, cancel_first):
    async def main():
        llm = ll.AsyncLLM(tiny_paths["attention"], on_progress=held, threads=1)
        tasks = await held.tasks(llm, 3)
        if cancel_first:
            tasks[0].cancel()
            await asyncio.wait([tasks.pop(0)])
        held.go.set()
        assert all(opened is llm for opened in await asyncio.gather(*tasks))
        assert (await llm.complete("a", max_tokens=1)).tokens
        await llm.close()

    held = Held()
    asyncio.run(main())
    assert held.finished == 1


@pytest.mark.parametrize("reports", [True, False])
def test_close_during_the_load_closes(tiny_paths, tiny_models, reports):
    async def main():
        source = (tiny_paths if reports else tiny_models)["attention"]
        llm = ll.AsyncLLM(source, on_progress=held, on_close=lambda: closes.append(1))
        tasks = [asyncio.ensure_future(llm) for _ in range(2)]
        closing = asyncio.ensure_future(llm.close())
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        held.go.set()
        await closing
        assert llm.closed
        return await asyncio.gather(*tasks, return_exceptions=True)

    held, closes = Held(), []
    assert [type(error) for error in asyncio.run(main())] == [ll.ClosedError] * 2
    assert len(closes) == (0 if reports else 1)


def test_a_failed_load_reaches_every_task_and_can_be_tried_again(tiny_paths, tmp_path):
    async def main():
        llm = ll.AsyncLLM(path := tmp_path / "late.gguf")
        errors = await asyncio.gather(llm, llm.__aenter__(), return_exceptions=True)
        assert [type(error) for error in errors] == [ll.ModelError] * 2
        path.write_bytes(tiny_paths["attention"].read_bytes())
        async with llm:
            assert not llm.closed

    asyncio.run(main())
