"""An encoder on ONNX Runtime in dynamic int8, batched by length as sentence-transformers does."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks.contestants.base import Contestant, Setup
from benchmarks.flags import ONNX_BATCH_TOKENS
from tests.support.engine_source import dev_cache

_EXPORT = "Xenova/all-MiniLM-L6-v2"


def _quantized() -> str:
    """The published export, with its attention and norms fused and then its matrices quantized."""
    target = dev_cache() / "all-MiniLM-L6-v2-int8.onnx"
    if not target.exists():
        from onnx import TensorProto
        from onnxruntime.quantization import quantize_dynamic
        from onnxruntime.transformers.optimizer import optimize_model

        fused = optimize_model(hf_hub_download(_EXPORT, "onnx/model.onnx"), opt_level=0)
        fused.save_model_to_file(str(wide := target.with_stem("all-MiniLM-L6-v2-fused")))
        quantize_dynamic(wide, target, extra_options={"DefaultTensorType": TensorProto.FLOAT})
    return str(target)


class OnnxRuntime(Contestant):
    """all-MiniLM-L6-v2, with mean pooling."""

    def __init__(self, setup: Setup) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = setup.threads
        self._session = onnxruntime.InferenceSession(_quantized(), options)
        self._tokenizer = Tokenizer.from_file(hf_hub_download(_EXPORT, "tokenizer.json"))
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()

    def embed(self, texts: list[str]) -> Any:
        tokens = [each.ids for each in self._tokenizer.encode_batch(texts)]
        left = sorted(range(len(texts)), key=lambda index: -len(tokens[index]))
        vectors = np.empty((len(texts), 384), np.float32)
        while left:
            longest = len(tokens[left[0]])
            count = max(1, ONNX_BATCH_TOKENS // longest)
            chosen, left = left[:count], left[count:]
            ids = np.array([tokens[i] + [0] * (longest - len(tokens[i])) for i in chosen])
            mask = (ids != 0).astype(np.int64)
            inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
            vectors[chosen] = np.einsum("btw,bt->bw", self._session.run(None, inputs)[0], mask)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
