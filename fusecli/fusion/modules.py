"""Attention fusion as a torch module."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fusecli.backends.attention import Memory
from fusecli.backends.base import Mask
from fusecli.backends.torch_ops import TorchOps
from fusecli.base.errors import InputError, UsageError
from fusecli.base.text import listed
from fusecli.fusion import formula as fusion
from fusecli.fusion.formula import Layers, Tokens
from fusecli.fusion.pairing import query_position
from fusecli.fusion.shortcuts.maps import chain
from fusecli.fusion.storage import check_weights_name, load_weights, save_weights
from fusecli.fusion.weights import DEFAULT_HEADS, HEAD_NAMES, Weights
from fusecli.rows.arrays import to_host, zeroes_empty_rows
from fusecli.rows.padding import real_from_mask

_OPS = TorchOps()


@dataclass(frozen=True)
class OutputSpecification:
    key: str
    feature_type: str | None  # "flat" or "sequential"; None until the first call has shown which
    dimension: tuple[int, ...]  # without the batch and time axes


class AttentionFusion(nn.Module):
    """The query feature attends over the others, as in `fusecli fuse`. Its state dict has VersatIL's names.

    The projections take their widths from the first call, or from `load_state_dict`.
    """

    def __init__(
        self,
        input_features: Sequence[str],
        output_name: str,
        hidden_dimension: int,
        input_feature_query: str | None = None,
        number_of_heads: int = DEFAULT_HEADS,
        dropout: float = 0.1,
        use_residual: bool = True,
        use_norm: bool = True,
    ) -> None:
        super().__init__()
        if isinstance(input_features, str) or not 0 < len(input_features) == len(set(input_features)):
            raise UsageError(f"input_features can't be {input_features!r}", "Give a list of different names.")
        if not 0 <= dropout <= 1:
            raise UsageError(f"dropout can't be {dropout}", "Give a probability.")
        fusion.check_heads(hidden_dimension, number_of_heads, UsageError)
        self.input_features, self.output_name = list(input_features), output_name
        self.hidden_dimension, self.use_residual, self.use_norm = hidden_dimension, use_residual, use_norm
        self.input_feature_query = input_feature_query
        self._query()
        # Registered in VersatIL's order, so that an optimizer's saved state fits too.
        self.attention = nn.MultiheadAttention(hidden_dimension, number_of_heads, dropout, batch_first=True)
        norms = [nn.LayerNorm(hidden_dimension, fusion.NORM_EPSILON) for _ in input_features]
        self.norms = nn.ModuleList(norms) if use_norm else None
        self.projections = nn.ModuleList(nn.LazyLinear(hidden_dimension) for _ in input_features)
        self._query_shape: tuple[int, ...] | None = None

    def _query(self) -> int:
        return query_position(self.input_feature_query, self.input_features, 0)

    def _widths(self) -> list[int] | None:
        weights: list[Any] = [projection.weight for projection in self.projections]
        return None if any(map(nn.parameter.is_lazy, weights)) else [weight.shape[1] for weight in weights]

    def forward(
        self,
        features: Sequence[Tensor] | Mapping[str, Tensor],
        masks: Sequence[Tensor | None] | Mapping[str, Tensor | None] | None = None,
        *,
        empty_rows: str = "error",
    ) -> Tensor:
        """A mask has its feature's shape without the last axis, and is nonzero where tokens are real."""
        names, position = self.input_features, self._query()
        tensors = self._in_order(features, "features")
        if absent := [name for name, tensor in zip(names, tensors, strict=True) if tensor is None]:
            raise InputError(f"the features lack {listed(absent)}", f"Give all of {listed(names)}.")
        for name, tensor in zip(names, tensors, strict=True):
            if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
                what = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
                raise InputError(f"{name} is {what}, which can't be a feature", "Give a floating-point torch tensor.")
        fusion.check_shapes(names, [tensor.shape for tensor in tensors])
        if widths := self._widths():
            fusion.check_widths(names, [tensor.shape[-1] for tensor in tensors], widths)
        if isinstance(masks, Mapping) and (strangers := masks.keys() - set(names)):
            raise InputError(f"masks are given for {listed(strangers)}", f"The features are {listed(names)}.")
        given = [None] * len(names) if masks is None else self._in_order(masks, "masks")
        keys = [_as_tokens(*triple) for triple in zip(names, tensors, given, strict=True)]
        query, self._query_shape = keys.pop(position), tuple(tensors[position].shape)

        layers = self._layers(position)
        memory = fusion.remember(layers, list(enumerate(keys)), _OPS) if keys else Memory(None, None)
        has_key, may_lack, frames = None, zeroes_empty_rows(empty_rows), math.prod(self._query_shape[1:-2])
        if memory.real is not None:
            key_names = names[:position] + names[position + 1 :]
            has_key = fusion.check_keys(np.asarray(memory.real.any(1)), key_names, may_lack, lambda row: row // frames)
        fused = fusion.fuse(layers, query, partial(self._attend, memory, has_key), has_key, _OPS)
        return fused.reshape(*self._query_shape[:-1], self.hidden_dimension)

    def _in_order(self, given: Sequence[Any] | Mapping[str, Any], what: str) -> list[Any]:
        if isinstance(given, Mapping):
            return [given.get(name) for name in self.input_features]
        if not isinstance(given, list | tuple) or len(given) != len(self.input_features):
            raise InputError(
                f"{what} must be a dict, or a list with an entry for each of {listed(self.input_features)}"
            )
        return list(given)

    def _layers(self, position: int) -> Layers:
        encoders = (
            [chain(*pair) for pair in zip(self.projections, self.norms, strict=True)]
            if self.norms
            else list(self.projections)
        )
        encode_query, sizes = encoders.pop(position), [self.hidden_dimension, 2 * self.hidden_dimension]
        parts = zip(self.attention.in_proj_weight.split(sizes), self.attention.in_proj_bias.split(sizes), strict=True)
        to_queries, to_memory = (partial(functional.linear, weight=weight, bias=bias) for weight, bias in parts)
        to_residual = chain() if self.use_residual or not encoders else None
        return Layers(
            encode_query, to_queries, [chain(one, to_memory) for one in encoders], self.attention.out_proj, to_residual
        )

    def _attend(self, memory: Memory, has_key: Mask | None, queries: Tensor) -> Tensor:
        """torch's own kernel, which has gradients and dropout."""
        by_head = (self.attention.num_heads, self.attention.head_dim)
        query, key, value = (
            part.unflatten(2, by_head).transpose(1, 2) for part in (queries, *memory.tokens.chunk(2, 2))
        )
        allowed = None
        if memory.real is not None:
            # A row without keys would give NaN. It attends over its zeros instead, and the result is dropped.
            real = memory.real if has_key is None else memory.real | ~has_key[:, None]
            allowed = torch.from_numpy(real[:, None, None]).to(queries.device)
        dropout = self.attention.dropout if self.training else 0.0
        return functional.scaled_dot_product_attention(query, key, value, allowed, dropout).transpose(1, 2).flatten(2)

    def get_output_specification(self) -> OutputSpecification:
        if self._query_shape and len(self._query_shape) > 2:
            return OutputSpecification(self.output_name, "sequential", (self._query_shape[-2], self.hidden_dimension))
        return OutputSpecification(self.output_name, "flat" if self._query_shape else None, (self.hidden_dimension,))

    def as_weights(self) -> Weights:
        if self._widths() is None:
            raise InputError("the projections have no widths yet", "Call the module once, or load a state dict, first.")
        tensors = {
            name: tensor.to("cpu", torch.promote_types(tensor.dtype, torch.float32), copy=True).numpy()
            for name, tensor in self.state_dict().items()
        }
        return Weights(
            tensors,
            self.attention.num_heads,
            tuple(self.input_features),
            self._query(),
            bool(self.use_residual),
            dropout=float(self.attention.dropout),
            output_name=self.output_name,
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file with the weights and the settings, which `fusecli fuse --weights` takes."""
        check_weights_name(os.fspath(path))
        save_weights(self.as_weights(), os.fspath(path))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """The module in a file from `save`, `fusecli import-weights` or `fusecli fit`, in evaluation mode."""
        weights, _ = load_weights(os.fspath(path))
        if not weights.features:
            raise InputError(
                "the weights don't record their features, query and heads",
                "Record them with `fusecli import-weights`, or build the module and call load_state_dict.",
                os.fspath(path),
            )
        query, heads = weights.features[weights.query or 0], weights.heads or 1
        module = cls(
            weights.features,
            weights.output_name,
            weights.hidden,
            query,
            heads,
            weights.dropout,
            weights.residual,
            weights.norm,
        )
        state = {name: torch.from_numpy(values) for name, values in weights.tensors.items() if name not in HEAD_NAMES}
        module.to(state["projections.0.weight"].dtype).load_state_dict(state)
        return module.eval()


def _as_tokens(name: str, feature: Tensor, mask: Tensor | None) -> Tokens:
    values = feature[:, None] if feature.ndim == 2 else feature.flatten(0, -3)
    if mask is None:
        return Tokens(values, None)
    real = real_from_mask(to_host(mask, "the mask", tuple(feature.shape[:-1]), name), "mask", f"of {name}")
    return Tokens(values, real.reshape(values.shape[:2]))
