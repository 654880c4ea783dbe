"""The tensors, keys and type mixes of each architecture, for the code that writes models."""
