"""The fastest settings found for each peer, and what else was tried.

A figure is one run of seed 0 on two cores of an AMD EPYC, so differences of a few percent are
noise. It has AVX-512 VNNI, unless a line says AVX2. To try another setting:

    python -m benchmarks JOB --once --as llama-server --flags="..."

Flash attention is on unless a line turns it off. Without a unified pool (`-kvu`) every slot gets
the model's whole context, so `-c` is given there to keep the peer's memory honest. `--cache-reuse`
was not run: it saves work when text is removed from inside a prompt, which no job does.
"""

_NGRAM = "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 15"

SERVER_FLAGS = {
    # Tokens/s: these flags 73.6; with -fa off 67.5. With AVX2, -bs and ngram-simple gained nothing.
    "single": "-np 1",
    # Tokens/s at -np 16: -kvu 146, and with -fa off 95; -no-kvu 147, and with -fa off 118.
    "parallel": "-np 16 -kvu",
    # Every slot computes the prefix for itself, so not all 16 pay. Tokens/s: these flags 52.1; with
    # -fa off 45.8; -np 4 46.2; -np 6 48.8; -np 16 45.3. With AVX2, -np 4 did best.
    "shared-prefix": "-np 8 -c 8192 -cram 0",
    # Slots as above. Records/s: these flags 0.98; with -fa off 0.89; -np 6 0.94; -np 4 0.94, and
    # with -kvu 0.93. With AVX2, ngram-simple gained nothing.
    "extract": "-np 8 -c 8192 -cram 0",
    # Tokens/s: these flags 86.0; with -fa off 74.6. With AVX2, as the mean of seeds 0 to 2: these
    # flags 35.7; (n 5, m 31) 31.9; (n 8, m 63) 32.0; ngram-mod 33.3; ngram-map-k 28.1.
    "edit": _NGRAM,
    # Tokens/s: these flags 4.88; with -fa off 3.00.
    "long": "-np 1",
    # At the default similarity a request takes any slot that holds the system prompt, and so
    # overwrites another conversation. Tokens/s: these flags 40.1; with -kvu 38.9, and then with
    # -fa off 21.0; -np 4 alone 35.9.
    "conversations": "-np 12 -c 12288 -sps 0.9 -cram 0",
    # Every slot encodes a picture for itself, which is most of the work. With AVX2, these flags
    # take 123 s, and -np 8 -kvu was stopped after 280 s.
    "images": "-np 1",
    # Texts/s: these flags 212; with -fa off 83. With AVX2: these flags 112; no flags 109;
    # -np 32 -kvu -b 1024 -ub 1024 103; -np 64 -kvu 97.
    "embed": "-np 16",
    # With AVX2, the long prompt stops every stream for 6.6 s at the default batch size. With 64,
    # the smallest for which flash attention uses its tiled kernel, the longest gap is 0.6 s.
    "latency": "-np 5 -kvu -b 64 -ub 64",
}

# With AVX2, flash attention made no difference on single (26.4 and 26.5 tokens/s, both with
# `logit_bias`), and score went from 2.99 to 2.72 questions/s with it.
LLAMA_OPTIONS = {"n_ctx": 1024}

# Texts/s with AVX2: 16 gave 139 and 32 gave 159.
TRANSFORMERS_BATCH = 32

# Texts/s on embed and embed-long: 256 gave 622 and 92, 512 gave 678 and 99, 1024 gave 653 and 94,
# and 2048 gave 596 and 89.
ONNX_BATCH_TOKENS = 512

# OpenVINO GenAI 2026.4.1 runs with prefix caching, and computes in BF16 where the processor can.
#
# | Setting                      | single | parallel | extract | edit | long |
# | None                         | 58.9   | 375      | 4.19    | 183  | 12.8 |
# | KV_CACHE_PRECISION f16       | 57.6   | 365      |         |      |      |
# | KV_CACHE_PRECISION bf16      | 59.3   | 361      |         |      |      |
# | INFERENCE_PRECISION_HINT f32 | 63.0   | 349      | 4.17    | 158  | 10.5 |
#
# With AVX2, on SmolLM2-135M, nothing was gained by DYNAMIC_QUANTIZATION_GROUP_SIZE 0, a larger
# max_num_batched_tokens, or `LLMPipeline` with the SDPA backend.
OPENVINO_PROPERTIES = {"single": {"INFERENCE_PRECISION_HINT": "f32"}}

# The jobs that draft by prompt lookup. With AVX2, on edit: no drafts 27; these 50; 7 tokens 45.
# Extract made 0.63 records a second without, and 0.60 with 3 tokens and n-grams of up to 2.
OPENVINO_LOOKUP = {"edit": {"num_assistant_tokens": 15, "max_ngram_size": 3}}
