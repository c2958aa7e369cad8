"""Cutting a table into blocks of rows that are about equal in size."""

import math
from collections.abc import Collection, Iterator
from itertools import pairwise

import numpy as np

from fusecli.base.slicing import cut, extent
from fusecli.files.tensors import RaggedTensor, Tensor, TextTensor

_MOST_ROWS = 1 << 17


def row_blocks(columns: Collection[Tensor], block_elements: int) -> Iterator[slice]:
    """A block exceeds `block_elements` by less than one row."""
    for rows in cut(next(iter(columns)).shape[0], _MOST_ROWS):
        sizes = np.zeros(extent(rows), "i8")
        for tensor in columns:
            sizes += _row_elements(tensor, rows)
        block_of_row = (sizes.cumsum() - sizes) // block_elements
        starts = rows.start + np.flatnonzero(np.diff(block_of_row, prepend=-1))
        yield from (slice(start, stop) for start, stop in pairwise([*starts.tolist(), rows.stop]))


def _row_elements(tensor: Tensor, rows: slice) -> int | np.ndarray:
    if isinstance(tensor, TextTensor):
        return tensor.values().itemsize
    if isinstance(tensor, RaggedTensor):
        return tensor.locate(np.arange(rows.start, rows.stop))[1].astype("i8") * math.prod(tensor.shape[2:])
    return math.prod(tensor.shape[1:])
