"""Rearranging fusion weights into layers that give the definition's result with less work.

Each feature's token is split into a *code*, computed from the input, and a *basis*, a fixed affine map that
takes the code to the hidden width. Bases are multiplied into whatever follows them.
"""

import math

import numpy as np

from fusecli.backends.base import Array, Lane
from fusecli.dtypes import DType
from fusecli.ops.fusion import NORM_EPSILON, Layer, Layers
from fusecli.weights.maps import Map, chain, triangular_layer
from fusecli.weights.model import Weights
from fusecli.weights.strategy import Strategy, triangle_pieces


def prepare(weights: Weights, query: int, strategy: Strategy, ops: Lane, dtype: DType) -> Layers:
    def layers(*maps: Map, merge: bool = False) -> Layer:
        return chain(*(one.layer(ops, dtype) for one in ([maps[0].then(maps[1])] if merge else maps)))

    def encoder(code: Map) -> Layer:
        narrow = len(code.weight) < weights.hidden
        project = triangular_layer(code, triangle_pieces(code.weight.shape[1]), ops, dtype) if narrow else layers(code)
        return chain(project, _rescale(weights.hidden, ops)) if weights.norm else project

    order = [query, *(i for i in range(len(weights.widths)) if i != query)]
    (query_code, query_basis), *keys = (
        _code_and_basis(weights, i, narrow, dtype) for i, narrow in zip(order, strategy.narrow, strict=True)
    )
    encode_query = encoder(query_code)
    to_residual = layers(query_basis) if weights.residual or not keys else None
    if not keys:
        return Layers(encode_query, None, [], chain(), to_residual)

    to_query, to_key, to_value, to_output = _attention_maps(weights, dtype)
    if strategy.one_key:
        code, basis = keys[0]
        output = layers(basis.then(to_value), to_output, merge=strategy.merge_output)
        return Layers(encode_query, None, [encoder(code)], output, to_residual)

    to_query = query_basis.then(to_query)
    if not strategy.absorb:
        # Softmax ignores a shift shared by all keys, so the key bias is dropped.
        both = Map(np.concatenate([to_key.weight, to_value.weight]), np.pad(_bias(to_value), (weights.hidden, 0)))
        to_memory = [chain(encoder(code), layers(basis.then(both))) for code, basis in keys]
        return Layers(encode_query, layers(to_query), to_memory, layers(to_output), to_residual)

    if len(keys) == 1:
        code, basis = keys[0]
        to_memory, to_key, to_value = [encoder(code)], basis.then(to_key), basis.then(to_value)
    else:
        to_memory = [chain(encoder(code), layers(basis)) for code, basis in keys]
    by_head = (weights.heads or 1, -1, to_key.weight.shape[1])
    absorb_keys = Map(to_key.weight.reshape(by_head).swapaxes(1, 2))
    # Each head's weights sum to 1, so the value bias passes through the mixing unchanged.
    absorb_values = Map(to_value.weight.reshape(by_head), to_value.bias)
    to_queries = layers(to_query, absorb_keys, merge=strategy.merge_query)
    output = layers(absorb_values, to_output, merge=strategy.merge_output)
    return Layers(encode_query, to_queries, to_memory, output, to_residual, shared_memory=True)


def _bias(affine: Map) -> np.ndarray:
    assert affine.bias is not None
    return affine.bias


def _tensor(weights: Weights, name: str, dtype: DType) -> np.ndarray:
    values = weights.tensors[name]
    return values.astype(np.promote_types(values.dtype, dtype.storage), copy=False)


def _code_and_basis(weights: Weights, i: int, narrow: bool, dtype: DType) -> tuple[Map, Map]:
    projection = np.column_stack([weights.tensors[f"projections.{i}.{part}"] for part in ("weight", "bias")]).astype(
        "f8"
    )
    basis = Map(np.ones(weights.hidden, dtype.storage))
    if weights.norm:
        # With the projection's outputs centred ahead of time, LayerNorm has no mean to subtract.
        projection -= projection.mean(0)
        basis = Map(_tensor(weights, f"norms.{i}.weight", dtype), _tensor(weights, f"norms.{i}.bias", dtype))
    if narrow:
        # Orthonormal columns keep lengths, so the short code has the variance and the rounding of the full token.
        columns, projection = np.linalg.qr(projection)
        basis = Map(basis.weight[:, None] * columns, basis.bias)
    return Map(projection[:, :-1], projection[:, -1]), basis


def _attention_maps(weights: Weights, dtype: DType) -> tuple[Map, Map, Map, Map]:
    """To queries (scaled so that scores are in bits), to keys, to values, and to the output."""
    matrices, biases = (
        np.split(_tensor(weights, f"attention.in_proj_{part}", dtype), 3) for part in ("weight", "bias")
    )
    scale = math.log2(math.e) / math.sqrt(weights.hidden / (weights.heads or 1))
    output = Map(*(_tensor(weights, f"attention.out_proj.{part}", dtype) for part in ("weight", "bias")))
    return Map(matrices[0] * scale, biases[0] * scale), Map(matrices[1]), Map(matrices[2], biases[2]), output


def _rescale(hidden: int, ops: Lane) -> Layer:
    def rescale(centred: Array) -> Array:
        variance = ops.squared_length(centred) / hidden
        # The last term turns a variance that overflowed into NaN, where it would give plausible zeros.
        centred *= (1 / (variance + NORM_EPSILON) ** 0.5 + variance * 0)[..., None]
        return centred

    return rescale
