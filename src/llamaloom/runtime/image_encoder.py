"""The thread that encodes an LLM's images, and the embeddings that it keeps."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Hashable, Sequence
from queue import SimpleQueue
from typing import NamedTuple

from llamaloom.engine.cpu.threads import Claim, await_work
from llamaloom.engine.worker import Worker
from llamaloom.errors import ClosedError, InsufficientMemoryError
from llamaloom.host.images import ImageFile
from llamaloom.host.interrupts import held_interrupts
from llamaloom.host.promise import Promise
from llamaloom.native.base_context import Floats
from llamaloom.native.projector import Layout, Place, Projector
from llamaloom.stats import Stats


class Order(NamedTuple):
    """An image of so many `chunks`, to encode for as long as it is `wanted`.

    `offset` is that of `Projector.encode`.
    """

    key: Hashable
    image: ImageFile
    offset: int
    chunks: int
    wanted: Callable[[], bool]


class ImageEncoder(Worker):
    """Encodes one image at a time, so that requests which share one find it done.

    It closes `projector` when it ends. The latest embeddings are kept, up to `cache_bytes`.
    On the CPU, other work gets as much time between two chunks as the first took. If an image does
    not fit on the GPU, `on_cpu` gives the projector for it and for all later ones.
    """

    def __init__(
        self, projector: Projector, on_cpu: Callable[[], Projector], cache_bytes: int, stats: Stats
    ) -> None:
        self._projector = projector
        self._on_cpu = on_cpu
        self._fits_gpu = projector.gpu
        self._replacing = threading.Lock()
        self._cache_bytes = cache_bytes
        self._stats = stats
        # In order of use. An image that was given up has only its first chunks.
        self._kept: dict[Hashable, list[Floats]] = {}
        self._orders: SimpleQueue[tuple[Order, Promise[Sequence[Floats]]] | None] = SimpleQueue()
        super().__init__("llamaloom-images")

    def wake(self) -> None:
        self._orders.put(None)

    def reduced(self, place: Place) -> Place:
        """`Projector.reduced`, for any thread."""
        with held_interrupts(), self._replacing:
            return self._projector.reduced(place)

    def layout(self, size: tuple[int, int], place: Place) -> Layout:
        """`Projector.layout`, for any thread."""
        with held_interrupts(), self._replacing:
            return self._projector.layout(size, place)

    def submit(self, order: Order) -> Promise[Sequence[Floats]]:
        """The embeddings of each of the image's chunks."""
        promise: Promise[Sequence[Floats]] = Promise()
        if len(kept := self._kept.get(order.key, ())) == order.chunks:
            promise.settle(kept)
        # Even then it goes to the thread, which notes that the image was used.
        self._orders.put((order, promise))
        if self.stopped:
            promise.fail(_closed())
        return promise

    def forget(self) -> None:
        """Drop the embeddings that are kept."""
        self._kept = {}

    def _serve(self) -> None:
        try:
            while not self._closing:
                self._take(await_work(self._orders))
        finally:
            self.stopped = True
            self._projector.close()
            self.forget()
            while not self._orders.empty():
                self._take(self._orders.get())

    def _take(self, item: tuple[Order, Promise[Sequence[Floats]]] | None) -> None:
        if item:
            order, promise = item
            promise.fulfil(lambda: self._encode(order, needed=not promise.done()))

    def _encode(self, order: Order, *, needed: bool) -> list[Floats]:
        kept = self._kept
        found = kept[order.key] = kept.pop(order.key, [])
        try:
            if needed and len(found) < order.chunks:
                self._compute(order, found)
        finally:
            size = sum(rows.nbytes for chunks in kept.values() for rows in chunks)
            while len(kept) > 1 and size > self._cache_bytes:
                size -= sum(rows.nbytes for rows in kept.pop(next(iter(kept))))
            if not found:
                del kept[order.key]
        return found

    def _compute(self, order: Order, found: list[Floats]) -> None:
        if self._fits_gpu:
            try:
                self._run_projector(order, found)
                return
            except InsufficientMemoryError:
                self._fits_gpu = False
        if self._projector.gpu:
            self._move_to_cpu()
        self._run_projector(order, found)

    def _move_to_cpu(self) -> None:
        projector = self._on_cpu()
        with self._replacing:
            self._projector.close()
            self._projector = projector

    def _run_projector(self, order: Order, found: list[Floats]) -> None:
        self._check(order)
        image, seconds = order.image.decoded(), 0.0
        # mtmd fixes its threads when it loads, so it takes them all or waits.
        claim = Claim((self._projector.threads, self._projector.threads))
        # Scaling a large image takes seconds, so it is done before any threads are claimed.
        encoding = self._projector.encode(image.size, image.tobytes(), len(found), order.offset)
        with encoding as chunks:
            while len(found) < order.chunks:
                claim.give_way(0 if self._projector.gpu else seconds)
                self._check(order)
                try:
                    with claim.batch():
                        start = time.perf_counter()
                        found.append(next(chunks))
                        seconds = time.perf_counter() - start
                finally:
                    claim.rest()
        self._stats.encoded_images += 1

    def _check(self, order: Order) -> None:
        if self._closing or not order.wanted():
            raise _closed()


def _closed() -> ClosedError:
    return ClosedError("The context is closed.")
