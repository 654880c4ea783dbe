"""How a model is to be loaded, as the front ends are told it."""
