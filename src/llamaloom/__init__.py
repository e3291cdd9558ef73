"""Run language models in-process on llama.cpp."""
