"""Decides where each weight lives and predicts the speed. Pure: no I/O, no device."""
