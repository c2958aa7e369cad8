"""Time each feature of fusecli beside the plain script for it. Run `python -m benchmarks --help`."""
