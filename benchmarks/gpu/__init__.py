"""llamaloom against llama-server on an NVIDIA GPU."""
