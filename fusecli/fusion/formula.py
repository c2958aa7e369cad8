"""The fusions, as formulas over layers.

The layers are a torch module's own, or are made from its weights; `shortcuts` rearranges those of attention.
Padding has been dropped by now, so a layer sees (tokens, ...) for all rows of a block together. `Tokens` are such
values with each row's count, and `Ops` are the primitives of NumPy, CuPy or torch.

    width    of a feature, as it is stored
    hidden   of every feature, once it is projected
    heads    each attends with hidden / heads = d of those units
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fusecli.backends.base import Array, Ops, Tokens

Layer = Callable[[Array], Array]
Attend = Callable[[Tokens], Array]


class AttentionLayers(NamedTuple):
    encode_query: Layer  # projection and LayerNorm
    encode_keys: Sequence[Layer]  # the same, for each other feature
    to_queries: Layer
    to_keys_values: Sequence[Layer]
    to_output: Layer
    residual: Layer  # the encoded query, or 0 with --no-residual
    post_norm: Layer


def attention_fusion(
    layers: AttentionLayers, query: Tokens, attend: Attend, has_key: np.ndarray | None, ops: Ops
) -> Array:
    """The query feature's tokens attend over those of the other features. `has_key` is False where a row has none.

        Q    = to_queries(encode_query(query))
        K, V = to_keys_values(encode_keys(the other features' tokens))
        attend(Q) = softmax(Q Kᵀ / √d) V, for each head, within each row

    `attend` brings K and V itself, since a long row's come a span at a time. Its softmax is in `backends/attention.py`.
    """
    query = query.holding(layers.encode_query(query.values))  # (tokens, hidden)
    mixed = attend(query.holding(layers.to_queries(query.values)))  # (tokens, heads * d)
    attended = layers.to_output(mixed)  # (tokens, hidden)
    if has_key is not None:
        attended = _zero_unless(has_key, query.holding(attended), ops)
    return layers.post_norm(ops.add(layers.residual(query.values), attended))


def _zero_unless(is_row_kept: np.ndarray, tokens: Tokens, ops: Ops) -> Array:
    is_kept = is_row_kept if tokens.counts is None else np.repeat(is_row_kept, tokens.counts)
    return ops.fill_unless(tokens.values, is_kept, 0)


class TokenLayers(NamedTuple):
    encoders: Sequence[Layer]  # each feature's projection
    finish: Layer  # the MLP; for concat it changes nothing


def token_fusion(layers: TokenLayers, features: Sequence[Array], ops: Ops) -> Array:
    """Concat and MLP fusion, which work token by token; and attention fusion of one feature, which only encodes it."""
    pairs = zip(layers.encoders, features, strict=True)
    encoded = [encode(values) for encode, values in pairs]  # (tokens, hidden) each
    joined = ops.concat(encoded, -1)  # (tokens, features * hidden)
    return layers.finish(joined)


def chain(*layers: Layer) -> Layer:
    def chained(values: Array) -> Array:
        for layer in layers:
            values = layer(values)
        return values

    return chained


def unchanged(values: Array) -> Array:
    return values


def nothing(_values: Array) -> Array:
    return 0
