"""Models of each kind of memory, of zero weights and large enough to measure."""

import gguf
import numpy as np

from tests.support.tiny_models import write_model

_WIDTH, _HIDDEN, _HEAD, _HEADS, _KEY_HEADS, _STATE = 256, 768, 64, 4, 2, 64


def write_sized_model(path, kind, *, layers=8, vocab_size=8000):
    """Write the tiny model of that kind again, with larger shapes."""
    extra = [f"<{index}>" for index in range(vocab_size - 260)]
    tiny = gguf.GGUFReader(write_model(path.with_suffix(".tiny"), kind))
    values = {key: f.contents() for key, f in tiny.fields.items() if not key.startswith("GGUF.")}
    name = values.pop("general.architecture")
    values["tokenizer.ggml.tokens"] += extra
    values["tokenizer.ggml.token_type"] += [1] * len(extra)
    sizes = {
        "embedding_length": _WIDTH,
        "block_count": layers,
        "feed_forward_length": _HIDDEN,
        "attention.head_count": _HEADS,
        "attention.head_count_kv": [0, _KEY_HEADS] * (layers // 2) if kind == "hybrid" else 2,
        "attention.sliding_window": 128,
        "ssm.inner_size": 2 * _WIDTH,
        "ssm.state_size": _STATE,
    }
    values |= {f"{name}.{key}": size for key, size in sizes.items() if values.get(f"{name}.{key}")}
    writer = gguf.GGUFWriter(path, name)
    for key, value in values.items():
        given = gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if type(value) is int else given)
    for tensor in tiny.tensors:
        block, _, rest = tensor.name.removeprefix("blk.").partition(".")
        part = rest.removesuffix(".weight").removesuffix(".bias") if block.isdigit() else block
        shape = _shape(part, vocab_size)[: tensor.data.ndim]
        copies = (
            [f"blk.{at}.{rest}" for at in range(int(block), layers, 2)] if block.isdigit() else []
        )
        for each in copies or [tensor.name]:
            writer.add_tensor(each, np.zeros(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _shape(part, vocab_size):
    inner = 2 * _WIDTH
    return {
        **dict.fromkeys(("token_embd", "output"), (vocab_size, _WIDTH)),
        **dict.fromkeys(("attn_k", "attn_v"), (_KEY_HEADS * _HEAD, _WIDTH)),
        **dict.fromkeys(("attn_q_norm", "attn_k_norm"), (_HEAD,)),
        **dict.fromkeys(("ffn_gate", "ffn_up"), (_HIDDEN, _WIDTH)),
        **dict.fromkeys(("ssm_conv1d", "ssm_dt", "ssm_d"), (inner, 4)),
        "ffn_down": (_WIDTH, _HIDDEN),
        "ssm_in": (2 * inner, _WIDTH),
        "ssm_x": (4 + 2 * _STATE, inner),
        "ssm_a": (inner, _STATE),
        "ssm_out": (_WIDTH, inner),
        "shortconv.conv": (_WIDTH, 3),
        "shortconv.in_proj": (3 * _WIDTH, _WIDTH),
    }.get(part, (_WIDTH, _WIDTH))
