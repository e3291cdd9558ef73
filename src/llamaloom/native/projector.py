"""A vision model, run by llama.cpp's `mtmd`: it turns pixels into embeddings for a text model."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from llamaloom.errors import InputError, InsufficientMemoryError, ModelError
from llamaloom.host.lazy import cached_property
from llamaloom.kernels.bindings import bindings
from llamaloom.kernels.device import Device
from llamaloom.native.base_context import Floats, float_rows
from llamaloom.native.batch import Grid
from llamaloom.native.handle import Handle
from llamaloom.native.library import captured_errors, library, log_through
from llamaloom.native.model import NativeModel, load_failure

_TEXT = 0
# DeepSeek-V4 pads an image by its offset in a block of this many tokens.
_BLOCK = 4
# Sizes in pixels, for finding out how the projector lays images out.
_SMALL, _LARGE = (64, 64), (4096, 4096)


class ChunkShape(NamedTuple):
    """A run of embeddings. Unless `causal`, all see each other, so one batch must hold them."""

    size: int
    causal: bool = True
    grid: Grid | None = None


class Place(NamedTuple):
    """Where an image stands in a prompt: behind so many `images`, and `tokens` in all."""

    images: int = 0
    tokens: int = 0


FIRST = Place()
Layout = list[list[int] | ChunkShape]


@functools.cache
def _bindings() -> Any:
    library()
    mtmd_cpp = bindings("mtmd_cpp")
    log_through(mtmd_cpp.mtmd_log_set)
    return mtmd_cpp


class Projector:
    """Keeps its text model alive. Any thread may call `layout`, but only one at a time `encode`.

    With `max_tokens`, a model that takes images of any size scales them down to that many.
    """

    def __init__(
        self, path: Path, model: NativeModel, *, threads: int, gpu: bool, max_tokens: int = -1
    ) -> None:
        self._api = api = _bindings()
        self._vocabulary = model.vocabulary
        self.threads, self.gpu = threads, gpu
        params = api.mtmd_context_params_default()
        params.use_gpu, params.n_threads = gpu, threads
        params.image_max_tokens = max_tokens
        # Warming up allocates the compute buffers now, so that a GPU's lack of room shows here.
        params.print_timings, params.warmup = False, gpu
        self.device = None
        if not gpu and (kernels := model.kernels.kernels):
            self.device = Device(
                kernels, model.kernels.name, threads=threads, weights_first=True, fixed_point=True
            )
            params.use_gpu, params.device = True, self.device.pointer
        with captured_errors() as errors:
            text_model = model.handle.retain()
            self._width: int = library().llama_model_n_embd_inp(text_model)
            pointer = api.mtmd_init_from_file(os.fsencode(path), text_model, params)
            if not pointer:
                model.handle.release()
                raise load_failure(f"load {path} as this model's projector", errors)

            def free(context: int, _kept: object = self.device) -> None:
                api.mtmd_free(context)
                model.handle.release()

            self._handle = Handle(pointer, free, "projector")
        # mtmd only logs that a buffer could not be allocated, and would crash on the first image.
        if isinstance(error := load_failure(f"load {path}", errors), InsufficientMemoryError):
            self.close()
            raise error
        if not api.mtmd_support_vision(pointer):
            self.close()
            raise ModelError(f"{path} is a projector for sound, and not for images.")

    def close(self) -> None:
        """Free the weights, as soon as no call uses them."""
        self._handle.close()

    def unsplit_sizes(self) -> tuple[int, int]:
        """The rows that one batch must hold for a small image, and for a large one."""

        def rows(size: tuple[int, int]) -> int:
            shapes = (part for part in self._layout([size], 0) if isinstance(part, ChunkShape))
            return max((shape.size for shape in shapes if not shape.causal), default=0)

        return rows(_SMALL), rows(_LARGE)

    def reduced(self, place: Place) -> Place:
        """As much of `place` as the layout depends on. For most models that is nothing."""
        aligns, numbers = self._minds
        return Place(place.images if numbers else 0, place.tokens % _BLOCK if aligns else 0)

    def layout(self, size: tuple[int, int], place: Place = FIRST) -> Layout:
        """What an image is at a `reduced` place in a prompt: chunks, and the tokens around them."""
        # mtmd lays out whole prompts, so stand-ins go first and are cut off again.
        others = [_SMALL] * place.images
        before = self._layout(others, place.tokens) if place != FIRST else []
        layout = self._layout([*others, size], place.tokens)
        joint, layout = layout[: len(before)][-1:], layout[len(before) :]
        # The text that opens the image has joined the text before it.
        if joint and isinstance(joint[0], list) and (opening := joint[0][len(before[-1]) :]):
            layout.insert(0, opening)
        try:
            check = self._vocabulary.checked
            return [check(part) if isinstance(part, list) else part for part in layout]
        except InputError:
            raise ModelError(
                "The projector marks an image with tokens that the model does not have.",
                remedy="Pass the model's own as projector=.",
            ) from None

    @contextmanager
    def encode(
        self, size: tuple[int, int], pixels: bytes, skip: int, offset: int = 0
    ) -> Iterator[Iterator[Floats]]:
        """The embeddings of each chunk after the first `skip`. `pixels` are rows of RGB bytes.

        Entering scales the image, on this thread alone. Each chunk is computed when it is read.
        `offset` is the `tokens` of the image's `reduced` place.
        After an `InsufficientMemoryError` the compute buffers are gone: another call would crash.
        """
        width, height = size
        if len(pixels) != 3 * width * height:
            raise InputError(f"{len(pixels):,} bytes are no image of {width} by {height} pixels.")
        with self._handle as context, self._chunks(context, [size], offset, pixels) as chunks:
            wanted = [chunk for chunk in chunks if not self._is_text(chunk)][skip:]
            yield (self._embeddings(context, chunk) for chunk in wanted)

    def _embeddings(self, context: int, chunk: Any) -> Floats:
        api = self._api
        with captured_errors() as errors:
            if api.mtmd_encode_chunk(context, chunk):
                raise load_failure("encode an image", errors)
        rows, found = api.mtmd_input_chunk_get_n_tokens(chunk), api.mtmd_get_output_embd
        return float_rows(found(context), rows, self._width, "No embeddings came.").copy()

    @cached_property
    def _minds(self) -> tuple[bool, bool]:
        """Whether the layout changes with the tokens before an image, and with the images."""
        first, moved, second = (
            repr(self.layout(_SMALL, place)) for place in (FIRST, Place(0, 1), Place(1, 0))
        )
        return first != moved, first == moved and first != second

    def _layout(self, sizes: list[tuple[int, int]], offset: int) -> Layout:
        with self._handle as context, self._chunks(context, sizes, offset, None) as chunks:
            return [
                self._tokens(chunk) if self._is_text(chunk) else self._shape(context, chunk)
                for chunk in chunks
            ]

    @contextmanager
    def _chunks(
        self, context: int, sizes: list[tuple[int, int]], offset: int, pixels: bytes | None
    ) -> Iterator[list[Any]]:
        """Those of images behind `offset` tokens. Without `pixels`, they have only their shape."""
        api, words = self._api, self._vocabulary
        filler = "" if words.eos is None else words.text(words.eos)
        prompt = filler.encode() * offset + api.mtmd_default_marker() * len(sizes)
        text = api.mtmd_input_text(prompt, len(prompt), False, True)
        data = ctypes.cast(ctypes.c_char_p(pixels), ctypes.POINTER(ctypes.c_uint8))
        chunks = api.mtmd_input_chunks_init()
        try:
            with captured_errors() as errors:
                bitmaps = [api.mtmd_bitmap_init(*size, data) for size in sizes]
                array = (ctypes.c_void_p * len(sizes))(*bitmaps)
                failed = api.mtmd_tokenize(context, chunks, ctypes.byref(text), array, len(sizes))
                for bitmap in bitmaps:
                    api.mtmd_bitmap_free(bitmap)
            if failed:
                width, height = sizes[-1]
                raise InputError(
                    f"The model cannot take an image of {width:,} by {height:,} pixels: "
                    f"{'; '.join(errors) or 'the engine gave no reason'}."
                )
            count = api.mtmd_input_chunks_size(chunks)
            yield [api.mtmd_input_chunks_get(chunks, index) for index in range(count)]
        finally:
            api.mtmd_input_chunks_free(chunks)

    def _is_text(self, chunk: Any) -> bool:
        return bool(self._api.mtmd_input_chunk_get_type(chunk) == _TEXT)

    def _tokens(self, chunk: Any) -> list[int]:
        count = ctypes.c_size_t()
        tokens = self._api.mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(count))
        return list(tokens[: count.value])

    def _shape(self, context: int, chunk: Any) -> ChunkShape:
        api = self._api
        size = api.mtmd_input_chunk_get_n_tokens(chunk)
        causal = not api.mtmd_decode_use_non_causal(context, chunk)
        if not api.mtmd_decode_use_mrope(context):
            return ChunkShape(size, causal)
        image = api.mtmd_input_chunk_get_tokens_image(chunk)

        def positions(first: int) -> Any:
            found = (api.mtmd_image_tokens_get_decoder_pos(image, first, i) for i in range(size))
            return np.array([(p.t, p.y, p.x, p.z) for p in found], np.int32).T

        offsets = positions(0)
        grid = Grid(offsets, positions(1) - offsets, api.mtmd_input_chunk_get_n_pos(chunk))
        return ChunkShape(size, causal, grid)
