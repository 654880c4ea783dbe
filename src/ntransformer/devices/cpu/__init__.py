"""The host's cores, through our own C kernels."""
