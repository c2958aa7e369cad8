"""What a stored tensor's axes mean, as letters: B rows, T steps, D width, L layers.

Two more are used only here: F for the frames of (batch, frames, tokens, width), and 1 for a spare leading axis.
"""

import math
import re
from collections.abc import Sequence
from itertools import pairwise

from fusecli.base.errors import Choice
from fusecli.files.tensors import RaggedTensor, Tensor
from fusecli.rows.readers import GridReader, ListReader, RowReader

NAMED_LAYOUTS = ("batch-first", "time-first", "channels-first", "channels-last")
_MEANINGS = {
    "LBTD": "layers, batch, time, width",
    "BLTD": "batch, layers, time, width",
    "BTLD": "batch, time, layers, width",
    "channels-first": "batch, channels, ...",
    "channels-last": "batch, ..., channels",
    "batch-first": "batch, time, ...",
    "time-first": "time, batch, width",
    "LTD": "layers, time, width) of one sample",
    "TLD": "time, layers, width) of one sample",
    "TD": "time, width) of one sample",
    "DT": "width, time) of one sample",
    "BD": "batch, width",
}
_USUAL = {
    2: ("TD", "DT"),
    3: ("LTD", "TLD", "time-first", "channels-first"),
    4: ("LBTD", "BLTD", "BTLD", "channels-first", "channels-last"),
}


def parse_layout(text: str) -> str | None:
    """One of the names, or letters in upper case; None if it is neither."""
    if (name := text.lower().replace("_", "-")) in NAMED_LAYOUTS:
        return name
    letters = text.upper()
    is_valid = re.fullmatch("[BTHWDL]+", letters) and letters.count("D") == 1
    return letters if is_valid and letters.count("B") < 2 and letters.count("L") < 2 else None


def axes_of(layout: str | None, shape: Sequence[int]) -> str | None:
    """A letter for each axis of a tensor that is stored as `layout`; None if its shape doesn't allow that."""
    rank = len(shape)
    if layout and layout not in NAMED_LAYOUTS:
        letters, spare = layout.replace("H", "T").replace("W", "T"), rank - len(layout)
        if spare >= 0 and math.prod(shape[:spare]) == 1:
            return "1" * spare + letters
        if "B" in layout and rank == 2:
            return "BD"  # a pooled feature beside those that the layout is for
        return "D" if "B" not in layout and rank == 1 else None
    if rank <= 2:
        return "BD" if rank == 2 else None
    if layout == "channels-first":
        return "BD" + "T" * (rank - 2)
    if layout == "channels-last":
        return "B" + "T" * (rank - 2) + "D"
    return ({3: "TBD", 4: "FBTD"} if layout == "time-first" else {3: "BTD", 4: "BFTD"}).get(rank)


def usual_layouts(rank: int) -> Sequence[str]:
    return _USUAL.get(rank, ("channels-first", "channels-last"))


def layout_choice(layout: str, name: str | None = None, certain: bool = False) -> Choice:
    meaning = _MEANINGS[layout] + ("" if ")" in _MEANINGS[layout] else ")")
    return Choice(("--layout", f"{name}={layout}" if name else layout), f"{name or 'it'} is ({meaning}", certain)


def lengths_on(letters: str, axes: str, shape: Sequence[int]) -> tuple[int, ...]:
    """Of the axes that are among `letters`, in stored order."""
    return tuple([length for axis, length in zip(axes, shape, strict=True) if axis in letters])


def split_layers(tensor: Tensor, axes: str) -> list[Tensor]:
    axis = axes.index("L")
    shape, strides = (values[:axis] + values[axis + 1 :] for values in (tensor.shape, tensor.strides))
    return [tensor.view(shape, strides, layer * tensor.strides[axis]) for layer in range(tensor.shape[axis])]


def reader_for(tensor: Tensor, axes: str) -> RowReader:
    return ListReader(tensor) if isinstance(tensor, RaggedTensor) else grid_reader(tensor, axes)


def grid_reader(tensor: Tensor, axes: str) -> GridReader:
    """The tensor as (rows, steps, width). An axis that `axes` lacks has length 1."""
    if axes == "BTD" and tensor.strides[0] >= tensor.strides[2]:
        return GridReader(tensor)
    groups = [
        [i for letter in letters for i, axis in enumerate(axes) if axis == letter] for letters in ("1BF", "T", "D")
    ]
    shape = [math.prod([tensor.shape[axis] for axis in group]) for group in groups]
    strides = [stride for group in groups if (stride := _common_stride(tensor, group)) is not None]
    # With the rows innermost, as in Fortran order, a few rows are spread over the whole file.
    if len(strides) == 3 and (min(shape) <= 1 or strides[0] >= strides[2]):
        return GridReader(tensor.view(shape, strides))
    copy = tensor.transpose([axis for group in groups for axis in group]).row_major()
    return GridReader(copy.reshape(shape))


def _common_stride(tensor: Tensor, group: Sequence[int]) -> int | None:
    """The stride with which some axes can be read as one, if there is any."""
    axes = [axis for axis in group if tensor.shape[axis] != 1]
    for outer, inner in pairwise(axes):
        if tensor.strides[outer] != tensor.strides[inner] * tensor.shape[inner]:
            return None
    return tensor.strides[axes[-1]] if axes else tensor.dtype.itemsize
