"""`aggregate` on arrays in memory."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fusecli.aggregate import formula
from fusecli.aggregate.api_blocks import blocks_of, is_worth_cutting
from fusecli.aggregate.api_plan import ArrayPlan, plan_for
from fusecli.aggregate.api_rows import Padding, ScaleArray, by_segment, with_real_steps
from fusecli.aggregate.checks import refuse_empty_rows
from fusecli.backends.base import Array, Ops
from fusecli.base.dtypes import F16, DType
from fusecli.base.errors import InputError
from fusecli.base.minifloats import decode
from fusecli.base.slicing import starts_of
from fusecli.base.spelling import options_as_arguments
from fusecli.rows.arrays import can_sum_in_place, padded, rows_of_array, summed_rows_of_array, zeroes_empty_rows
from fusecli.rows.blocks import Rows
from fusecli.rows.steps import EvenSteps

_OPTIONS = "mode pad normalize normalize-each skip skip-last truncate combine segments bidirectional"
_OPTIONS += " mask padding-mask lengths offsets mask-stride empty-rows"
_IN_PYTHON = options_as_arguments({option: option.replace("-", "_") for option in _OPTIONS.split()})
_ALL_STEPS = sys.maxsize  # a row is taken whole
_LARGEST_HALF = 65504


def aggregate_multiscale(
    lstm_output: Sequence[Array] | Array,
    mode: str | Sequence[str] | None = "auto",
    *,
    pad: bool = False,
    normalize: bool = False,
    normalize_each: bool = False,
    skip: int = 0,
    skip_last: int = 0,
    truncate: int | None = None,
    combine: str | Sequence[float] = "concat",
    segments: Any = None,
    bidirectional: bool = False,
    mask: Any = None,
    padding_mask: Any = None,
    lengths: Any = None,
    offsets: Any = None,
    mask_stride: Any = 1,
    empty_rows: str = "error",
) -> Array:
    """Pool or stack scales of (batch, time, units), as `fusecli aggregate` does.

    The scales are torch tensors or NumPy arrays; the result has their kind, dtype and device, and their gradients.
    `mask` (nonzero is real), `padding_mask` (nonzero is padding), `lengths`, `offsets` and `mask_stride` are each one
    value for all scales, or a list with one for each, in which None means no padding. Scales of (all steps, units)
    are cut into rows by `offsets` or `lengths`. With `segments`, the result has a row for each segment of each row.
    """
    arrays: Any = lstm_output if isinstance(lstm_output, (list, tuple)) else [lstm_output]
    kinds: Any = tuple(
        [(type(array), getattr(array, "shape", None), getattr(array, "dtype", None)) for array in arrays]
    )
    padding = Padding(mask, padding_mask, lengths, offsets, mask_stride)
    with _IN_PYTHON:
        options = (pad, normalize, normalize_each, skip, bidirectional, skip_last, truncate)
        may_be_packed = offsets is not None or lengths is not None
        plan = plan_for(kinds, _text(mode), options, _text(combine), segments is not None, may_be_packed)
        aggregate = plan.for_padding(_aggregate) if padding.is_given or segments is not None else _aggregate
        result = aggregate(arrays, plan, padding, segments, zeroes_empty_rows(empty_rows))
    return result if result.dtype == plan.dtype else _narrowed(result, plan.dtype)


def _text(value: Any) -> str:
    if isinstance(value, str) or value is None:
        return str(value)
    return ",".join(item if isinstance(item, str) else repr(float(item)) for item in value)


def _aggregate(
    arrays: Sequence[Array], plan: ArrayPlan, padding: Padding, segments: Any, zero_empty_rows: bool
) -> Array:
    recipe, names = plan.recipe, plan.names
    is_copy = len(arrays) == 1 and not (recipe.totals or recipe.normalize or recipe.normalize_each or recipe.mixes)
    if recipe.rank == 2:
        if is_copy and not (recipe.truncate or padding.is_given or recipe.combine == "stack"):
            return arrays[0]
        arrays = [array[:, None] for array in arrays]
    scales = with_real_steps(arrays, names, padding, is_pooled=recipe.rank == 2)
    if segments is not None:
        scales = by_segment(scales, segments, recipe)
        recipe = replace(recipe, skip=0, skip_last=0)
        plan = plan._replace(recipe=recipe)
    if not zero_empty_rows and (padding.is_given or recipe.skip or recipe.skip_last):
        refuse_empty_rows(names, [scale.steps for scale in scales], recipe, int)
    result = _steps_kept(scales, plan) if recipe.keeps_steps else _pooled(scales, plan)
    is_gathered = is_copy and scales[0].offsets is None and _has_padding(scales)
    if is_copy and not is_gathered:  # never a view of the caller's array
        return result.copy() if isinstance(result, np.ndarray) else result.clone()
    return result


def _has_padding(scales: Sequence[ScaleArray]) -> bool:
    return not all(isinstance(scale.steps, EvenSteps) for scale in scales)


def _pooled(scales: Sequence[ScaleArray], plan: ArrayPlan) -> Array:
    recipe, ops = plan.recipe, plan.ops
    has_padding = _has_padding(scales)
    if has_padding and plan.sums_runs and all(can_sum_in_place(scale.values, scale.steps) for scale in scales):
        sums = [summed_rows_of_array(scale.values, scale.steps, scale.offsets, ops) for scale in scales]
        return formula.pool(sums, recipe, _ALL_STEPS, ops)
    if recipe.totals and (plan.copies_steps or has_padding) and is_worth_cutting(scales):
        wide = plan._replace(widens=True)  # so that all blocks round alike
        return ops.concat([_pooled_whole(block, wide) for block in blocks_of(scales)], 0)
    return _pooled_whole(scales, plan)


def _pooled_whole(scales: Sequence[ScaleArray], plan: ArrayPlan) -> Array:
    return formula.pool(_combined(scales, plan), plan.recipe, _ALL_STEPS, plan.ops)


def _steps_kept(scales: Sequence[ScaleArray], plan: ArrayPlan) -> Array:
    # Blocks of packed rows would each be filled up to another length.
    if _has_padding(scales) and all(scale.offsets is None for scale in scales) and is_worth_cutting(scales):
        return plan.ops.concat([_steps_kept_whole(block, plan) for block in blocks_of(scales)], 0)
    return _steps_kept_whole(scales, plan)


def _steps_kept_whole(scales: Sequence[ScaleArray], plan: ArrayPlan) -> Array:
    recipe, ops = plan.recipe, plan.ops
    joined = formula.side_by_side(_combined(scales, plan), recipe, _ALL_STEPS, ops)
    lengths = np.broadcast_arrays(*[scale.stored_counts for scale in scales], np.zeros(joined.steps.rows, int))
    row_lengths = np.sum(lengths, 0) if recipe.combine == "steps" else np.max(lengths, 0)
    result = joined.read(0, joined.steps.longest).packed
    if recipe.modes == ("sequence",) and all(scale.offsets is not None for scale in scales):
        places = joined.steps.indices(starts_of(row_lengths))
        return ops.spread(result, places, int(row_lengths.sum()))
    longest = int(row_lengths.max()) if len(row_lengths) else max(scale.values.shape[1] for scale in scales)
    result = padded(result, joined.steps, longest, ops)
    return result.reshape(len(result), longest * result.shape[2]) if recipe.modes == ("flatten",) else result


def _combined(scales: Sequence[ScaleArray], plan: ArrayPlan) -> Sequence[Rows]:
    stored = [rows_of_array(scale.values, scale.steps, scale.offsets, plan.ops) for scale in scales]
    if plan.widens:
        stored = [rows.mapped(partial(_widened, dtype=plan.arithmetic, ops=plan.ops), rows.width) for rows in stored]
    return formula.combine_steps(stored, lambda: [scale.stored_counts for scale in scales], plan.recipe, plan.ops)


def _widened(values: Array, dtype: DType, ops: Ops) -> Array:
    is_native_half = isinstance(values, np.ndarray) and values.dtype == np.float16
    return ops.cast(decode(values, F16) if is_native_half else values, dtype)


def _narrowed(result: Array, dtype: Any) -> Array:
    """Sums are made in a wider type, and may not fit on the way back."""
    with np.errstate(over="ignore"):
        narrow = result.astype(dtype) if isinstance(result, np.ndarray) else result.to(dtype)
    fits_any_type = 0 in result.shape or (result.min() >= -_LARGEST_HALF and result.max() <= _LARGEST_HALF)
    if not fits_any_type and ((abs(narrow) == np.inf) & (abs(result) < np.inf)).any():
        raise InputError(f"the result overflows {dtype}", "Convert the scales to a wider type first.")
    return narrow
