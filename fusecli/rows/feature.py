"""A chosen tensor, with its axes and its masks: where its rows are, and which of their steps are real."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fusecli.base.errors import Choice, InputError
from fusecli.base.text import shape_text
from fusecli.files.provenance import Record
from fusecli.files.tensors import RAGGED
from fusecli.rows.catalog import Entry
from fusecli.rows.layouts import NAMED_LAYOUTS, grid_reader, layout_choice, lengths_on, reader_for
from fusecli.rows.padding import NO_STRIDE, BoundMask, MaskKind, in_order, real_steps
from fusecli.rows.readers import PackedReader, RowReader, stored_counts
from fusecli.rows.steps import PerRow, RowIndices, Steps

_SAMPLED_BYTES, _SAMPLED_ROWS, _SAMPLED_ELEMENTS = 16 << 20, 256, 4 << 20


class Packing(NamedTuple):
    """What cuts a tensor of all rows' steps into rows."""

    entry: Entry
    kind: MaskKind
    offsets: np.ndarray


class Feature:
    """Its rows are those of the job. With frames, every frame of a sample is a row."""

    def __init__(self, entry: Entry, layout: str | None, axes: str, packing: Packing | None = None) -> None:
        self.entry, self.name, self.layout, self.axes, self.packing = entry, entry.name, layout, axes, packing
        tensor = entry.tensor
        self.reader = PackedReader(grid_reader(tensor, axes), packing.offsets) if packing else reader_for(tensor, axes)
        self.width, self.has_steps = self.reader.width, "T" in axes
        self.frames = tensor.shape[axes.index("F")] if "F" in axes else None
        self.samples = self.reader.rows if self.frames is None else tensor.shape[axes.index("B")]
        self.is_one_sample = "B" not in axes and not packing
        self.masks: list[BoundMask] = []
        self.is_unpadded = False  # the user said so
        self.is_alone = True  # any other features are just like it, so a flag needn't name it
        self.order: np.ndarray | None = None  # for each row of the job, the stored one
        self.read_with: tuple[RowReader, int] | None = None  # a wider reader that holds it, from that unit on

    @property
    def rows(self) -> int:
        return self.samples * (1 if self.frames is None else self.frames)

    @property
    def shape(self) -> tuple[int, ...]:
        """As it is read: (samples[, frames][, steps], width)."""
        frames = () if self.frames is None else (self.frames,)
        steps = (RAGGED if self.reader.steps is None else self.reader.steps,) if self.has_steps else ()
        return (self.samples, *frames, *steps, self.width)

    @property
    def mask_axes(self) -> str:
        return self.axes.replace("D", "").replace("1", "")

    @property
    def mask_shape(self) -> tuple[int, ...]:
        return lengths_on("BFT", self.axes, self.entry.tensor.shape)

    @property
    def lengths_shape(self) -> tuple[int, ...]:
        return (self.reader.rows,) if self.frames is None else lengths_on("BF", self.axes, self.entry.tensor.shape)

    @property
    def may_have_padding(self) -> bool:
        """Whether a result that keeps its steps needs a mask."""
        is_filled_up = self.reader.steps is None and not self.packing
        return bool(self.masks) or is_filled_up or (self.order is not None and bool((self.order < 0).any()))

    @property
    def row_elements(self) -> int:
        """About how many a row has stored, in this feature or in its largest mask."""
        readers = [self.reader, *(mask.reader for mask in self.masks)]
        return max(1, *(math.ceil(reader.mean_steps * reader.width) for reader in readers))

    @cached_property
    def usual_steps(self) -> int:
        """About how many real ones a row has. In a large tensor, the first rows show how much is padding."""
        if not self.masks or self.entry.tensor.nbytes < _SAMPLED_BYTES:
            return math.ceil(self.reader.mean_steps)
        per_row = max(1, *(int(mask.reader.mean_steps) * mask.reader.width for mask in self.masks))
        steps = self.real_steps(range(min(self.rows, _SAMPLED_ROWS, _SAMPLED_ELEMENTS // per_row + 1)))
        return max(1, steps.total // max(1, steps.rows))

    def stored_steps(self, rows: RowIndices) -> Steps:
        return self.reader.all_steps(in_order(rows, self.order))

    def stored_counts(self, rows: RowIndices) -> PerRow:
        return stored_counts(self.reader, in_order(rows, self.order))

    def real_steps(self, rows: RowIndices) -> Steps:
        stored = self.stored_steps(rows)
        return real_steps(rows, stored, self.masks, self.entry.whole.name) if self.masks else stored

    def row_label(self, row: int) -> str:
        return "{} (time {})".format(*divmod(row, self.frames)) if self.frames else str(row)

    @property
    def name_in_flags(self) -> str | None:
        return None if self.is_alone else self.entry.whole.name

    def no_padding_choice(self) -> Choice:
        if self.is_alone:
            return Choice(("--no-mask",), "there is no padding")
        return Choice(("--mask", f"{self.entry.whole.name}=none"), f"{self.entry.whole.name} has no padding")

    def record(self) -> Record:
        """How it was read, as results and trained weights say."""
        masks = [
            {"name": mask.name, "kind": mask.kind, "stride": mask.stride.every}
            | ({"window": mask.stride.window} if mask.stride.window > 1 else {})
            | ({"value": repr(mask.pad_value)} if mask.kind == "pad-value" else {})
            for mask in self.masks
        ]
        if self.packing:
            masks.append({"name": self.packing.entry.name, "kind": self.packing.kind, "stride": NO_STRIDE.every})
        layout = self.layout or ("TD" if self.is_one_sample else NAMED_LAYOUTS[0])
        return {"name": self.name, "layout": layout, "masks": masks, "rank": len(self.entry.whole.tensor.shape)}


def real_steps_of(features: Sequence[Feature], rows: RowIndices) -> list[Steps]:
    """Features that are masked alike, as the layers of one model are, share the work."""
    found: dict[object, Steps] = {}
    each = []
    for feature in features:
        is_padded_batch = feature.masks and feature.reader.steps is not None
        masks = [(mask.tensor, mask.kind, mask.stride) for mask in feature.masks]
        key = (feature.entry.origin, feature.reader.steps, feature.axes, *masks) if is_padded_batch else feature
        if key not in found:
            found[key] = feature.real_steps(rows)
        each.append(found[key])
    return each


def check_no_empty_axis(name: str, shape: Sequence[int]) -> None:
    if 0 in shape[1:]:
        what = "steps" if shape[-1] else "units"
        hint = "Check the step that made it. Otherwise leave it out with --features."
        raise InputError(f"{name} has no {what}: its shape is {shape_text(shape)}", hint)


def check_same_rows(names: Sequence[str], shapes: Sequence[Sequence[int]]) -> None:
    for name, shape in zip(names, shapes, strict=True):
        if shape[0] != shapes[0][0]:
            agree_on_second = len(shape) == 3 and all(other[1] == shape[1] for other in shapes)
            raise InputError(
                f"the batch sizes differ: {names[0]} has {shapes[0][0]} rows and {name} has {shape[0]}",
                "Choose tensors that belong together with --features, and check --layout.",
                choices=[layout_choice("time-first")] if agree_on_second else (),
            )
