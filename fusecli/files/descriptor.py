"""Positional reads and writes on an open file, which threads can share.

Files aren't mapped: a mapped file that shrinks kills the process, and its pages count as resident memory.
"""

import math
import os
from collections.abc import Sequence

import numpy as np

from fusecli.base.errors import FileError
from fusecli.base.slicing import Box, extent


def runs(shape: Sequence[int], box: Box) -> tuple[Sequence[int], int]:
    """A box in a row-major array as stretches of neighbouring elements: their starts and their common length."""
    axis = len(shape) - 1
    while axis > 0 and extent(box[axis]) == shape[axis]:
        axis -= 1
    stride = math.prod(shape[axis + 1 :])
    starts, length = [box[axis].start * stride], extent(box[axis]) * stride
    for outer in reversed(range(axis)):
        stride *= shape[outer + 1]
        offsets = range(box[outer].start * stride, box[outer].stop * stride, stride)
        starts = [offset + start for offset in offsets for start in starts]
    return starts, length


def read_exactly(descriptor: int, into: memoryview, offset: int) -> None:
    while (got := os.preadv(descriptor, [into], offset)) < len(into):
        if not got:
            raise FileError("truncated while it was being read", "Let whatever writes it finish, then run again.")
        into, offset = into[got:], offset + got


def write_exactly(descriptor: int, data: memoryview | bytes, offset: int) -> None:
    while (put := os.pwrite(descriptor, data, offset)) < len(data):
        data, offset = data[put:], offset + put


def write_box(descriptor: int, offset: int, shape: Sequence[int], box: Box, values: np.ndarray) -> None:
    """Write one box of the row-major array that starts `offset` bytes into the file."""
    if not values.size:
        return
    starts, length = runs(shape, box)
    data, run_bytes = np.ascontiguousarray(values).reshape(-1).view("u1").data, length * values.itemsize
    for i, start in enumerate(starts):
        write_exactly(descriptor, data[i * run_bytes : (i + 1) * run_bytes], offset + start * values.itemsize)


def path_of(descriptor: int) -> str:
    """A path for libraries that want one. It names this very file, even if it was replaced or never had a name."""
    return f"/dev/fd/{descriptor}"
