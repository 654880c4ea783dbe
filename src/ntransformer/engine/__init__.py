"""The public API, and the wiring that alone picks the device, the reader and the model."""
