"""`aggregate` on arrays in memory."""

import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from fusecli.aggregate import formula as aggregation
from fusecli.aggregate.recipe import Recipe, parse_modes
from fusecli.backends.base import Array, Ops
from fusecli.backends.numpy_backend import NumpyOps
from fusecli.base.dtypes import F16, F32, F64, DType, from_common_name
from fusecli.base.errors import InputError, UsageError
from fusecli.base.minifloats import decode
from fusecli.rows.arrays import to_host, zeroes_empty_rows
from fusecli.rows.padding import (
    MaskKind,
    Padding,
    check_one_clock,
    empty_row_error,
    real_from_lengths,
    real_from_mask,
)

_NUMPY = NumpyOps()


def aggregate_multiscale(
    lstm_output: Sequence[Array] | Array,
    mode: str | Sequence[str] | None = "auto",
    *,
    pad: bool = False,
    normalize: bool = False,
    normalize_each: bool = False,
    skip: int = 0,
    bidirectional: bool = False,
    mask: Any = None,
    padding_mask: Any = None,
    lengths: Any = None,
    mask_stride: int | Sequence[int] = 1,
    empty_rows: str = "error",
) -> Array:
    """Pool or stack scales of (batch, time, units), as `fusecli aggregate` does.

    The scales are torch tensors or NumPy arrays; the result has their kind, dtype and device, and their gradients.
    `mask` (nonzero is real), `padding_mask` (nonzero is padding), `lengths` and `mask_stride` are each one value for
    all scales, or a list with one for each, in which None means no padding.
    """
    arrays: Any = lstm_output if isinstance(lstm_output, (list, tuple)) else [lstm_output]
    kinds: Any = tuple(
        [(type(array), getattr(array, "shape", None), getattr(array, "dtype", None)) for array in arrays]
    )
    mode = ",".join(mode) if isinstance(mode, (list, tuple)) else mode
    recipe, shape, ops, dtype, widen_to = _plan(kinds, mode, pad, normalize, normalize_each, skip, bidirectional)
    padded = skip or mask is not None or padding_mask is not None or lengths is not None or mask_stride != 1
    zero_empty = zeroes_empty_rows(empty_rows)
    if recipe.rank == 2:
        if len(arrays) == 1 and not (normalize or normalize_each or padded):
            return arrays[0]
        arrays = [array[:, None] for array in arrays]
    if widen_to:
        arrays = [ops.cast(array, widen_to) for array in arrays]
    scales = list(map(_NumpyScale if ops is _NUMPY else _Scale, arrays))
    if padded:
        given: dict[MaskKind, Any] = {"mask": mask, "padding-mask": padding_mask, "lengths": lengths}
        _add_padding(scales, given, mask_stride, recipe, zero_empty)

    if recipe.keeps_steps:
        span = slice(0, max([scale.length for scale in scales]))
        result = aggregation.stack(scales, span, recipe, aggregation.flatten_divisors(scales, recipe, ops), ops)
        result = result.reshape(shape) if len(shape) == 2 else result
    else:
        result = aggregation.pool(scales, recipe, ops)
    if len(arrays) == 1 and not recipe.reductions:
        result = result * 1  # not a view of the caller's array
    return result if result.dtype == dtype else _narrowed(result, dtype)


class _Plan(NamedTuple):
    recipe: Recipe
    shape: tuple[int, ...]
    ops: Ops
    dtype: Any  # the result's
    widen_to: DType | None


@lru_cache(maxsize=256)
def _plan(kinds: tuple[tuple[type, Any, Any], ...], mode: str | None, *options: Any) -> _Plan:
    """All that follows from shapes and options. It is cached, since on small tensors it takes longer than the work."""
    recipe = Recipe(parse_modes(str(mode)), *options)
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
    shape, wide = recipe.result_shape(names, shapes), F64 if F64 in known else F32
    result = known[0] if len(set(known)) == 1 and known[0].bits > 8 else wide
    # The norm of float16 values may not fit float16.
    widen = set(known) != {result} or (result == F16 and (recipe.normalize or recipe.normalize_each))
    if on_numpy:
        return _Plan(recipe, shape, _NUMPY, np.dtype(result.storage), wide if widen else None)
    import torch

    from fusecli.backends.torch_ops import TorchOps

    return _Plan(recipe, shape, TorchOps(), getattr(torch, result.common_name), wide if widen else None)


def _narrowed(result: Array, dtype: Any) -> Array:
    """Sums of 16-bit scales are made in float32, and may not fit on the way back."""
    with np.errstate(over="ignore"):
        narrow = result.astype(dtype) if isinstance(result, np.ndarray) else result.to(dtype)
    if ((abs(narrow) == np.inf) & (abs(result) < np.inf)).any():
        raise InputError(f"the result overflows {dtype}", "Convert the scales to float32 first.")
    return narrow


class _Scale:
    __slots__ = ("_values", "length", "padding")

    def __init__(self, values: Array) -> None:
        self._values, self.length = values, values.shape[1]
        self.padding: Padding | None = None

    @property
    def spans(self) -> Sequence[slice]:
        return (slice(0, self.length),)

    @property
    def rows(self) -> int:
        return len(self._values)

    def steps(self, span: slice) -> Array:
        return self._values  # in memory, every span is the whole scale

    def step(self, index: int | np.ndarray) -> Array:
        return self._values[:, index] if isinstance(index, int) else self._values[np.arange(len(index)), index]


class _NumpyScale(_Scale):
    __slots__ = ()

    def steps(self, span: slice) -> Array:
        if self._values.dtype == np.float16:
            return decode(self._values, F16)
        return self._values if self.padding is None else self._values.copy()  # NumPy fills padding in place


def _for_each(value: Any, count: int, name: str, is_one: bool) -> Sequence[Any]:
    if is_one:
        return [value] * count
    if len(value) != count:
        raise UsageError(
            f"{name} has {len(value)} entries for {count} scales", "Give one for each scale, or one for all."
        )
    return value


def _add_padding(
    scales: Sequence[_Scale],
    given: dict[MaskKind, Any],
    mask_stride: int | Sequence[int],
    recipe: Recipe,
    zero_empty: bool,
) -> None:
    each = _for_each(mask_stride, len(scales), "mask_stride", not isinstance(mask_stride, list | tuple))
    strides = [1 if stride is None else operator.index(stride) for stride in each]
    if min(strides) < 1 or (max(strides) > 1 and all(value is None for value in given.values())):
        raise UsageError(f"mask_stride can't be {mask_stride}", "It is 1 or more, and needs a mask or lengths.")
    names = [f"scale {i}" for i in range(len(scales))]
    reals: list[np.ndarray | None] = [None] * len(scales)
    for kind, value in given.items():
        if value is None:
            continue
        # A list of numbers is one mask; a list of arrays is one for each scale.
        shared = not isinstance(value, list | tuple) or not any(
            item is None or getattr(item, "ndim", 0) for item in value
        )
        if shared and kind == "lengths":
            check_one_clock(kind, {names[i]: (scale.length, strides[i]) for i, scale in enumerate(scales)})
        for i, one in enumerate(_for_each(value, len(scales), kind, shared)):
            if one is not None:
                real, before = _real(one, kind, scales[i], strides[i], names[i], recipe.rank), reals[i]
                reals[i] = real if before is None else real & before
    for name, scale, known in zip(names, scales, reals, strict=True):
        if known is None and not recipe.skip:
            continue
        whole = np.ones((scale.rows, scale.length), bool) if known is None else known
        scale.padding = Padding.of(whole, recipe.skip)
        if not zero_empty and (row := scale.padding.empty_row) is not None:
            raise empty_row_error(row, f"step in {name}")


def _real(value: Any, kind: MaskKind, scale: _Scale, stride: int, owner: str, rank: int) -> np.ndarray:
    if kind == "lengths":
        return real_from_lengths(to_host(value, kind, (scale.rows,), owner), kind, scale.length, scale.spans[0], stride)
    if rank == 2:
        return real_from_mask(to_host(value, kind, (scale.rows,), owner)[:, None], kind, kind)
    strided = to_host(value, kind, (scale.rows, -1), owner)[:, ::stride]
    hint = "Give a list with a mask for each scale, or a mask_stride for scales made by x[:, ::N]."
    return real_from_mask(to_host(strided, kind, (scale.rows, scale.length), owner, hint), kind, kind)
