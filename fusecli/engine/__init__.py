"""One job: its plan, its stream of blocks, and its summary. It names no operation."""
