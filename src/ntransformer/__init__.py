"""Run language models that are larger than your GPU."""
