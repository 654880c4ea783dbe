"""Guesses at the next tokens, and decides how many are worth verifying."""
