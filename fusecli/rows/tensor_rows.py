"""--row-per-tensor: many tensors as the rows of one feature."""

from bisect import bisect_right
from collections.abc import Sequence

import numpy as np

from fusecli.base.errors import InputError
from fusecli.base.text import shape_text
from fusecli.files.stores import Store
from fusecli.files.tensors import PackedTensor, Tensor
from fusecli.rows.catalog import Entry
from fusecli.rows.layouts import axes_of, grid_reader


class _Stacked(Store):
    """The bytes of row-major tensors, end to end."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors, self._ends = tensors, np.cumsum([tensor.nbytes for tensor in tensors]).tolist()

    def read(self, address: int, into: memoryview) -> None:
        index, data = bisect_right(self._ends, address), np.frombuffer(into, self._tensors[0].dtype.storage)
        while data.size:
            tensor, left = self._tensors[index].row_major(), self._ends[index] - address
            tensor.gather(tensor.address + tensor.nbytes - left, data[: left // data.itemsize])
            data, address, index = data[left // data.itemsize :], address + left, index + 1


def stack_rows(entries: Sequence[Entry], layout: str | None, name: str) -> tuple[Entry, str]:
    """One entry called `name`, and its axes. Vectors give a pooled feature."""
    first, rows = entries[0], []
    for entry in entries:
        tensor = entry.tensor
        axes = axes_of(layout or "TD", tensor.shape)
        if tensor.dtype.kind != "float" or axes is None or "B" in axes or "L" in axes:
            raise InputError(
                f"--row-per-tensor needs (time, width) or (1, time, width) in floating point, "
                f"but {entry.name} is {tensor.dtype.name} {shape_text(tensor.shape)}",
                "Choose the tensors with --features, as in --features '*.embedding'.",
            )
        rows.append(grid_reader(tensor, axes).tensor)
        are_both_vectors_or_neither = (len(tensor.shape) == 1) == (len(first.tensor.shape) == 1)
        is_alike = rows[-1].shape[2] == rows[0].shape[2] and tensor.dtype == first.tensor.dtype
        if not (is_alike and are_both_vectors_or_neither):
            raise InputError(
                f"the rows of a feature must agree in width and type, but {first.name} is {first.tensor.dtype.name} "
                f"{shape_text(first.tensor.shape)} and {entry.name} is {tensor.dtype.name} {shape_text(tensor.shape)}",
                "Choose the tensors with --features, or give --layout DT if their first axis is the width.",
            )
    offsets = np.cumsum([0, *(row.shape[1] for row in rows)])
    steps = Tensor(first.tensor.dtype, (int(offsets[-1]), rows[0].shape[2]), _Stacked(rows))
    if len(first.tensor.shape) == 1:
        return Entry(name, name, first.origin, steps), "BD"
    return Entry(name, name, first.origin, PackedTensor(steps, offsets)), "BTD"
