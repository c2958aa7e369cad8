"""torch's primitives. They leave their arguments alone where autograd needs them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fusecli.backends.base import Mask
from fusecli.base.dtypes import DType


class TorchOps:
    def from_host(self, values: np.ndarray, like: Tensor) -> Tensor:
        return torch.from_numpy(values).to(like.device, like.dtype)

    def zeros(self, shape: Sequence[int], like: Tensor) -> Tensor:
        return like.new_zeros(shape)

    def cast(self, values: Tensor, dtype: DType) -> Tensor:
        return values.to(getattr(torch, dtype.common_name))

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return parts[0] if len(parts) == 1 else torch.cat(tuple(parts), axis)

    def fill(self, values: Tensor, real: Mask, filler: float) -> Tensor:
        padding = torch.from_numpy(~real.reshape(real.shape + (1,) * (values.ndim - real.ndim)))
        return values.masked_fill(padding.to(values.device), filler)

    def max(self, values: Tensor, axis: int) -> Tensor:
        # amax is faster forward, and max much faster backward.
        return values.max(axis).values if values.requires_grad else values.amax(axis)

    def maximum(self, left: Tensor, right: Tensor) -> Tensor:
        return left.maximum(right)

    def at_least(self, values: Tensor, lowest: float) -> Tensor:
        return values.clamp_(min=lowest)

    def exp2(self, values: Tensor) -> Tensor:
        return values.exp2_()

    def sum_steps(self, values: Tensor, weights: np.ndarray | None) -> Tensor:
        if weights is None:
            return values.sum(1, dtype=torch.float32) if values.dtype is torch.float16 else values.sum(1)
        values = values.to(torch.promote_types(values.dtype, torch.float32))
        return (values * self.from_host(weights, values)[..., None]).sum(1)

    def squared_length(self, values: Tensor) -> Tensor:
        return torch.linalg.vector_norm(values, dim=-1).square()

    def norm(self, values: Tensor) -> Tensor:
        return torch.linalg.vector_norm(values, dim=-1, keepdim=True, dtype=torch.float64).to(values.dtype)

    def linear(self, values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return functional.linear(values, weight, bias)
