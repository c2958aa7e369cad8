"""Affine maps that can be multiplied together ahead of time, and then turned into a backend's layers."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fusecli.backends.base import Band, Norm
from fusecli.base.slicing import cut
from fusecli.fusion.formula import Layer
from fusecli.fusion.layers import LayerMaker
from fusecli.fusion.shortcuts.strategy import triangle_strips

_FINE_STRIP = 32
_WIDENED_AT_ONCE = 1 << 21  # elements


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
            for rows in cut(len(block), _WIDENED_AT_ONCE // block.shape[1]):
                np.matmul(block[rows], part, out=into[rows], dtype="f8")
        return product.reshape(-1, columns.shape[1])

    def layer(self, make: LayerMaker) -> Layer:
        if self.weight.ndim == 2:
            return make.linear(self.weight, self.bias)
        return make.banded((Band(block, head * block.shape[1]) for head, block in enumerate(self.weight)), self.bias)


def triangular_layer(weight: np.ndarray, bias: np.ndarray, norm: Norm | None, make: LayerMaker) -> Layer:
    """For an upper triangular matrix: each strip of outputs depends only on the inputs from its start on."""
    outputs = len(weight)
    if make.compiled:  # a strip then costs no call of its own
        starts = [0, *range(_FINE_STRIP, outputs - _FINE_STRIP + 1, _FINE_STRIP)]
    else:
        strips = triangle_strips(outputs)
        starts = [outputs * i // strips // 16 * 16 for i in range(strips)]  # whole SIMD vectors
    bands = [Band(weight[start:stop, start:], start) for start, stop in pairwise([*starts, outputs])]
    return make.banded(bands, bias, norm)
