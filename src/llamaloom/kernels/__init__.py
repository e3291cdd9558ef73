"""Our own CPU kernels: the C in `loops`, `sets` and `plug`, and what loads and checks it."""
