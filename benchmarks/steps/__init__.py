"""Times single steps: our kernels, the stock ones and ik_llama.cpp, beside the machine's limits."""
