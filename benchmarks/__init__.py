"""Time each feature of fusecli beside the plain torch script for it. Run `python -m benchmarks --help`."""
