"""From requests to batches and back: scheduling, KV pages and prefix reuse."""
