"""Affine maps that can be multiplied together ahead of time, and then turned into a backend's layers."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fusecli.backends.base import Array, Lane
from fusecli.dtypes import DType
from fusecli.ops.fusion import Layer


class Map(NamedTuple):
    """x -> weight x + bias, where weight is a diagonal (n,), a matrix (out, in), or a block a head (heads, out, in)."""

    weight: np.ndarray
    bias: np.ndarray | None = None

    def then(self, after: "Map") -> "Map":
        """One of the two must be a matrix. Products are made in float64, so merging adds one rounding and no more."""
        inner, outer = self.weight, after.weight
        if inner.ndim == 1:
            weight = outer * inner
        elif inner.ndim == 3:
            by_head = outer.reshape(len(outer), len(inner), -1).swapaxes(0, 1)
            weight = np.matmul(by_head, inner, dtype="f8").swapaxes(0, 1).reshape(len(outer), -1)
        else:
            weight = after._times(inner)
        if self.bias is None:
            return Map(weight, after.bias)
        return Map(weight, after._times(self.bias[:, None])[:, 0] + (0 if after.bias is None else after.bias))

    def _times(self, columns: np.ndarray) -> np.ndarray:
        shaped = columns.reshape(*self.weight.shape[:-2], -1, columns.shape[1])
        return np.matmul(self.weight, shaped, dtype="f8").reshape(-1, columns.shape[1])

    def layer(self, ops: Lane, dtype: DType) -> Layer:
        def load(values: np.ndarray) -> Array:
            return ops.load(np.ascontiguousarray(values, dtype.storage), dtype, dtype)

        bias = None if self.bias is None else load(self.bias)
        if self.weight.ndim == 1:
            gain = load(self.weight)
            return lambda values: _add(values * gain, bias)
        # BLAS is fastest with the inputs' axis outermost.
        weight = load(self.weight.swapaxes(-1, -2))
        if self.weight.ndim == 2:
            return lambda values: ops.linear(values, weight.T, bias)

        def by_head(values: Array) -> Array:
            heads = values.reshape(-1, len(weight), weight.shape[1]).swapaxes(0, 1) @ weight
            return _add(heads.swapaxes(0, 1).reshape(*values.shape[:-1], -1), bias)

        return by_head


def triangular_layer(triangle: Map, pieces: int, ops: Lane, dtype: DType) -> Layer:
    """For an upper triangular matrix: each strip of outputs depends only on the inputs from its start on."""
    assert triangle.bias is not None
    outputs, inputs = triangle.weight.shape
    starts = [inputs * i // pieces // 16 * 16 for i in range(pieces)]  # whole SIMD vectors
    strips = [
        (start, Map(triangle.weight[start:stop, start:]).layer(ops, dtype))
        for start, stop in pairwise([*starts, outputs])
    ]
    bias = ops.load(triangle.bias.astype(dtype.storage), dtype, dtype)
    return lambda values: _add(ops.concat([strip(values[..., start:]) for start, strip in strips], -1), bias)


def _add(fresh: Array, bias: Array | None) -> Array:
    if bias is not None:
        fresh += bias
    return fresh


def chain(*layers: Layer) -> Layer:
    def chained(values: Array) -> Array:
        for layer in layers:
            values = layer(values)
        return values

    return chained
