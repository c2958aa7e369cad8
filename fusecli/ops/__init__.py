"""The formulas: aggregation and attention fusion. No I/O."""
