"""Host memory and the readers that fill it."""
