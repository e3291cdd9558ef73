"""`LLM`: chat, completion, scoring and bulk requests in shared batches."""
