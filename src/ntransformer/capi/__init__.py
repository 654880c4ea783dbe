"""The C library: a small client in C, and the worker process that runs the engine for it."""
