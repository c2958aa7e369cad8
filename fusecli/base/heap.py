"""Tuning the C library's allocator."""

import numpy as np


def recycle_freed_blocks() -> None:
    """Once glibc has freed a block this large, it keeps smaller ones too, so temporaries reuse warm pages."""
    np.empty(30 << 20, "u1")
