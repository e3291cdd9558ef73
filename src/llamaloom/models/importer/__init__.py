"""Turn a safetensors checkpoint into a GGUF file, with no PyTorch."""
