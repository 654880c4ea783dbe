"""This machine: its rates, measured, and the readers that it can use."""
