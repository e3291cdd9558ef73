"""The fastest settings found for each peer, and what else was tried.

Unless it says otherwise, a figure is one run of seed 0 on two cores of an AMD EPYC with AVX2, so
differences of a few percent are noise. To try another setting:

    python -m benchmarks JOB --once --as llama-server --flags="..."

Flash attention is on unless a line turns it off. Without a unified pool (`-kvu`) every slot gets
the model's whole context, so `-c` is given there to keep the peer's memory honest. `--cache-reuse`
was not run: it saves work when text is removed from inside a prompt, which no job does.
"""

_NGRAM = "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 15"

SERVER_FLAGS = {
    # Tokens/s: no flags 46.2; -np 1 45.7; with -fa off 43.0, and then with -bs 42.8 or with
    # ngram-simple (n 3, m 3) 42.0.
    "single": "-np 1",
    # Tokens/s at -np 16: -kvu 88.2; -no-kvu 87.5, and with -fa off 73.0. At -np 8 -fa off, 66.6.
    "parallel": "-np 16 -kvu",
    # Every slot computes the prefix for itself, at 3 s each, so few slots do best. Tokens/s: these
    # flags 31.6; with -fa off 30.8. At a slower hour of the machine: -np 8 22.1; -np 2 21.2.
    "shared-prefix": "-np 4 -c 4096 -cram 0",
    # Slots as above. Records/s: these flags 0.60; -np 4 -no-kvu -fa off 0.52; -np 2 -fa off with
    # ngram-simple (n 2, m 3) was stopped once it could not pass 0.58.
    "extract": "-np 4 -kvu -cram 0",
    # Tokens/s, as the mean of seeds 0 to 2: these flags 35.7; ngram-simple (n 5, m 31) 31.9 and
    # (n 8, m 63) 32.0; ngram-mod 33.3; ngram-map-k 28.1.
    "edit": _NGRAM,
    # Tokens/s: these flags 1.90; with -fa off 1.47.
    "long": "-np 1",
    # At the default similarity a request takes any slot that holds the system prompt, and so
    # overwrites another conversation. Tokens/s: these flags 26.7; no flags 24.9;
    # -np 4 -kvu -sps 0, which goes through the host cache, 24.6.
    "conversations": "-np 12 -kvu -sps 0.9 -cram 0",
    # Every slot encodes a picture for itself, which is most of the work. These flags take 123 s;
    # -np 8 -kvu was stopped after 280 s.
    "images": "-np 1",
    # Texts/s: -np 16 112; no flags 109; -np 32 -kvu -b 1024 -ub 1024 103; -np 64 -kvu 97;
    # -np 8 -kvu -fa off 66; -np 16 -fa off 62.
    "embed": "-np 16",
    # At the default batch size the long prompt stops every stream for 6.6 s. With 64, the
    # smallest for which flash attention uses its tiled kernel, the longest gap is 0.6 s.
    "latency": "-np 5 -kvu -b 64 -ub 64",
}

# Flash attention made no difference on single (26.4 and 26.5 tokens/s, both with `logit_bias`),
# and score went from 2.99 to 2.72 questions/s with it.
LLAMA_OPTIONS = {"n_ctx": 1024}

# Texts/s: 16 gave 139 and 32 gave 159.
TRANSFORMERS_BATCH = 32

# Texts/s on embed and embed-long: 256 gave 286 and 46, 512 gave 306 and 48, 2048 gave 299 and 51.
ONNX_BATCH_TOKENS = 1024

# OpenVINO GenAI 2026.4.1 runs with prefix caching. Its trials were of SmolLM2-135M on one thread
# and of shortened jobs, in tokens for each second of CPU time, so differences of 10% are noise.
#
# | Setting                                   | single | parallel | shared-prefix |
# | Its defaults                              | 43     | 74       | 3.4           |
# | Prefix caching                            | 41     | 86       | 10.2          |
# | KV_CACHE_PRECISION f16                    | 40     | 87       |               |
# | DYNAMIC_QUANTIZATION_GROUP_SIZE 0         | 40     | 74       |               |
# | cache_size 1, max_num_batched_tokens 1024 | 38     | 78       |               |
#
# An f32 cache did no better than f16. `LLMPipeline` with the SDPA backend was 15% slower on one
# stream than with the paged attention that this pipeline has.
OPENVINO_PROPERTIES = {"KV_CACHE_PRECISION": "f16"}

# The jobs that draft by prompt lookup. On edit: no drafts 27; these 50; 7 tokens 45.
# Extract made 0.63 records a second without, and 0.60 with 3 tokens and n-grams of up to 2.
OPENVINO_LOOKUP = {"edit": {"num_assistant_tokens": 15, "max_ngram_size": 3}}
