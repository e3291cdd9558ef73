"""The encoder engine: shared batches for embeddings and ranking."""
