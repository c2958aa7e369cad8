"""From the padding arguments of `aggregate_multiscale` to each scale's real steps."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fusecli.aggregate.checks import split_segments, whole_numbers
from fusecli.aggregate.recipe import Recipe
from fusecli.backends.base import Array
from fusecli.base.errors import InputError, UsageError
from fusecli.base.text import shape_text
from fusecli.files.tensors import tensor_of
from fusecli.rows.arrays import mask_of_array, to_host
from fusecli.rows.feature import check_same_rows
from fusecli.rows.packing import offsets_from
from fusecli.rows.padding import (
    NO_STRIDE,
    BoundMask,
    MaskKind,
    Stride,
    check_shared_time_axis,
    parse_stride,
    real_steps,
)
from fusecli.rows.readers import GridReader, PackedReader
from fusecli.rows.steps import EvenSteps, PerRow, Steps, leading_steps

_KINDS: tuple[MaskKind, ...] = ("mask", "padding-mask", "lengths", "offsets")


class Padding(NamedTuple):
    mask: Any
    padding_mask: Any
    lengths: Any
    offsets: Any
    mask_stride: Any

    @property
    def is_given(self) -> bool:
        has_none = self.mask is None and self.padding_mask is None and self.lengths is None and self.offsets is None
        return not has_none or self.mask_stride != 1


class ScaleArray(NamedTuple):
    values: Array
    steps: Steps  # the real ones
    offsets: np.ndarray | None  # if the rows are packed
    stored_counts: PerRow


def with_real_steps(
    arrays: Sequence[Array], names: Sequence[str], padding: Padding, is_pooled: bool
) -> list[ScaleArray]:
    count = len(arrays)
    if not padding.is_given:
        return [ScaleArray(x, EvenSteps(range(len(x)), 0, x.shape[1]), None, x.shape[1]) for x in arrays]
    is_stride_list = isinstance(padding.mask_stride, list | tuple)
    strides = [_stride(one) for one in _for_each(padding.mask_stride, count, "mask_stride", is_stride_list)]
    given = dict(zip(_KINDS, padding, strict=False))
    by_kind = {
        kind: _for_each(one, count, kind.replace("-", "_"), _is_list(one))
        for kind, one in given.items()
        if one is not None
    }
    if not by_kind and set(strides) != {NO_STRIDE}:
        raise UsageError(f"mask_stride can't be {padding.mask_stride}", "It needs a mask or lengths.")
    if "lengths" in by_kind and not _is_list(padding.lengths) and to_host(padding.lengths).max(initial=2) > 1:
        scales = {
            name: (x.shape[1], stride) for name, x, stride in zip(names, arrays, strides, strict=True) if x.ndim == 3
        }
        check_shared_time_axis("lengths", scales)
    found = []
    for i, array in enumerate(arrays):
        own = {kind: each[i] for kind, each in by_kind.items() if each[i] is not None}
        found.append(_real_steps(array, names[i], own, strides[i], is_pooled))
    check_same_rows(names, [(scale.steps.rows,) for scale in found])
    return found


def _real_steps(array: Array, name: str, given: dict[MaskKind, Any], stride: Stride, is_pooled: bool) -> ScaleArray:
    offsets, shape = None, tuple(array.shape[: 1 if is_pooled else -1])
    if array.ndim == 2:
        kind: MaskKind = "offsets" if "offsets" in given else "lengths"
        offsets = offsets_from(tensor_of(to_host(given.pop(kind, ()))), kind, kind, stride, name, len(array))
        stored = leading_steps(range(len(offsets) - 1), np.diff(offsets))
    elif "offsets" in given:
        raise InputError(
            f"offsets cut (all steps, units) into rows, but {name} is {shape_text(array.shape)}", "Give lengths."
        )
    else:
        stored = EvenSteps(range(len(array)), 0, array.shape[1])
    masks = [_mask(values, kind, shape, name, stride, offsets) for kind, values in given.items()]
    return ScaleArray(array, real_steps(stored.stored_rows, stored, masks, name), offsets, stored.counts)


def _mask(
    values: Any, kind: MaskKind, shape: tuple[int, ...], owner: str, stride: Stride, offsets: np.ndarray | None
) -> BoundMask:
    name = kind.replace("-", "_")
    if offsets is None:
        return mask_of_array(values, kind, name, shape, owner, stride)
    if kind == "lengths":
        return mask_of_array(values, kind, name, (len(offsets) - 1,), owner, stride)
    mask = mask_of_array(values, kind, name, shape, owner)
    return mask._replace(reader=PackedReader(GridReader(mask.tensor.reshape((1, *shape, 1))), offsets))


def by_segment(scales: Sequence[ScaleArray], segments: Any, recipe: Recipe) -> list[ScaleArray]:
    first = scales[0]
    ids, counts = to_host(segments), np.broadcast_to(first.stored_counts, first.steps.rows)
    wanted = (len(counts), int(np.max(first.stored_counts))) if first.offsets is None else (int(counts.sum()),)
    if ids.dtype == object:  # a tokenizer's word_ids() has None at special tokens
        ids = ids.astype("f8")
    if ids.shape != wanted or not all(np.array_equal(first.stored_counts, one.stored_counts) for one in scales):
        raise InputError(
            f"segments is {shape_text(ids.shape)}, but the scales need {shape_text(wanted)}, all alike",
            "Give an integer for each step.",
        )
    each = split_segments([scale.steps for scale in scales], whole_numbers(ids.ravel(), "segments"), counts, recipe)[0]
    return [scale._replace(steps=steps) for scale, steps in zip(scales, each, strict=True)]


def _is_list(value: Any) -> bool:
    """A list of numbers is one mask; a list of arrays is one for each scale."""
    return isinstance(value, list | tuple) and any(item is None or getattr(item, "ndim", 0) for item in value)


def _for_each(value: Any, count: int, name: str, is_list: bool) -> Sequence[Any]:
    if not is_list:
        return [value] * count
    if len(value) != count:
        raise UsageError(
            f"{name} has {len(value)} entries for {count} scales", "Give one for each scale, or one for all."
        )
    return value


def _stride(value: Any) -> Stride:
    return NO_STRIDE if value is None else parse_stride(value if isinstance(value, str) else str(operator.index(value)))
