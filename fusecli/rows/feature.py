"""A chosen tensor with its layout and its masks."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from fusecli.backends.base import Mask
from fusecli.base.minifloats import decode
from fusecli.base.slicing import boxes, cut, extent
from fusecli.rows.catalog import Entry
from fusecli.rows.padding import MaskKind, Padding, real_from_lengths, real_from_mask
from fusecli.rows.view import View

MASK_TILE = 1 << 19  # mask elements held at once


class BoundMask(NamedTuple):
    entry: Entry
    kind: MaskKind
    view: View
    stride: int

    def real(self, rows: slice, steps: slice, total_steps: int) -> Mask:
        if self.kind == "lengths":
            lengths = self._values(rows, slice(0, 1))[:, 0]
            return real_from_lengths(lengths, self.entry.name, total_steps, steps, self.stride, rows.start)
        real = np.empty((extent(rows), extent(steps)), bool)
        for some_rows, some_steps in boxes(real.shape, MASK_TILE // self.stride):
            first, last = steps.start + some_steps.start, steps.start + some_steps.stop - 1
            values = self._values(
                slice(rows.start + some_rows.start, rows.start + some_rows.stop),
                slice(first * self.stride, last * self.stride + 1),
            )
            real[some_rows, some_steps] = real_from_mask(values[:, :: self.stride], self.kind, self.entry.name)
        return real

    def _values(self, rows: slice, steps: slice) -> np.ndarray:
        return decode(self.view.read(rows, steps), self.entry.tensor.dtype)[..., 0]


class Feature(NamedTuple):
    entry: Entry
    layout: str
    shape: tuple[int, ...]  # as read: batch first, width last
    view: View
    masks: tuple[BoundMask, ...] = ()

    @property
    def name(self) -> str:
        return self.entry.name

    @property
    def mask_shape(self) -> tuple[int, ...]:
        stored = self.entry.tensor.shape
        return (stored[0], *stored[2:]) if self.layout == "channels-first" else stored[:-1]

    @property
    def lengths_shape(self) -> tuple[int, ...]:
        return self.mask_shape[:2] if self.view.frames else self.shape[:1]

    def real(self, rows: slice, steps: slice) -> Mask:
        masks = [mask.real(rows, steps, self.view.steps) for mask in self.masks]
        if not masks:
            return np.ones((extent(rows), extent(steps)), bool)
        return masks[0] if len(masks) == 1 else np.logical_and.reduce(masks)

    def padding(self, rows: slice, skip: int = 0) -> Padding | None:
        if not self.masks and not skip:
            return None
        return Padding(partial(self.real, rows), cut(self.view.steps, MASK_TILE // extent(rows)), skip)

    def row_label(self, row: int) -> str:
        return "{} (time {})".format(*divmod(row, self.view.frames)) if self.view.frames else str(row)

    def stored_axes(self, steps: str, units: str) -> tuple[str, ...]:
        """Names for the axes in the file."""
        rank = len(self.entry.tensor.shape)
        if self.layout.startswith("channels"):
            positions = {3: ("positions",), 4: ("height", "width")}.get(rank, ("position",) * (rank - 2))
            return (
                ("batch", "channels", *positions)
                if self.layout == "channels-first"
                else ("batch", *positions, "channels")
            )
        axes = {2: ("batch", units), 3: ("batch", steps, units)}.get(rank, ("batch", "time", steps, units))
        return (axes[1], axes[0], *axes[2:]) if self.layout == "time-first" else axes


def lay_out(entry: Entry, layout: str | None) -> Feature:
    stored = entry.tensor.shape
    layout = layout if layout and len(stored) > 2 else "batch-first"
    if layout == "channels-first":
        shape: tuple[int, ...] = (stored[0], math.prod(stored[2:]), stored[1])
    elif layout == "channels-last":
        shape = (stored[0], math.prod(stored[1:-1]), stored[-1])
    else:
        shape = (stored[1], stored[0], *stored[2:]) if layout == "time-first" else stored
    rows, steps, units = (math.prod(shape[:-2]), *shape[-2:]) if len(shape) > 2 else (shape[0], 1, shape[1])
    return Feature(
        entry, layout, shape, View(entry.tensor, rows, steps, units, layout, shape[1] if len(shape) == 4 else 0)
    )
