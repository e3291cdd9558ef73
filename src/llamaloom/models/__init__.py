"""Model sources, downloads, GGUF inspection, import and memory estimates."""
