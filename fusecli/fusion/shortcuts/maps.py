"""Affine maps that can be multiplied together ahead of time, and then turned into a backend's layers."""

from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np

from fusecli.backends.base import Array, Lane
from fusecli.base.dtypes import DType
from fusecli.base.slicing import cut
from fusecli.fusion.formula import Layer

_MOST_COPIED = 1 << 21  # elements of a matrix that may be held a second time


class Map(NamedTuple):
    """x -> weight x + bias, where weight is a matrix (out, in), or a block for each head (heads, out, in)."""

    weight: np.ndarray
    bias: np.ndarray | None = None

    def then(self, after: "Map") -> "Map":
        """One of the two must be a matrix. Products are made in float64, so merging adds one rounding and no more."""
        if self.weight.ndim == 3:
            weight = Map(self.weight.swapaxes(1, 2))._times(after.weight.T).T
        else:
            weight = after._times(self.weight)
        if self.bias is None:
            return Map(weight, after.bias)
        return Map(weight, after._times(self.bias[:, None])[:, 0] + (0 if after.bias is None else after.bias))

    def _times(self, columns: np.ndarray) -> np.ndarray:
        blocks = self.weight.reshape(-1, *self.weight.shape[-2:])
        product = np.empty((*blocks.shape[:2], columns.shape[1]))
        for block, part, into in zip(blocks, np.split(columns, len(blocks)), product, strict=True):
            for rows in cut(len(block), _MOST_COPIED // block.shape[1]):
                np.matmul(block[rows], part, out=into[rows], dtype="f8")
        return product.reshape(-1, columns.shape[1])

    def layer(self, ops: Lane, dtype: DType) -> Layer:
        # BLAS is a little faster with the inputs' axis outermost.
        order: Literal["C", "K"] = "C" if self.weight.size <= _MOST_COPIED else "K"
        weight, bias = _load(self.weight.swapaxes(-1, -2), ops, dtype, order), _load(self.bias, ops, dtype)
        if self.weight.ndim == 2:
            return lambda values: ops.linear(values, weight.T, bias)

        def by_head(values: Array) -> Array:
            heads = values.reshape(-1, len(weight), weight.shape[1]).swapaxes(0, 1) @ weight
            return _add(heads.swapaxes(0, 1).reshape(*values.shape[:-1], -1), bias)

        return by_head


def elementwise_layer(gain: np.ndarray, shift: np.ndarray | None, ops: Lane, dtype: DType) -> Layer:
    """It works in place, so it must follow a layer that makes a new array."""
    loaded_gain, loaded_shift = _load(gain, ops, dtype), _load(shift, ops, dtype)

    def elementwise(fresh: Array) -> Array:
        fresh *= loaded_gain
        return _add(fresh, loaded_shift)

    return elementwise


def triangular_layer(weight: np.ndarray, bias: np.ndarray, pieces: int, ops: Lane, dtype: DType) -> Layer:
    """For an upper triangular matrix: each strip of outputs depends only on the inputs from its start on."""
    outputs, inputs = weight.shape
    starts = [inputs * i // pieces // 16 * 16 for i in range(pieces)]  # whole SIMD vectors
    strips = [
        (start, Map(weight[start:stop, start:]).layer(ops, dtype)) for start, stop in pairwise([*starts, outputs])
    ]
    loaded_bias = _load(bias, ops, dtype)
    return lambda values: _add(ops.concat([strip(values[..., start:]) for start, strip in strips], -1), loaded_bias)


def _load(values: np.ndarray | None, ops: Lane, dtype: DType, order: Literal["C", "K"] = "C") -> Array:
    return None if values is None else ops.load(values.astype(dtype.storage, order, copy=False), dtype, dtype)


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
