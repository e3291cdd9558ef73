"""Models the cycles of our kernels and llama.cpp's on ARM cores, without an ARM machine."""
