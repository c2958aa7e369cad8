"""`aggregate` on arrays in memory."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from fusecli.aggregate import formula
from fusecli.aggregate.api_blocks import blocks_of, is_worth_cutting
from fusecli.aggregate.api_rows import Padding, ScaleArray, by_segment, with_real_steps
from fusecli.aggregate.checks import refuse_empty_rows
from fusecli.aggregate.recipe import Recipe, parse_combination, parse_modes
from fusecli.backends.base import Array, Ops
from fusecli.backends.numpy_backend import NumpyOps
from fusecli.base.dtypes import F16, F32, F64, DType, from_common_name
from fusecli.base.errors import InputError
from fusecli.base.minifloats import decode
from fusecli.base.spelling import options_as_arguments
from fusecli.base.text import listed, shape_text
from fusecli.files.tensors import RAGGED
from fusecli.rows.arrays import can_sum_in_place, padded, rows_of_array, summed_rows_of_array, zeroes_empty_rows
from fusecli.rows.blocks import Rows
from fusecli.rows.feature import check_same_rows
from fusecli.rows.steps import EvenSteps

_NUMPY = NumpyOps()
_OPTIONS = "mode pad normalize normalize-each skip skip-last truncate combine segments bidirectional"
_OPTIONS += " mask padding-mask lengths offsets mask-stride empty-rows"
_IN_PYTHON = options_as_arguments({option: option.replace("-", "_") for option in _OPTIONS.split()})
_ALL_STEPS = sys.maxsize  # arrays in memory are taken whole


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
        plan = _plan(kinds, _text(mode), options, _text(combine), segments is not None, may_be_packed)
        aggregate = plan.for_padding(_aggregate) if padding.is_given or segments is not None else _aggregate
        result = aggregate(arrays, plan, padding, segments, zeroes_empty_rows(empty_rows))
    return result if result.dtype == plan.dtype else _narrowed(result, plan.dtype)


def _text(value: Any) -> str:
    if isinstance(value, str) or value is None:
        return str(value)
    return ",".join(item if isinstance(item, str) else repr(float(item)) for item in value)


class _Plan(NamedTuple):
    recipe: Recipe
    names: list[str]
    ops: Ops
    dtype: Any  # the result's
    arithmetic: DType
    widen_to: DType | None
    copies_steps: bool  # in pooling them, even without padding
    for_padding: Callable[[Any], Any] = lambda function: function


@lru_cache(maxsize=256)
def _plan(
    kinds: tuple[tuple[type, Any, Any], ...],
    mode: str,
    options: Any,
    combine: str,
    has_segments: bool,
    may_be_packed: bool,
) -> _Plan:
    """All that follows from shapes and options. It is cached, since on small tensors it takes longer than the work."""
    segments = "segments" if has_segments else None
    recipe = replace(Recipe(parse_modes(mode), *options), combine=parse_combination(combine), segments=segments)
    types, shapes, dtypes = zip(*kinds, strict=True) if kinds else ((), (), ())
    on_numpy = all(issubclass(kind, np.ndarray) for kind in types)
    if not kinds or not (on_numpy or all(hasattr(kind, "requires_grad") for kind in types)):
        given = ", ".join(kind.__name__ for kind in types) or "nothing"
        raise InputError(f"the scales are {given}", "Give a list of torch tensors, or of NumPy arrays.")
    names = [f"scale {i}" for i in range(len(kinds))]
    known = [from_common_name(dtype.name if on_numpy else str(dtype).removeprefix("torch.")) for dtype in dtypes]
    for name, dtype, one in zip(names, dtypes, known, strict=True):
        if one.kind != "float":
            raise InputError(f"{name} is {dtype}, which can't be a feature", "Convert it to a floating-point type.")
    _check_shapes(names, shapes, recipe, may_be_packed)
    wide = F64 if F64 in known else F32
    result = known[0] if len(set(known)) == 1 and known[0].bits > 8 else wide
    # Norms and mixtures of 16-bit values would overflow, or be rounded again and again.
    needs_room = (result == F16 and (recipe.normalize or recipe.normalize_each)) or (result.bits == 16 and recipe.mixes)
    widen_to = wide if set(known) != {result} or needs_room or (on_numpy and result == F16) else None
    reduces_in_place = recipe.totals <= ({"max"} if result == F16 else {"sum", "max"})
    copies_steps = bool(widen_to) or not reduces_in_place or recipe.mixes_steps or recipe.combine == "steps"
    if on_numpy:
        return _Plan(recipe, names, _NUMPY, np.dtype(result.storage), wide, widen_to, copies_steps)
    import torch

    from fusecli.backends.torch_ops import TorchOps, uncompiled

    return _Plan(
        recipe, names, TorchOps(), getattr(torch, result.common_name), wide, widen_to, copies_steps, uncompiled
    )


def _check_shapes(names: Sequence[str], shapes: Sequence[Sequence[int]], recipe: Recipe, may_be_packed: bool) -> None:
    packs = may_be_packed and recipe.rank == 3
    as_read = [(0, RAGGED, shape[1]) if packs and len(shape) == 2 else shape for shape in shapes]
    if {len(shape) for shape in as_read} not in ({2}, {3}):
        raise InputError(f"the scales are {listed(map(shape_text, shapes))}", "Give (batch, time, units) for each.")
    recipe.check_scales(names, as_read)
    if not any(RAGGED in shape for shape in as_read):
        check_same_rows(names, shapes)


def _aggregate(arrays: Sequence[Array], plan: _Plan, padding: Padding, segments: Any, zero_empty_rows: bool) -> Array:
    recipe, names = plan.recipe, plan.names
    is_copy = len(arrays) == 1 and not (recipe.totals or recipe.normalize or recipe.normalize_each or recipe.mixes)
    if recipe.rank == 2:
        if is_copy and not (recipe.truncate or padding.is_given or recipe.combine == "stack"):
            return arrays[0]
        arrays = [array[:, None] for array in arrays]
    scales = with_real_steps(arrays, names, padding, is_pooled=recipe.rank == 2)
    if segments is not None:
        scales = by_segment(scales, segments, recipe)
        plan = plan._replace(recipe=(recipe := replace(recipe, skip=0, skip_last=0)))
    if not zero_empty_rows and (padding.is_given or recipe.skip or recipe.skip_last):
        refuse_empty_rows(names, [scale.steps for scale in scales], recipe, int)
    result = _steps_kept(scales, plan) if recipe.keeps_steps else _pooled(scales, plan)
    return result * 1 if is_copy else result  # never a view of the caller's array


def _pooled(scales: Sequence[ScaleArray], plan: _Plan) -> Array:
    recipe, ops = plan.recipe, plan.ops
    if recipe.totals and (plan.copies_steps or not all(isinstance(scale.steps, EvenSteps) for scale in scales)):
        if recipe.only_sums and not plan.widen_to and all(can_sum_in_place(one.values, one.steps) for one in scales):
            sums = [summed_rows_of_array(scale.values, scale.steps, scale.offsets, ops) for scale in scales]
            return formula.pool(sums, recipe, _ALL_STEPS, ops)
        if is_worth_cutting(scales):
            wide = plan._replace(widen_to=plan.arithmetic)  # so that all blocks round alike
            return ops.concat([_pooled_whole(block, wide) for block in blocks_of(scales)], 0)
    return _pooled_whole(scales, plan)


def _pooled_whole(scales: Sequence[ScaleArray], plan: _Plan) -> Array:
    return formula.pool(_combined(scales, plan), plan.recipe, _ALL_STEPS, plan.ops)


def _steps_kept(scales: Sequence[ScaleArray], plan: _Plan) -> Array:
    recipe, ops = plan.recipe, plan.ops
    joined = formula.side_by_side(_combined(scales, plan), recipe, _ALL_STEPS, ops)
    lengths = np.broadcast_arrays(*[scale.stored_counts for scale in scales], np.zeros(joined.steps.rows, int))
    row_lengths = np.sum(lengths, 0) if recipe.combine == "steps" else np.max(lengths, 0)
    result = joined.read(0, joined.steps.longest).packed
    if recipe.modes == ("sequence",) and all(scale.offsets is not None for scale in scales):
        places = joined.steps.indices(np.cumsum(row_lengths) - row_lengths)
        return ops.spread(result, places, int(row_lengths.sum()))
    longest = int(row_lengths.max()) if len(row_lengths) else max(scale.values.shape[1] for scale in scales)
    result = padded(result, joined.steps, longest, ops)
    return result.reshape(len(result), longest * result.shape[2]) if recipe.modes == ("flatten",) else result


def _combined(scales: Sequence[ScaleArray], plan: _Plan) -> Sequence[Rows]:
    stored = [rows_of_array(scale.values, scale.steps, scale.offsets, plan.ops) for scale in scales]
    if plan.widen_to:
        stored = [rows.mapped(partial(_widened, dtype=plan.widen_to, ops=plan.ops), rows.width) for rows in stored]
    return formula.combine_steps(stored, lambda: [scale.stored_counts for scale in scales], plan.recipe, plan.ops)


def _widened(values: Array, dtype: DType, ops: Ops) -> Array:
    is_native_half = ops is _NUMPY and values.dtype == np.float16
    return ops.cast(decode(values, F16) if is_native_half else values, dtype)


def _narrowed(result: Array, dtype: Any) -> Array:
    """Sums are made in a wider type, and may not fit on the way back."""
    with np.errstate(over="ignore"):
        narrow = result.astype(dtype) if isinstance(result, np.ndarray) else result.to(dtype)
    if ((abs(narrow) == np.inf) & (abs(result) < np.inf)).any():
        raise InputError(f"the result overflows {dtype}", "Convert the scales to a wider type first.")
    return narrow
