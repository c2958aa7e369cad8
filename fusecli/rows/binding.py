"""Fitting a tensor to a feature as its mask, and saying why it doesn't fit."""

import math
from collections.abc import Sequence

from fusecli.base.errors import Choice, InputError
from fusecli.base.text import listed, shape_text
from fusecli.files.tensors import RaggedTensor, Tensor
from fusecli.rows.catalog import Entry
from fusecli.rows.feature import Feature
from fusecli.rows.layouts import axes_of, grid_reader, layout_choice, lengths_on, usual_layouts
from fusecli.rows.padding import NO_STRIDE, BoundMask, MaskKind, Stride, are_shares, squeezed, stride_choices
from fusecli.rows.readers import ListReader, PackedReader, RowReader


def bind(feature: Feature, entry: Entry, kind: MaskKind, stride: Stride, rows: int | None = None) -> BoundMask | None:
    """`entry` as a mask of `feature`, if its shape fits. It has `rows` rows, if that may differ from the feature's."""
    tensor = entry.tensor.typed()
    if tensor.dtype.kind not in ("float", "integer"):
        raise InputError(
            f"{entry.name} is of type {tensor.dtype.name}, which can't be read as padding",
            "Otherwise save it as a tensor of numbers.",
            choices=[feature.no_padding_choice()],
        )
    if kind != "lengths":
        reader = step_reader(feature, tensor, stride, rows)
        return BoundMask(entry.name, kind, entry.tensor, reader, stride) if reader else None
    wanted = feature.lengths_shape if rows is None else (rows,)
    if not feature.has_steps or (squeezed(tensor.shape, wanted) or (1,)) != wanted:
        return None
    reader = grid_reader(tensor.reshape(wanted), "".join(axis for axis in feature.axes if axis in "BF") or "B")
    in_shares = tensor.dtype.kind == "float" and are_shares(tensor.values())
    return BoundMask(entry.name, kind, entry.tensor, reader, stride, in_shares=in_shares)


def step_reader(
    feature: Feature, tensor: Tensor, stride: Stride = NO_STRIDE, rows: int | None = None
) -> RowReader | None:
    """For a tensor with a number for each of the feature's steps."""
    rows = feature.reader.rows if rows is None else rows
    if isinstance(tensor, RaggedTensor):  # its rows' lengths are checked as they are read
        return ListReader(tensor) if feature.has_steps and tensor.shape[::2] == (rows,) else None
    axes, wanted = feature.mask_axes, list(feature.mask_shape)
    if "B" in axes and "F" not in axes:
        wanted[axes.index("B")] = rows
    if axes.count("T") > 1 and len(squeezed(tensor.shape, (rows, 0))) <= 2 and "F" not in axes:
        steps = math.prod(lengths_on("T", axes, wanted))  # positions that are flattened already
        if steps in tensor.shape:
            axes, wanted = ("BT", [rows, steps]) if "B" in axes else ("T", [steps])
    shape = squeezed(tensor.shape, wanted)
    if len(shape) != len(wanted):
        return None
    as_read = list(shape)
    if isinstance(feature.entry.tensor, RaggedTensor):
        as_read[1] = wanted[1]
    elif stride != NO_STRIDE:
        if axes.count("T") != 1 or feature.packing:
            return None
        as_read[axes.index("T")] = int(stride.steps(shape[axes.index("T")]))
    if as_read != wanted:
        return None
    reader = grid_reader(tensor if shape == tensor.shape else tensor.reshape(shape), axes)
    return PackedReader(reader, feature.packing.offsets) if feature.packing else reader


def misfit_error(entry: Entry, kind: MaskKind, features: Sequence[Feature]) -> InputError:
    needs = listed(
        f"{feature.name} needs {shape_text(feature.lengths_shape if kind == 'lengths' else feature.mask_shape)}"
        if feature.has_steps or kind != "lengths"
        else f"{feature.name} has no steps"
        for feature in features
    )
    what, shape = "lengths" if kind == "lengths" else "mask", shape_text(entry.tensor.shape)
    cause = f"the {what} {entry.name} is {shape}, but {needs}"
    if (
        features[0].layout
        and (layouts := _fitting_layouts(entry, kind, features[0]))
        and not _ways_to_fit(entry, kind, features[0])
    ):
        return InputError(cause, f"Check --layout {features[0].layout}: it would fit {' or '.join(layouts)}.")
    return InputError(
        cause,
        f"A mask is stored like its feature. Say whose it is with --{kind} FEATURE={entry.name}; "
        "check --layout and --mask-stride.",
        choices=[*_ways_to_fit(entry, kind, features[0]), features[0].no_padding_choice()],
    )


def _fitting_layouts(entry: Entry, kind: MaskKind, feature: Feature) -> list[str]:
    stored, fitting = feature.entry.whole.tensor.shape, []
    for layout in usual_layouts(len(stored)):
        axes = axes_of(layout, stored) or ""
        wanted = lengths_on("B" if kind == "lengths" else "BT", axes, stored) or (1,)
        if axes and (squeezed(entry.tensor.shape, wanted) or (1,)) == wanted:
            fitting.append(layout)
    return fitting


def _ways_to_fit(entry: Entry, kind: MaskKind, feature: Feature) -> list[Choice]:
    shape, name = entry.tensor.shape, feature.name_in_flags
    if kind != "lengths" and feature.has_steps and shape == feature.lengths_shape and not feature.is_one_sample:
        return [Choice(("--lengths", entry.name), "it counts each row's steps")]
    if kind == "lengths" and shape == feature.mask_shape:
        return polarity_choices(entry)
    choices = [] if feature.layout else [layout_choice(one, name) for one in _fitting_layouts(entry, kind, feature)]
    found = squeezed(shape, feature.mask_shape)
    if kind != "lengths" and feature.mask_axes.count("T") == 1 and len(found) == len(feature.mask_shape):
        axis = feature.mask_axes.index("T")
        if found[:axis] + found[axis + 1 :] == feature.mask_shape[:axis] + feature.mask_shape[axis + 1 :]:
            strides = stride_choices(name, found[axis], feature.mask_shape[axis])
            choices += [choice._replace(certain=not choices) for choice in strides]
    return choices


def polarity_choices(entry: Entry, owner: Entry | None = None, likely: MaskKind | None = None) -> list[Choice]:
    value = f"{owner.name}={entry.name}" if owner else entry.name
    real = Choice(("--mask", value), f"nonzero is real in {entry.name}", likely == "mask")
    padding = Choice(("--padding-mask", value), f"nonzero is padding in {entry.name}", likely == "padding-mask")
    return [padding, real] if likely == "padding-mask" else [real, padding]
