"""The commands that measure: bench, doctor and perplexity."""
