"""Writes models with real shapes and random weights."""
