"""The models that requests can name, and the pool that loads and unloads them."""
