"""Exact rearrangements of the attention fusion that take less work."""
