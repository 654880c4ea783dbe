"""A model as data: its ops, the tracer that records them and the batch they run over."""
