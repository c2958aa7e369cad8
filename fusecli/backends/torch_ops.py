"""torch's primitives. They leave their arguments alone where autograd needs them."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fusecli.backends.base import Band, Tokens
from fusecli.backends.torch_sums import WIDENED_AT_ONCE, beside, copies_are_slow, sum_runs
from fusecli.base.dtypes import DType
from fusecli.base.slicing import indices_of, starts_of


class TorchOps:
    def from_host(self, values: np.ndarray, like: Tensor) -> Tensor:
        return torch.from_numpy(values).to(like.device, like.dtype)

    def zeros(self, shape: Sequence[int], like: Tensor) -> Tensor:
        return like.new_zeros(shape)

    def empty(self, shape: Sequence[int], like: Tensor) -> Tensor:
        return like.new_empty(shape)

    def cast(self, values: Tensor, dtype: DType) -> Tensor:
        return values.to(getattr(torch, dtype.common_name))

    def add(self, left: Tensor, right: Tensor) -> Tensor:
        return left + right

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        if len(parts) == 1:
            return parts[0]
        # Under the CPU's autocast to one 16-bit type, cat refuses the other.
        with torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else nullcontext():
            return torch.cat(tuple(parts), axis)

    def take(self, values: Tensor, indices: np.ndarray) -> Tensor:
        return values.index_select(0, beside(indices.ravel(), values)).reshape(*indices.shape, *values.shape[1:])

    def spread(self, values: Tensor, indices: np.ndarray, length: int) -> Tensor:
        return values.new_zeros(length, *values.shape[1:]).index_copy_(0, beside(indices, values), values)

    def fill_unless(self, values: Tensor, kept: np.ndarray, filler: float) -> Tensor:
        return values.masked_fill(beside(~kept.reshape(kept.shape + (1,) * (values.ndim - kept.ndim)), values), filler)

    def max(self, values: Tensor, axis: int) -> Tensor:
        # amax is faster forward, and max much faster backward.
        return values.max(axis).values if values.requires_grad else values.amax(axis)

    def maximum(self, left: Tensor, right: Tensor) -> Tensor:
        return left.maximum(right)

    def at_least(self, values: Tensor, lowest: float) -> Tensor:
        return values.clamp_(min=lowest)

    def exp2(self, values: Tensor) -> Tensor:
        return values.exp2_()

    def log2(self, values: Tensor) -> Tensor:
        return values.log2()

    def activate(self, values: Tensor, activation: str) -> Tensor:
        return getattr(functional, activation)(values)

    def sum_steps(self, tokens: Tokens, weights: np.ndarray | None = None) -> Tensor:
        values, counts = tokens
        wide = torch.promote_types(values.dtype, torch.float32)
        if counts is None and weights is None:
            return values.sum(1, dtype=torch.float32) if values.dtype is torch.float16 else values.sum(1)
        values = values.to(wide)
        if weights is not None:
            by_step = weights[: values.shape[1]] if counts is None else weights[indices_of(counts * 0, counts)]
            values = values * self.from_host(by_step, values)[:, None]
        return values.sum(1) if counts is None else self.sum_runs(values, starts_of(counts), counts)

    def sum_runs(self, values: Tensor, starts: np.ndarray, counts: np.ndarray) -> Tensor:
        return sum_runs(values, starts, counts)

    def max_steps(self, tokens: Tokens) -> Tensor:
        values, counts = tokens
        if counts is None:
            return self.max(values, 1)
        rows = beside(np.repeat(np.arange(len(counts)), counts), values)[:, None].expand_as(values)
        return values.new_full((len(counts), values.shape[1]), -math.inf).scatter_reduce(0, rows, values, "amax")

    def squared_length(self, values: Tensor) -> Tensor:
        return torch.linalg.vector_norm(values, dim=-1).square()

    def norm(self, values: Tensor) -> Tensor:
        pieces: Sequence[Tensor] = [values]
        if values.numel() > WIDENED_AT_ONCE and copies_are_slow(values):
            pieces = values.split(max(1, WIDENED_AT_ONCE // values[0].numel()))
        norms = [torch.linalg.vector_norm(piece, dim=-1, keepdim=True, dtype=torch.float64) for piece in pieces]
        return self.concat(norms, 0).to(values.dtype)

    def matmul(self, left: Tensor, right: Tensor, into: Tensor) -> None:
        into.copy_(left @ right)

    def linear(self, values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return functional.linear(values, weight, bias)

    def banded(self, values: Tensor, bands: Sequence[Band], bias: Tensor | None) -> Tensor:
        result = self.concat([functional.linear(values[..., band.inputs], band.weight) for band in bands], -1)
        return result if bias is None else result + bias


def uncompiled[T](function: Callable[..., T]) -> Callable[..., T]:
    """Finding real steps is done in NumPy, which torch.compile would try to trace."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function
