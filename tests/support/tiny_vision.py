"""Random-weight models with projectors, pictures for them, and llama.cpp's own way to read both."""

from __future__ import annotations

import base64
import ctypes
import io
from pathlib import Path

import gguf
import numpy as np
from PIL import Image

from llamaloom.kernels.bindings import bindings
from llamaloom.native.library import library
from tests.support import tiny_models as text
from tests.support.tiny_models import WIDTH

# The text model's kind, and the projector's type.
FAMILIES = {
    "tiles": ("attention", "idefics3"),
    "non-causal": ("window", "gemma3"),
    "m-rope": ("qwen2vl", "qwen2vl_merger"),
    "hybrid-m-rope": ("qwen35", "qwen2vl_merger"),
}
# Those whose layout depends on where the image stands, or on the size of a batch.
PARTICULAR = {
    "numbered": ("attention", "minicpmv4_6"),
    "numbered-m-rope": ("qwen2vl", "hunyuanvl"),
    "aligned": ("attention", "deepseek4v"),
    "any-size": ("window", "gemma4uv"),
}
_MARKS = ("<fake_token_around_image>", "<global-img>", "<start_of_image>", "<end_of_image>")
_MARKS += ("<|vision_start|>", "<|vision_end|>")
_MARKS += tuple(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2))
_MINICPM_MARKS = ("<image>", "</image>", "<slice>", "</slice>")
_SIDE, _PATCH, _INNER = 32, 4, 32


def write_pair(folder: Path, family: str, **options: bool) -> Path:
    """Write a model, and its projector beside it. Returns the model's path."""
    kind, projector = (FAMILIES | PARTICULAR)[family]
    folder.mkdir(exist_ok=True)
    write_projector(folder / "mmproj-tiny.gguf", projector)
    marks = _MINICPM_MARKS if family == "numbered" else _MARKS
    return text.write_model(
        folder / "tiny.gguf", kind, control_tokens=marks, user_tokens=["\n\n"], **options
    )


def write_projector(path: Path, kind: str, *, seed: int = 0, width: int = WIDTH) -> Path:
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_bool("clip.has_vision_encoder", True)
    writer.add_string("clip.projector_type", kind)
    writer.add_bool("clip.use_gelu", True)
    sizes = {"image_size": _SIDE, "patch_size": _PATCH, "embedding_length": _INNER}
    sizes |= {"feed_forward_length": 2 * _INNER, "projection_dim": width, "block_count": 1}
    sizes |= {"attention.head_count": 2, "projector.scale_factor": 2}
    if kind in ("hunyuanvl", "deepseek4v"):
        sizes |= {"image_min_pixels": 256, "image_max_pixels": 4096}
    for name, value in {**sizes, "preproc_image_size": 2 * _SIDE}.items():
        writer.add_uint32(f"clip.vision.{name}", value)
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    writer.add_array("clip.vision.image_mean", [0.5] * 3)
    writer.add_array("clip.vision.image_std", [0.5] * 3)
    weights = text._Weights(writer, seed)

    def linear(name, rows, columns):
        matrix = weights.normal(rows, columns) / columns**0.5
        writer.add_tensor(f"{name}.weight", matrix.astype(np.float16))
        weights.add(f"{name}.bias", weights.normal(rows) / 10)

    def norm(name):
        weights.ones(name, _INNER)
        weights.add(f"{name}.bias", np.zeros(_INNER))

    def patches(name):
        kernel = weights.normal(_INNER, 3, _PATCH, _PATCH) / _PATCH
        writer.add_tensor(name, kernel.astype(np.float16))

    def vectors(size, *names):
        for name in names:
            weights.add(name, weights.normal(size))

    if kind == "gemma4uv":
        pixels = 3 * (2 * _PATCH) ** 2
        linear("v.patch_embd", _INNER, pixels)
        for number, size in enumerate((pixels, _INNER, _INNER), 1):
            vectors(size, f"v.patch_norm.{number}.weight", f"v.patch_norm.{number}.bias")
        weights.add("v.position_embd.weight", weights.normal(2, 512, _INNER))
        weights.matrix("mm.input_projection", width, _INNER)
    else:
        patches("v.patch_embd.weight")
    for part in ("q", "k", "v", "out"):
        linear(f"v.blk.0.attn_{part}", _INNER, _INNER)
    linear("v.blk.0.ffn_up", 2 * _INNER, _INNER)
    linear("v.blk.0.ffn_down", _INNER, 2 * _INNER)
    for name in ("v.blk.0.ln1", "v.blk.0.ln2", "v.post_ln"):
        norm(name)
    if kind == "qwen2vl_merger":
        patches("v.patch_embd.weight.1")
        linear("mm.0", 4 * _INNER, 4 * _INNER)
        linear("mm.2", width, 4 * _INNER)
    elif kind == "minicpmv4_6":
        weights.matrix("v.position_embd", 70**2, _INNER)
        vectors(4 * _INNER, "mm.input_norm.weight")
        linear("mm.up", _INNER, 4 * _INNER)
        linear("mm.down", width, _INNER)
    elif kind == "deepseek4v":
        linear("mm.1", width, 4 * _INNER)
        linear("mm.2", width, width)
        marks = (f"v.token_embd.img_{name}" for name in ("start", "end", "pad"))
        vectors(width, "v.image_newline", *marks)
    elif kind != "gemma4uv":
        weights.matrix("v.position_embd", (_SIDE // _PATCH) ** 2, _INNER)
    if kind == "idefics3":
        weights.matrix("mm.model.fc", width, 4 * _INNER)
    elif kind == "hunyuanvl":
        for name, side in (("mm.0", 2), ("mm.2", 1)):
            kernel = weights.normal(_INNER, _INNER, side, side) / _INNER**0.5
            writer.add_tensor(f"{name}.weight", kernel.astype(np.float16))
        linear("mm.model.fc", width, _INNER)
        vectors(_INNER, "mm.0.bias", "mm.2.bias", "mm.pre_norm.weight", "v.image_newline")
        vectors(width, "mm.post_norm.weight", "mm.image_begin", "mm.image_end")
    elif kind == "gemma3":
        matrix = weights.normal(_INNER, width) / _INNER**0.5
        writer.add_tensor("mm.input_projection.weight", matrix.astype(np.float16))
        weights.ones("mm.soft_emb_norm", _INNER)
    return text._finish(writer, path)


def picture(seed: int = 0, size: tuple[int, int] = (56, 40)) -> Image.Image:
    """Noise."""
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)
    return Image.fromarray(pixels)


def file_of(image: Image.Image, format: str = "PNG", **options) -> bytes:
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def url_of(image: Image.Image | bytes) -> str:
    data = image if isinstance(image, bytes) else file_of(image)
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def reference_logprobs(
    path: Path, parts: list, continuation: list[int], image_max_tokens: int = -1
) -> np.ndarray:
    """Those of each token of a reply to a user's `parts`, from mtmd's helper on a bare context."""
    mtmd = bindings("mtmd_cpp")
    api = library()
    model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
    params = api.llama_context_default_params()
    params.n_ctx, params.n_threads, params.n_threads_batch = 1024, 1, 1
    context = api.llama_init_from_model(model, params)
    options = mtmd.mtmd_context_params_default()
    options.n_threads, options.warmup = 1, False
    options.image_max_tokens = image_max_tokens
    projector = mtmd.mtmd_init_from_file(bytes(path.with_name("mmproj-tiny.gguf")), model, options)
    images = [part for part in parts if not isinstance(part, str)]
    pixels = [(ctypes.c_uint8 * (3 * i.width * i.height))(*i.tobytes()) for i in images]
    bitmaps = [mtmd.mtmd_bitmap_init(*i.size, data) for i, data in zip(images, pixels, strict=True)]
    content = "".join(part if isinstance(part, str) else "<__media__>" for part in parts)
    prompt = f"<|im_start|>user\n{content}<|im_end|>\n<|im_start|>assistant\n".encode()
    chunks, end = mtmd.mtmd_input_chunks_init(), ctypes.c_int32()
    given = ctypes.byref(mtmd.mtmd_input_text(prompt, len(prompt), True, True))
    listed = (ctypes.c_void_p * len(bitmaps))(*bitmaps)
    assert not mtmd.mtmd_tokenize(projector, chunks, given, listed, len(bitmaps))
    evaluate = mtmd.mtmd_helper_eval_chunks
    assert not evaluate(projector, context, chunks, 0, 0, 512, True, ctypes.byref(end))
    size, found = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model)), []
    batch = api.llama_batch_init(1, 0, 1)
    for position, token in enumerate(continuation, end.value):
        row = np.array(api.llama_get_logits_ith(context, -1)[:size])
        found.append(row[token] - np.logaddexp.reduce(row))
        batch.n_tokens, batch.token[0], batch.pos[0], batch.logits[0] = 1, token, position, 1
        batch.n_seq_id[0], batch.seq_id[0][0] = 1, 0
        assert not api.llama_decode(context, batch)
    api.llama_batch_free(batch)
    mtmd.mtmd_input_chunks_free(chunks)
    for bitmap in bitmaps:
        mtmd.mtmd_bitmap_free(bitmap)
    mtmd.mtmd_free(projector)
    api.llama_free(context)
    api.llama_model_free(model)
    return np.array(found)
