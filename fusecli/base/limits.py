"""Input past these limits is refused before any work. docs/files.md lists them."""

HEADER_BYTES = 32 << 20
TENSORS = 100_000
NESTING = 32
PICKLED_VALUES = 5_000_000
# Compressed or repeated data may grow this many times over, and any file may grow to EXPANSION_FLOOR_BYTES.
EXPANSION = 200
EXPANSION_FLOOR_BYTES = 256 << 20
# Of one step of all features together. It is the one axis that is never cut into blocks.
WIDTH = 1 << 21
POOLED_WIDTH = 1 << 22  # of several modes together
HIDDEN_WIDTH = 16_384
CLASSES = 100_000
PROBED_CLASSES = 2_000
