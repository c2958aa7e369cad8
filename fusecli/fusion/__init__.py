"""Fusing features: the formulas, their weights, and the torch modules."""
