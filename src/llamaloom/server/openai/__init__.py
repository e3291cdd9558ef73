"""OpenAI's wire format: chat and text completions, responses and embeddings."""
