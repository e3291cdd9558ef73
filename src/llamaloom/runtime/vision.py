"""An LLM's sight: it loads the projector when first needed, and lays images out as tokens."""

from __future__ import annotations

import hashlib
import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

from llamaloom.chat.format import ImageTokens
from llamaloom.engine.cpu.threads import Claim
from llamaloom.engine.jobs.images import Chunk
from llamaloom.engine.kv.media import MAX_CHUNK, chunk_ids
from llamaloom.errors import ClosedError, InputError, InsufficientMemoryError, ModelError
from llamaloom.host.images import ImageFile
from llamaloom.host.promise import Promise
from llamaloom.models.inspection import GGUFInfo, fingerprint, read_gguf
from llamaloom.models.projectors import find_projector
from llamaloom.native.base_context import Floats
from llamaloom.native.devices import free_vram, reserve_memory
from llamaloom.native.projector import FIRST, ChunkShape, Layout, Place, Projector
from llamaloom.runtime.config import ContextConfig
from llamaloom.runtime.image_encoder import ImageEncoder, Order
from llamaloom.runtime.weights import Weights
from llamaloom.stats import Stats

_REMEMBERED = 1024

_logger = logging.getLogger("llamaloom")


@dataclass(frozen=True)
class _Loaded:
    encoder: ImageEncoder
    fingerprint: bytes
    layout: Callable[[tuple[int, int], Place], Layout]


class Vision:
    """Safe to share between threads. `batch_size` is that of the context."""

    def __init__(
        self,
        weights: Weights,
        config: ContextConfig,
        batch_size: int,
        cache_bytes: int,
        stats: Stats,
    ) -> None:
        self._weights = weights
        self._config = config
        self._batch_size = batch_size
        self._cache_bytes = cache_bytes
        self._stats = stats
        self._loading, self._decoding = threading.Lock(), threading.Lock()
        self._loaded: _Loaded | None = None
        self._looked = self._closed = False
        # For the images that are known to be whole.
        self._sizes: dict[object, tuple[int, int]] = {}

    def at_hand(self) -> bool:
        """Whether the model has a projector that needs no download. Nothing is loaded."""
        try:
            return bool(self._loaded or find_projector(self._weights.info.path))
        except ModelError:
            return False

    def available(self) -> bool:
        """Whether the model has a projector. The first call finds, fetches and loads it."""
        with self._loading:
            if not self._looked:
                config = self._config
                report = config.on_progress or self._weights.config.on_progress
                path = find_projector(
                    self._weights.source, projector=config.projector, on_progress=report
                )
                self._loaded, self._looked = self._load(path) if path else None, True
        if self._closed:
            self.close()
            raise ClosedError("The context is closed.")
        return self._loaded is not None

    def require(self) -> None:
        """For a command: raise unless it is `available`."""
        if not self.available():
            raise InputError(
                f"{self._weights.info.path.name} reads only text.",
                remedy="Use a vision model, such as HuggingFaceTB/SmolVLM-256M-Instruct, or name "
                "this one's mmproj file with --projector.",
            )

    def read(self, image: ImageFile, salt: str) -> Callable[[Place], ImageTokens]:
        """What gives the image's part of a prompt, once `available`. It is not yet encoded."""
        return partial(self._tokens, image, salt, self._size(image, salt))

    def forget(self) -> None:
        """Drop the embeddings that are kept."""
        if self._loaded:
            self._loaded.encoder.forget()

    def close(self) -> None:
        """Stop after the chunk in flight, and free the projector."""
        self._closed = True
        if self._loaded:
            self._loaded.encoder.close()

    def join(self) -> None:
        """Wait for `close` to take effect."""
        if self._loaded:
            self._loaded.encoder.join()

    def _load(self, path: Path) -> _Loaded:
        info = read_gguf(path)
        digest, projector = fingerprint(info).encode(), None
        if self._weights.placement.gpu_layers:
            with suppress(InsufficientMemoryError):
                projector = self._open(info, gpu=True)
        on_cpu = partial(self._open, info, gpu=False)
        encoder = ImageEncoder(projector or on_cpu(), on_cpu, self._cache_bytes, self._stats)
        return _Loaded(encoder, digest, lru_cache(_REMEMBERED)(encoder.layout))

    def _open(self, info: GGUFInfo, *, gpu: bool) -> Projector:
        path, weights = info.paths[0], self._weights
        if weights.placement.gpu_layers and not gpu:
            _logger.warning(
                "The GPU has no room for %s, so images are encoded on the CPU, which is slower. "
                "To make room, name it as the projector, or lower pool_size or gpu_layers.",
                path.name,
            )
        with reserve_memory(
            path.name,
            ram=0 if gpu else info.size,
            vram=info.size if gpu else 0,
            check=self._config.check_memory,
            remedy="Lower pool_size, or pass check_memory=False.",
        ):
            threads = 1 if gpu else Claim(self._config.threads).most
            projector = self._fitted(
                partial(Projector, path, weights.native, threads=threads, gpu=gpu)
            )
        # The size of its compute buffers is known only now.
        if gpu and self._config.check_memory and not free_vram():
            projector.close()
            raise InsufficientMemoryError(f"{path.name} would leave the GPU no room to compute.")
        return projector

    def _fitted(self, load: Callable[..., Projector]) -> Projector:
        """As in llama.cpp, an image that one batch must hold whole is scaled down until it does."""
        with ExitStack() as undo:
            projector = undo.enter_context(closing(load()))
            least, most = projector.unsplit_sizes()
            if not least <= self._batch_size < most:
                undo.pop_all()
                return projector
        return load(max_tokens=self._batch_size)

    def _size(self, image: ImageFile, salt: str) -> tuple[int, int]:
        if size := self._sizes.get(key := (salt, image.digest)):
            return size
        # One at a time: a picture's pixels can take hundreds of megabytes.
        with self._decoding:
            if not (size := self._sizes.get(key)):
                size = self._sizes[key] = image.decoded().size
            if len(self._sizes) > _REMEMBERED:
                del self._sizes[next(iter(self._sizes))]
        return size

    def _tokens(
        self, image: ImageFile, salt: str, size: tuple[int, int], place: Place
    ) -> ImageTokens:
        loaded = self._loaded
        assert loaded
        place = loaded.encoder.reduced(place)
        layout = loaded.layout(size, place)
        count = sum(isinstance(part, ChunkShape) for part in layout)
        # An image's number changes its text or its positions, but not its embeddings.
        key = (salt, image.digest, place.tokens)

        def encode(wanted: Callable[[], bool]) -> Promise[Sequence[Floats]]:
            return loaded.encoder.submit(Order(key, image, place.tokens, count, wanted))

        found, where = ImageTokens([], {}), b"" if place == FIRST else b" %d %d" % place
        for part in layout:
            if isinstance(part, ChunkShape):
                self._check(part, image)
                index = len(found.chunks)
                content = b"%b%b%d%b" % (loaded.fingerprint, image.digest, index, where)
                part_ids = chunk_ids(hashlib.sha256(content).digest(), part.size)
                found.chunks[part_ids[0]] = Chunk(part, encode, index)
                found.tokens.extend(part_ids)
            else:
                found.tokens.extend(part)
        return found

    def _check(self, shape: ChunkShape, image: ImageFile) -> None:
        if not 0 < shape.size <= MAX_CHUNK:
            raise InputError(f"The model makes {shape.size:,} tokens of {image.name}.")
        if not shape.causal and shape.size > self._batch_size:
            raise InputError(
                f"The model reads the {shape.size:,} tokens of {image.name} in one batch, but a "
                f"batch holds {self._batch_size:,}.",
                remedy="Raise batch_size.",
            )
