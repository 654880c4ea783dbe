"""Model files: GGUF, its quantized types and where files come from."""
