"""Fewer bits and fewer layers: calibration, requantizing and the lossy modes."""
