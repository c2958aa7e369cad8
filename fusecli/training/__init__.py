"""Training fusion weights on cached features."""
