"""From requests to batches and back: scheduling, verification and the generation loop."""
