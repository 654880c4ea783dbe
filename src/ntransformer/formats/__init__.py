"""Model files: GGUF, its quantized types, and the two ways to make one."""
