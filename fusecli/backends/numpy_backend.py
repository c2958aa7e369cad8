"""NumPy's primitives, which CuPy shares."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from types import ModuleType

import numpy as np

from fusecli.backends import base
from fusecli.backends.base import Array, Band, Lane, Tokens
from fusecli.backends.tokens import groups_of
from fusecli.base.dtypes import F16, F64, DType
from fusecli.base.heap import recycle_freed_blocks
from fusecli.base.minifloats import decode, encode
from fusecli.base.slicing import starts_of

# BLAS adds one step after another, so its rounding grows with their number. Longer sums are made in two levels.
_STEPS_PER_SUM = 256
_ONES = {size: np.ones(_STEPS_PER_SUM, f"f{size}") for size in (4, 8)}
# A row with so many elements repays a call of its own. Shorter ones are gathered with others of their length.
_LONG_ROW = 1 << 13
HALVES_WORTH_COMPILING = 2e8
_NARROW = 4  # up to this width, a row is reduced faster column by column


class NumpyOps:
    xp: ModuleType = np

    def from_host(self, values: np.ndarray, like: Array) -> Array:
        return self.xp.asarray(np.asarray(values, like.dtype))

    def zeros(self, shape: Sequence[int], like: Array) -> Array:
        return self.xp.zeros(shape, like.dtype)

    def empty(self, shape: Sequence[int], like: Array) -> Array:
        return self.xp.empty(shape, like.dtype)

    def cast(self, values: Array, dtype: DType) -> Array:
        return values.astype(dtype.storage, copy=False)

    def add(self, left: Array, right: Array) -> Array:
        left += right
        return left

    def concat(self, parts: Sequence[Array], axis: int) -> Array:
        return parts[0] if len(parts) == 1 else self.xp.concatenate(parts, axis)

    def take(self, values: Array, indices: np.ndarray) -> Array:
        return values[self.xp.asarray(indices)]

    def spread(self, values: Array, indices: np.ndarray, length: int) -> Array:
        spread = self.zeros((length, *values.shape[1:]), values)
        spread[self.xp.asarray(indices)] = values
        return spread

    def fill_unless(self, values: Array, kept: np.ndarray, filler: float) -> Array:
        dropped = self.xp.asarray(~kept).reshape(kept.shape + (1,) * (values.ndim - kept.ndim))
        self.xp.copyto(values, filler, where=dropped)
        return values

    def max(self, values: Array, axis: int) -> Array:
        return values.max(axis)

    def maximum(self, left: Array, right: Array) -> Array:
        return self.xp.maximum(left, right)

    def at_least(self, values: Array, lowest: float) -> Array:
        return self.xp.maximum(values, lowest, out=values)

    def exp2(self, values: Array) -> Array:
        values *= math.log(2)  # NumPy vectorises exp on more processors than exp2
        return self.xp.exp(values, out=values)

    def log2(self, values: Array) -> Array:
        return self.xp.log2(values)

    def activate(self, values: Array, activation: str) -> Array:
        from fusecli.backends import activations

        return getattr(activations, activation)(values, self.xp)

    def sum_steps(self, tokens: Tokens, weights: np.ndarray | None = None) -> Array:
        if tokens.counts is None:
            return self._sum(tokens.values, weights)
        if self.xp is np and tokens.values.shape[1] <= _NARROW and weights is None:
            return _reduce_columns(np.add, tokens.values, tokens.counts, 0)
        add_up = partial(self._sum, weights=weights)
        return self._reduce_runs(add_up, tokens.values, starts_of(tokens.counts), tokens.counts, 0)

    def sum_runs(self, values: Array, starts: np.ndarray, counts: np.ndarray) -> Array:
        return self._reduce_runs(partial(self._sum, weights=None), values, starts, counts, 0)

    def max_steps(self, tokens: Tokens) -> Array:
        if tokens.counts is None:
            return tokens.values.max(1)
        if self.xp is np and tokens.values.shape[1] <= _NARROW:
            return _reduce_columns(np.maximum, tokens.values, tokens.counts, -np.inf)
        starts = starts_of(tokens.counts)
        return self._reduce_runs(lambda steps: steps.max(-2), tokens.values, starts, tokens.counts, -np.inf)

    def _sum(self, values: Array, weights: np.ndarray | None) -> Array:
        """(..., steps, width) -> (..., width)."""
        *rows, steps, width = values.shape
        if steps == 1 and weights is None:
            return values[..., 0, :].copy()
        if steps <= _STEPS_PER_SUM:
            if weights is None and self.xp is np:
                return _ONES[values.itemsize][:steps] @ values
            return self.from_host(np.ones(steps) if weights is None else weights[:steps], values) @ values
        factors = self.from_host(np.ones(steps, values.dtype) if weights is None else weights[:steps], values)
        groups = steps // _STEPS_PER_SUM
        even = groups * _STEPS_PER_SUM
        grouped = values[..., :even, :].reshape(*rows, groups, _STEPS_PER_SUM, width)
        total = (factors[:even].reshape(groups, 1, _STEPS_PER_SUM) @ grouped).sum((-3, -2), dtype="f8")
        if even < steps:
            total += factors[even:] @ values[..., even:, :]
        return total.astype(values.dtype)

    def _reduce_runs(
        self, reduce: Callable[[Array], Array], values: Array, starts: np.ndarray, counts: np.ndarray, empty: float
    ) -> Array:
        result = self.xp.full((len(counts), values.shape[1]), empty, values.dtype)
        is_long = counts * values.shape[1] >= (_LONG_ROW if len(counts) > 256 else 1)
        long, short = np.flatnonzero(is_long), np.flatnonzero(~is_long & (counts > 0))
        for row, start, count in zip(long.tolist(), starts[long].tolist(), counts[long].tolist(), strict=True):
            result[row] = reduce(values[start : start + count])
        for rows in (short[group] for group in groups_of(counts[short])):
            result[self.xp.asarray(rows)] = reduce(self.take(values, starts[rows, None] + np.arange(counts[rows[0]])))
        return result

    def squared_length(self, values: Array) -> Array:
        return np.vecdot(values, values)

    def norm(self, values: Array) -> Array:
        return self.xp.sqrt(self.squared_length(self.cast(values, F64)))[..., None].astype(values.dtype)

    def matmul(self, left: Array, right: Array, into: Array) -> None:
        np.matmul(left, right, out=into)

    def linear(self, values: Array, weight: Array, bias: Array | None) -> Array:
        return self.banded(values, [Band(weight, 0)], bias)

    def banded(self, values: Array, bands: Sequence[Band], bias: Array | None) -> Array:
        # BLAS transposes channels-first rows faster than a copy would.
        is_channels_first = values.strides[-1] != values.itemsize and values.shape[-2] >= 16
        inputs = values if is_channels_first else values.reshape(-1, values.shape[-1])
        result = self.empty((*inputs.shape[:-1], sum([len(band.weight) for band in bands])), values)
        done = 0
        for band in bands:
            self.matmul(inputs[..., band.inputs], band.weight.T, result[..., done : done + len(band.weight)])
            done += len(band.weight)
        if bias is not None:
            result += bias
        return result.reshape(*values.shape[:-1], done)


def _reduce_columns(function: np.ufunc, values: np.ndarray, counts: np.ndarray, empty: float) -> np.ndarray:
    result = np.full((len(counts), values.shape[1]), empty, values.dtype)
    if len(values):
        result[counts > 0] = function.reduceat(values, starts_of(counts)[counts > 0])
    return result


class NumpyBackend(NumpyOps):
    """It keeps no buffers, so it serves as every worker's lane."""

    name, device = "numpy", "cpu"

    def __init__(self) -> None:
        self.budget = base.CPU_BUDGET
        self._halves = 0
        self._widen: Callable[[np.ndarray], np.ndarray] = partial(decode, dtype=F16)
        recycle_freed_blocks()

    def expect_halves(self, count: int) -> bool:
        self._halves += count
        if self._halves < HALVES_WORTH_COMPILING:
            return False
        from fusecli.backends.compiled.halves import widen

        self._widen = widen
        return True

    def lane(self) -> AbstractContextManager[Lane]:
        return _WithoutWarnings(self)

    def allocate(self, count: int, storage: str) -> np.ndarray:
        return np.empty(count, storage)

    def load(self, stored: np.ndarray, dtype: DType, as_dtype: DType) -> Array:
        if dtype is as_dtype:
            return stored
        return self.cast(self._widen(stored) if dtype == F16 else decode(stored, dtype), as_dtype)

    def store(self, values: Array, dtype: DType) -> np.ndarray:
        return encode(values, dtype)

    def synchronize(self) -> None:
        pass


class _WithoutWarnings(AbstractContextManager):
    """Results are checked instead."""

    def __init__(self, lane: Lane) -> None:
        self._lane, self._state = lane, np.errstate(all="ignore")

    def __enter__(self) -> Lane:
        self._state.__enter__()
        return self._lane

    def __exit__(self, *_: object) -> None:
        self._state.__exit__(None, None, None)
