"""The two operations as Python calls on arrays in memory."""
