"""Splits and scores, `probe` and `fit`."""
