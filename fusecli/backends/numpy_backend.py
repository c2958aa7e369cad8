"""NumPy's primitives, which CuPy shares."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType

import numpy as np

from fusecli.backends import base
from fusecli.backends.base import Array, Lane, Mask
from fusecli.base.dtypes import F64, DType
from fusecli.base.minifloats import decode, encode

# BLAS adds one step after another, so its rounding grows with their number. Longer sums are made in two levels.
_STEPS_PER_SUM = 256


class NumpyOps:
    xp: ModuleType = np

    def from_host(self, values: np.ndarray, like: Array) -> Array:
        return self.xp.asarray(np.asarray(values, like.dtype))

    def zeros(self, shape: Sequence[int], like: Array) -> Array:
        return self.xp.zeros(shape, like.dtype)

    def cast(self, values: Array, dtype: DType) -> Array:
        return values.astype(dtype.storage, copy=False)

    def concat(self, parts: Sequence[Array], axis: int) -> Array:
        return parts[0] if len(parts) == 1 else self.xp.concatenate(parts, axis)

    def fill(self, values: Array, real: Mask, filler: float) -> Array:
        if self.xp is np and values.strides[-1] == values.itemsize:
            values[~real] = filler  # touches only the padding
        else:
            padding = self.xp.asarray(~real).reshape(real.shape + (1,) * (values.ndim - real.ndim))
            self.xp.copyto(values, filler, where=padding)
        return values

    def max(self, values: Array, axis: int) -> Array:
        return values.max(axis)

    def maximum(self, left: Array, right: Array) -> Array:
        return self.xp.maximum(left, right)

    def at_least(self, values: Array, lowest: float) -> Array:
        return self.xp.maximum(values, lowest, out=values)

    def exp2(self, values: Array) -> Array:
        return self.xp.exp2(values, out=values)

    def sum_steps(self, values: Array, weights: np.ndarray | None) -> Array:
        rows, steps, units = values.shape
        factors = self.from_host(np.ones((1, steps), values.dtype) if weights is None else weights, values)[:, None]
        if steps <= _STEPS_PER_SUM:
            return (factors @ values)[:, 0]
        groups = steps // _STEPS_PER_SUM
        even = groups * _STEPS_PER_SUM
        sums = factors[..., :even].reshape(len(factors), groups, 1, _STEPS_PER_SUM) @ values[:, :even].reshape(
            rows, groups, _STEPS_PER_SUM, units
        )
        total = sums.sum(1, dtype="f8")
        if even < steps:
            total += factors[..., even:] @ values[:, even:]
        return total[:, 0].astype(values.dtype)

    def squared_length(self, values: Array) -> Array:
        return np.vecdot(values, values)

    def norm(self, values: Array) -> Array:
        return self.xp.sqrt(self.squared_length(self.cast(values, F64)))[..., None].astype(values.dtype)

    def linear(self, values: Array, weight: Array, bias: Array | None) -> Array:
        if values.strides[-1] != values.itemsize and values.shape[-2] >= 16:
            result = values @ weight.T  # channels-first rows, which BLAS transposes faster than a copy would
        else:
            result = (values.reshape(-1, values.shape[-1]) @ weight.T).reshape(*values.shape[:-1], len(weight))
        if bias is not None:
            result += bias
        return result


class NumpyBackend(NumpyOps):
    """It keeps no state, so it serves as every worker's lane."""

    name, device = "numpy", "cpu"

    def __init__(self) -> None:
        self.budget = base.CPU_BUDGET
        # Once glibc has freed a block this large, it recycles smaller ones instead of returning them to the
        # kernel, so each block's temporaries reuse warm pages.
        np.empty(30 << 20, "u1")

    @contextmanager
    def lane(self) -> Iterator[Lane]:
        with np.errstate(all="ignore"):  # results are checked instead
            yield self

    def allocate(self, count: int, storage: str) -> np.ndarray:
        return np.empty(count, storage)

    def load(self, stored: np.ndarray, dtype: DType, as_dtype: DType) -> Array:
        return self.cast(decode(stored, dtype), as_dtype)

    def store(self, values: Array, dtype: DType) -> np.ndarray:
        return encode(values, dtype)
