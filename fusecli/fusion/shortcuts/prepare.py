"""Rearranging attention's weights into layers that give the definition's result with less work."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from fusecli.backends.base import Array, Norm
from fusecli.fusion.formula import AttentionLayers, Layer, chain, nothing, unchanged
from fusecli.fusion.layers import LayerMaker, centred
from fusecli.fusion.model import Model
from fusecli.fusion.shortcuts.maps import Map, triangular_layer
from fusecli.fusion.shortcuts.strategy import Strategy


class _Encoding(NamedTuple):
    """A feature's projection and norm. A factored one stops at a code, which `basis` makes a token."""

    encode: Layer
    basis: Map | None

    def into(self, following: Map) -> Map:
        """`following`, for codes instead of tokens."""
        return self.basis.then(following) if self.basis else following


class _Around(NamedTuple):
    """The layers around the attention itself."""

    to_queries: Layer
    to_keys_values: Sequence[Layer]
    to_output: Layer


def prepare(model: Model, strategy: Strategy, make: LayerMaker) -> AttentionLayers:
    builder = _Builder(model, strategy, make)
    order = [model.query, *(i for i in range(len(model.features)) if i != model.query)]
    query, *keys = map(builder.encoding, order, strategy.factored)
    around = builder.one_key if strategy.one_key else builder.absorbed if strategy.absorb else builder.plain
    is_query_used = model.residual or not strategy.one_key
    return AttentionLayers(
        query.encode if is_query_used else _no_units,
        [key.encode for key in keys],
        *around(query, keys),
        residual=builder.to_token(query) if model.residual else nothing,
        post_norm=make.post_norm(model.weights),
    )


def _no_units(values: Array) -> Array:
    return values[..., :0]


class _Builder:
    def __init__(self, model: Model, strategy: Strategy, make: LayerMaker) -> None:
        self._weights, self._heads, self._strategy, self._make = model.weights, model.heads, strategy, make
        hidden, tensors = model.weights.hidden, model.weights.tensors
        matrix, bias = tensors["attention.in_proj_weight"], tensors["attention.in_proj_bias"]
        scale = math.log2(math.e) / math.sqrt(hidden / model.heads)  # so that scores are in bits
        self._to_query = Map(*(np.multiply(part[:hidden], scale, dtype=make.dtype.storage) for part in (matrix, bias)))
        # Softmax ignores a shift shared by all keys, so the key bias is dropped.
        self._to_key = Map(matrix[hidden : 2 * hidden])
        self._to_value = Map(matrix[2 * hidden :], bias[2 * hidden :])
        self._to_key_and_value = Map(
            matrix[hidden:], np.concatenate([np.zeros_like(bias[:hidden]), bias[2 * hidden :]])
        )
        self._to_output = Map(*model.weights.affine("attention.out_proj"))

    def plain(self, query: _Encoding, keys: Sequence[_Encoding]) -> _Around:
        make = self._make
        # Features of full width share one layer, and so one copy of its matrix.
        for_tokens = cache(lambda: self._to_key_and_value.layer(make))
        for_each = [key.into(self._to_key_and_value).layer(make) if key.basis else for_tokens() for key in keys]
        return _Around(query.into(self._to_query).layer(make), for_each, self._to_output.layer(make))

    def one_key(self, _query: _Encoding, keys: Sequence[_Encoding]) -> _Around:
        """The output layer moves to the key's side, where it runs once for all queries."""
        value_and_output = self._pair(keys[0].into(self._to_value), self._to_output, self._strategy.merge_output)
        return _Around(_no_units, [value_and_output], unchanged)

    def absorbed(self, query: _Encoding, keys: Sequence[_Encoding]) -> _Around:
        if len(keys) == 1:  # its codes can stand for its tokens
            to_tokens: list[Layer] = [unchanged]
            to_key, to_value = keys[0].into(self._to_key), keys[0].into(self._to_value)
        else:
            to_tokens = [self.to_token(key) for key in keys]
            to_key, to_value = self._to_key, self._to_value
        by_head = (self._heads, -1, to_key.weight.shape[1])
        on_queries = Map(to_key.weight.reshape(by_head).swapaxes(1, 2))
        # Each head's weights sum to 1, so the value bias passes through the mixing unchanged.
        on_mixtures = Map(to_value.weight.reshape(by_head), to_value.bias)
        return _Around(
            self._pair(query.into(self._to_query), on_queries, self._strategy.merge_query),
            to_tokens,
            self._pair(on_mixtures, self._to_output, self._strategy.merge_output),
        )

    def encoding(self, feature: int, factored: bool) -> _Encoding:
        weights, make = self._weights, self._make
        if not factored:
            return _Encoding(make.encoder(weights, feature), None)
        weight, bias = weights.affine(f"projections.{feature}")
        if weights.norm:
            weight, bias = centred(weight, bias, "f8")
        columns, triangle = np.linalg.qr(np.column_stack([weight, bias]).astype("f8", copy=False))
        to_code = triangular_layer(
            triangle[:, :-1], triangle[:, -1], Norm(weights.hidden) if weights.norm else None, make
        )
        if not weights.norm:
            return _Encoding(to_code, Map(columns))
        gain, shift = weights.affine(f"norms.{feature}")
        return _Encoding(to_code, Map(gain[:, None] * columns, shift))

    def to_token(self, encoding: _Encoding) -> Layer:
        return encoding.basis.layer(self._make) if encoding.basis else unchanged

    def _pair(self, first: Map, second: Map, merge: bool) -> Layer:
        make = self._make
        return first.then(second).layer(make) if merge else chain(first.layer(make), second.layer(make))
