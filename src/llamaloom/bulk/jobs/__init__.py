"""The work that `batch`, `embed` and `rerank` do for each row."""
