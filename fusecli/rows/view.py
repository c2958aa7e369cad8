"""A stored tensor seen as (rows, steps, units), whatever its layout. Only the pieces asked for are read."""

import math
from typing import NamedTuple

import numpy as np

from fusecli.base.slicing import extent
from fusecli.files.tensors import Allocate, Tensor

# For each layout, the stored order of (rows, steps, units). Each order is its own inverse.
_ORDERS = {"batch-first": (0, 1, 2), "channels-last": (0, 1, 2), "time-first": (1, 0, 2), "channels-first": (0, 2, 1)}


class View(NamedTuple):
    tensor: Tensor
    rows: int
    steps: int
    units: int
    layout: str = "batch-first"
    frames: int = 0  # of 4-D features, whose rows are (batch, frame) pairs

    @property
    def size(self) -> int:
        return self.rows * self.steps * self.units

    def read(self, rows: slice, steps: slice, allocate: Allocate = np.empty) -> np.ndarray:
        """Stored bits (rows, steps, units), as a view of what was read and in its order."""
        if self.frames and self.layout == "time-first":
            # Stored as (frames, batch, steps, units), so each row is a run of its own.
            sample, frame = np.divmod(np.arange(rows.start, rows.stop), self.frames)
            starts = ((frame * (self.rows // self.frames) + sample) * self.steps + steps.start) * self.units
            return self._gather(starts, extent(steps) * self.units, allocate).reshape(extent(rows), -1, self.units)
        order = _ORDERS[self.layout]
        shape, box = (self.rows, self.steps, self.units), (rows, steps, slice(0, self.units))
        stored = self.tensor.read([shape[axis] for axis in order], tuple(box[axis] for axis in order), allocate)
        return stored.transpose(order)

    def pick(self, rows: slice, index: int | np.ndarray, allocate: Allocate = np.empty) -> np.ndarray:
        """Stored bits (rows, units) of one step in each row."""
        if isinstance(index, int) and (self.layout != "channels-first" or self.steps == 1):
            return self.read(rows, slice(index, index + 1), allocate)[:, 0]
        row = np.arange(rows.start, rows.stop)
        if self.layout == "channels-first":
            first = row * self.units * self.steps + index
            starts, length = (first[:, None] + np.arange(self.units) * self.steps).ravel(), 1
        else:
            starts = (index * self.rows + row if self.layout == "time-first" else row * self.steps + index) * self.units
            length = self.units
        return self._gather(starts, length, allocate).reshape(extent(rows), self.units)

    def _gather(self, starts: np.ndarray, length: int, allocate: Allocate) -> np.ndarray:
        into = allocate(len(starts) * length, self.tensor.dtype.storage)
        self.tensor.gather(starts, length, into)
        return into


def by_rows(tensor: Tensor) -> View:
    """For copying: a row's elements are its steps."""
    return View(tensor, tensor.shape[0], math.prod(tensor.shape[1:]), 1)
