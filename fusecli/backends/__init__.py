"""The array primitives that the formulas run on."""
