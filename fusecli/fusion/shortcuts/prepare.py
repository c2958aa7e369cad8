"""Rearranging fusion weights into layers that give the definition's result with less work."""

import math
from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from fusecli.backends.base import Array, Lane
from fusecli.base.dtypes import DType
from fusecli.fusion.formula import NORM_EPSILON, Layer, Layers
from fusecli.fusion.shortcuts.maps import Map, chain, elementwise_layer, triangular_layer
from fusecli.fusion.shortcuts.strategy import Strategy, triangle_pieces
from fusecli.fusion.weights import Weights


class _Encoding(NamedTuple):
    """A feature's projection and norm. A narrow feature stops at a short code, which `basis` makes a token."""

    encode: Layer
    basis: Map | None

    def into(self, following: Map) -> Map:
        """`following`, for codes instead of tokens."""
        return self.basis.then(following) if self.basis else following


def prepare(weights: Weights, query: int, strategy: Strategy, ops: Lane, dtype: DType) -> Layers:
    return _Builder(weights, strategy, ops, dtype).build(query)


class _Builder:
    def __init__(self, weights: Weights, strategy: Strategy, ops: Lane, dtype: DType) -> None:
        self._weights, self._strategy, self._ops, self._dtype = weights, strategy, ops, dtype
        hidden, tensors = weights.hidden, weights.tensors
        matrix, bias = tensors["attention.in_proj_weight"], tensors["attention.in_proj_bias"]
        scale = math.log2(math.e) / math.sqrt(hidden / (weights.heads or 1))  # so that scores are in bits
        self._to_query = Map(*(np.multiply(part[:hidden], scale, dtype=dtype.storage) for part in (matrix, bias)))
        # Softmax ignores a shift shared by all keys, so the key bias is dropped.
        self._to_key = Map(matrix[hidden : 2 * hidden])
        self._to_value = Map(matrix[2 * hidden :], bias[2 * hidden :])
        self._to_key_and_value = Map(matrix[hidden:], np.pad(bias[2 * hidden :], (hidden, 0)))
        self._to_output = Map(tensors["attention.out_proj.weight"], tensors["attention.out_proj.bias"])

    def build(self, position: int) -> Layers:
        order = [position, *(i for i in range(len(self._weights.widths)) if i != position)]
        query, *keys = map(self._encoding, order, self._strategy.narrow)
        residual = self._to_token(query) if self._weights.residual or not keys else None
        start = Layers(query.encode, None, [], chain(), residual)
        if not keys:
            return start
        if self._strategy.one_key:
            output = self._pair(keys[0].into(self._to_value), self._to_output, self._strategy.merge_output)
            return start._replace(to_memory=[keys[0].encode], to_output=output)
        if self._strategy.absorb:
            return self._absorbed(start, query, keys)
        # Features of full width share one layer, and so one copy of its matrix.
        for_tokens = cache(partial(self._layer, self._to_key_and_value))
        return start._replace(
            to_queries=self._layer(query.into(self._to_query)),
            to_memory=[
                chain(key.encode, self._layer(key.into(self._to_key_and_value)) if key.basis else for_tokens())
                for key in keys
            ],
            to_output=self._layer(self._to_output),
        )

    def _absorbed(self, start: Layers, query: _Encoding, keys: Sequence[_Encoding]) -> Layers:
        """The key weights act on the queries and the value weights on the mixtures, head by head."""
        if len(keys) == 1:  # its codes can stand for its tokens
            to_memory, to_key, to_value = [keys[0].encode], keys[0].into(self._to_key), keys[0].into(self._to_value)
        else:
            to_memory = [chain(key.encode, self._to_token(key)) for key in keys]
            to_key, to_value = self._to_key, self._to_value
        by_head = (self._weights.heads or 1, -1, to_key.weight.shape[1])
        on_queries = Map(to_key.weight.reshape(by_head).swapaxes(1, 2))
        # Each head's weights sum to 1, so the value bias passes through the mixing unchanged.
        on_mixtures = Map(to_value.weight.reshape(by_head), to_value.bias)
        return start._replace(
            to_queries=self._pair(query.into(self._to_query), on_queries, self._strategy.merge_query),
            to_memory=to_memory,
            to_output=self._pair(on_mixtures, self._to_output, self._strategy.merge_output),
            shared_memory=True,
        )

    def _encoding(self, i: int, narrow: bool) -> _Encoding:
        tensors, ops, dtype = self._weights.tensors, self._ops, self._dtype
        weight, bias = tensors[f"projections.{i}.weight"], tensors[f"projections.{i}.bias"]
        gain, shift = tensors.get(f"norms.{i}.weight"), tensors.get(f"norms.{i}.bias")
        rescale = []
        if gain is not None:
            # With the projection's outputs centred ahead of time, LayerNorm has no mean to subtract.
            centred = np.empty(weight.shape, "f8" if narrow else dtype.storage)
            weight, bias = np.subtract(weight, weight.mean(0, dtype="f8"), out=centred), bias - bias.mean(dtype="f8")
            rescale = [self._rescale]
        if not narrow:
            affine = [] if gain is None else [elementwise_layer(gain, shift, ops, dtype)]
            return _Encoding(chain(self._layer(Map(weight, bias)), *rescale, *affine), None)
        # Orthonormal columns keep lengths, so the short code has the variance and the rounding of the full token.
        columns, triangle = np.linalg.qr(np.column_stack([weight, bias]).astype("f8", copy=False))
        project = triangular_layer(triangle[:, :-1], triangle[:, -1], triangle_pieces(weight.shape[1]), ops, dtype)
        return _Encoding(chain(project, *rescale), Map(columns if gain is None else gain[:, None] * columns, shift))

    def _rescale(self, centred: Array) -> Array:
        variance = self._ops.squared_length(centred) / self._weights.hidden
        # The last term turns a variance that overflowed into NaN, where it would give plausible zeros.
        centred *= (1 / (variance + NORM_EPSILON) ** 0.5 + variance * 0)[..., None]
        return centred

    def _to_token(self, encoding: _Encoding) -> Layer:
        return self._layer(encoding.basis) if encoding.basis else chain()

    def _pair(self, first: Map, second: Map, merge: bool) -> Layer:
        return self._layer(first.then(second)) if merge else chain(self._layer(first), self._layer(second))

    def _layer(self, affine: Map) -> Layer:
        return affine.layer(self._ops, self._dtype)
