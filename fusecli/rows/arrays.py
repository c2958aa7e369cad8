"""Rows of arrays that are in memory, with a caller's masks, whatever kind of array those are."""

from typing import Any

import numpy as np

from fusecli.backends.base import Array, Ops, Tokens
from fusecli.base.errors import InputError, UsageError
from fusecli.base.text import shape_text
from fusecli.files.tensors import tensor_of
from fusecli.rows.blocks import Rows, as_tokens
from fusecli.rows.layouts import grid_reader
from fusecli.rows.padding import NO_STRIDE, BoundMask, MaskKind, Stride, are_shares, squeezed
from fusecli.rows.steps import EvenSteps, PerRow, Steps, as_array


def to_host(values: Any) -> np.ndarray:
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        return (values.float() if values.is_floating_point() and values.itemsize < 4 else values).numpy()
    host = np.asarray(values)
    return host.astype("f4") if host.dtype.kind == "V" and "float" in host.dtype.name else host  # ml_dtypes' own


def mask_of_array(
    values: Any, kind: MaskKind, name: str, shape: tuple[int, ...], owner: str, stride: Stride = NO_STRIDE
) -> BoundMask:
    """`shape` is the feature's without its last axis: (rows,), (rows, steps) or (samples, frames, steps)."""
    host, wanted = to_host(values), shape[:1] if kind == "lengths" else shape
    found = as_read = squeezed(host.shape, wanted)
    if kind != "lengths" and len(found) == len(wanted) > 1:
        as_read = (*found[:-1], int(stride.steps(found[-1])))
    if as_read != wanted or host.dtype.kind not in "biuf":
        raise InputError(
            f"{name} is {shape_text(found)}, but {owner} needs {shape_text(wanted)}",
            "A mask has its feature's shape without the last axis, and lengths have a number for each row. "
            "Give a list with one for each scale, or a --mask-stride for scales made by x[:, ::N].",
        )
    tensor = tensor_of(host.reshape(found))
    reader = grid_reader(tensor, ("B", "BT", "BFT")[len(found) - 1])
    return BoundMask(name, kind, tensor, reader, stride, in_shares=kind == "lengths" and are_shares(host))


def rows_of_array(values: Array, steps: Steps, offsets: np.ndarray | None, ops: Ops) -> Rows:
    """`values` is (rows, steps, width); with `offsets` it is (all rows' steps, width)."""
    return Rows(steps, values.shape[-1], lambda first, stop: _read(values, steps, first, stop, ops, offsets))


def _read(values: Array, steps: Steps, first: PerRow, stop: PerRow, ops: Ops, offsets: np.ndarray | None) -> Tokens:
    steps = steps.between(first, stop)
    if offsets is not None:
        is_whole = steps.total == len(values) and isinstance(steps.stored_rows, range)
        return as_tokens(
            values if is_whole else ops.take(values, steps.indices(_row_starts(values, steps, offsets))), steps
        )
    if isinstance(steps, EvenSteps) and isinstance(steps.stored_rows, range) and steps.counts:
        return Tokens(
            values if steps.counts == values.shape[1] else values[:, steps.first : steps.first + steps.counts]
        )
    indices = steps.indices(_row_starts(values, steps, offsets))
    if _rows_adjoin(values):
        return as_tokens(ops.take(_end_to_end(values), indices), steps)
    return as_tokens(values[np.divmod(indices, values.shape[1])], steps)


def can_sum_in_place(values: Array, steps: Steps) -> bool:
    """As when each row is padded at its ends only."""
    return _rows_adjoin(values) and bool(np.diff(steps.row).all())


def summed_rows_of_array(values: Array, steps: Steps, offsets: np.ndarray | None, ops: Ops) -> Rows:
    """Reading them gives a single step for each row: the sum of those that were asked for."""
    row_starts = _row_starts(values, steps, offsets)

    def read(first: PerRow, stop: PerRow) -> Tokens:
        some = steps.between(first, stop)
        return Tokens(ops.sum_runs(_end_to_end(values), row_starts + some.bounds()[0], some.each_count)[:, None])

    return Rows(steps, values.shape[-1], read)


def _row_starts(values: Array, steps: Steps, offsets: np.ndarray | None) -> np.ndarray:
    """Among all stored steps, end to end."""
    stored_rows = as_array(steps.stored_rows)
    return stored_rows * values.shape[1] if offsets is None else offsets[stored_rows]


def _rows_adjoin(values: Array) -> bool:
    """If they don't, putting them end to end copies them all."""
    strides = values.stride() if hasattr(values, "stride") else values.strides
    return values.ndim == 2 or strides[0] == strides[1] * values.shape[1]


def _end_to_end(values: Array) -> Array:
    return values if values.ndim == 2 else values.reshape(len(values) * values.shape[1], values.shape[2])


def padded(packed: Array, steps: Steps, length: int, ops: Ops) -> Array:
    """(real steps, width) -> (rows, length, width), with zeros at padding."""
    if steps.total < steps.rows * length:
        packed = ops.spread(packed, steps.indices(np.arange(steps.rows) * length), steps.rows * length)
    return packed.reshape(steps.rows, length, packed.shape[-1])


def zeroes_empty_rows(empty_rows: str) -> bool:
    if empty_rows not in ("error", "zero"):
        raise UsageError(f"empty_rows can't be {empty_rows!r}", 'Give "error" or "zero".')
    return empty_rows == "zero"
