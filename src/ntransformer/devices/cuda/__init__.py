"""NVIDIA GPUs, through our own kernels and the driver API."""
