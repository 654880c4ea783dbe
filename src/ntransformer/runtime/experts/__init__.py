"""Experts are chosen too late to be streamed on a schedule, so they are cached."""
