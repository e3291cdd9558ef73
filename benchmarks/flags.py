"""The fastest settings found for each peer."""

SERVER_FLAGS = {
    "single": "-np 1",
    "parallel": "-np 16 -kvu",
    "shared-prefix": "-np 4 -c 4096 -cram 0",
    "extract": "-np 4 -kvu -cram 0",
    "edit": "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 15",
    "conversations": "-np 4",
    "embed": "-np 16",
    "latency": "-np 5 -kvu",
}
LLAMA_OPTIONS = {"n_ctx": 1024}
TRANSFORMERS_BATCH = 32
