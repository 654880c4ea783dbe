"""Carries out a plan: holds the weights, streams them and runs a step."""
