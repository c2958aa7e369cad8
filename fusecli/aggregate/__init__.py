"""Pooling and stacking scales."""
