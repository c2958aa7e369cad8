"""Attention fusion as a torch module."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from fusecli.backends.attention import Rectangle, by_rectangle
from fusecli.backends.base import NORM_EPSILON, Tokens
from fusecli.backends.tokens import end_to_end
from fusecli.base.errors import UsageError
from fusecli.fusion.formula import AttentionLayers, Layer, attention_fusion, chain, nothing, unchanged
from fusecli.fusion.model import Model, query_position
from fusecli.fusion.modules.base import IN_PYTHON, OPS, FusionModule
from fusecli.fusion.shapes import check_heads, refuse_rows_without_keys
from fusecli.fusion.weights import DEFAULT_HEADS
from fusecli.rows.steps import Steps

# With dropout, torch's CPU kernel keeps all scores for the backward pass. Past so many, they are made again instead.
MOST_SCORES = 1 << 25
# It also makes several arrays of all scores, which is three times as fast in tiles that stay in the cache.
TILE_SCORES, _FEWEST_QUERIES = 1 << 20, 32


class AttentionFusion(FusionModule):
    """The query feature attends over the others, as in `fusecli fuse`."""

    fusion = "attention"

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
        use_post_norm: bool = False,
    ) -> None:
        super().__init__(input_features, output_name, hidden_dimension, dropout)
        self.input_feature_query, self.use_residual, self.use_norm = input_feature_query, use_residual, use_norm
        with IN_PYTHON:
            check_heads(hidden_dimension, number_of_heads, UsageError)
            self._query()
        self.attention = nn.MultiheadAttention(hidden_dimension, number_of_heads, dropout, batch_first=True)
        norms = [nn.LayerNorm(hidden_dimension, NORM_EPSILON) for _ in input_features]
        self.norms = nn.ModuleList(norms) if use_norm else None
        self._add_projections()
        self.post_norm = nn.LayerNorm(hidden_dimension, NORM_EPSILON) if use_post_norm else None

    def _query(self) -> int:
        return 0 if self.input_feature_query is None else query_position(self.input_feature_query, self.input_features)

    def _steps_to_read(self, each: list[Steps], frames: int, zero_empty_rows: bool) -> tuple[list[Steps], int]:
        keys, names = list(each), list(self.input_features)
        del keys[self._query()], names[self._query()]
        if keys and not zero_empty_rows:
            refuse_rows_without_keys(keys, names, lambda row: row // frames)
        return each, self._query()

    def fuse_tokens(self, features: Sequence[Tokens]) -> Tokens:
        keys, layers = list(features), self._layers()
        query = keys.pop(self._query())
        if not keys:
            return query.holding(layers.post_norm(layers.encode_query(query.values)))
        encoders = map(chain, layers.encode_keys, layers.to_keys_values)
        encoded = [key.holding(encode(key.values)) for key, encode in zip(keys, encoders, strict=True)]
        keys_values = end_to_end(encoded, OPS)
        has_key = None if keys_values.counts is None or keys_values.counts.all() else keys_values.counts > 0

        def attend(queries: Tokens) -> Tensor:
            (mixed,) = by_rectangle(self._attend, queries, keys_values, [self.hidden_dimension], OPS)
            return mixed.reshape(queries.values.shape)

        return query.holding(attention_fusion(layers, query, attend, has_key, OPS))

    def _layers(self) -> AttentionLayers:
        norms: Sequence[Layer] = list(self.norms) if self.norms else [unchanged] * len(self.projections)
        encoders = [chain(*pair) for pair in zip(self.projections, norms, strict=True)]
        encode_query, sizes = encoders.pop(self._query()), [self.hidden_dimension, 2 * self.hidden_dimension]
        parts = zip(self.attention.in_proj_weight.split(sizes), self.attention.in_proj_bias.split(sizes), strict=True)
        to_queries, to_keys_values = (partial(functional.linear, weight=weight, bias=bias) for weight, bias in parts)
        return AttentionLayers(
            encode_query,
            encoders,
            to_queries,
            [to_keys_values] * len(encoders),
            self.attention.out_proj,
            residual=unchanged if self.use_residual else nothing,
            post_norm=self.post_norm or unchanged,
        )

    def _attend(self, rectangle: Rectangle) -> list[Tensor]:
        """torch's own kernel, which has gradients and dropout."""
        heads, dropout = self.attention.num_heads, self.attention.dropout if self.training else 0.0
        parts = (rectangle.queries, *rectangle.keys_values.chunk(2, 2))
        q, k, v = (part.unflatten(2, (heads, -1)).transpose(1, 2) for part in parts)  # (rows, heads, tokens, d)
        real = None
        if rectangle.real_keys is not None:
            real = torch.from_numpy(rectangle.real_keys[:, None, None]).to(q.device)
        kernel = partial(functional.scaled_dot_product_attention, attn_mask=real, dropout_p=dropout)
        scores_per_query = k[..., 0].numel()
        scores = scores_per_query * q.shape[2]
        if not dropout or q.device.type != "cpu" or scores <= 4 * TILE_SCORES:
            return [kernel(q, k, v).transpose(1, 2).flatten(2)]
        run = partial(checkpoint, kernel, use_reentrant=False) if scores > MOST_SCORES else kernel
        tiles = q.split(max(_FEWEST_QUERIES, TILE_SCORES // scores_per_query), 2)
        return [torch.cat([run(tile, k, v) for tile in tiles], 2).transpose(1, 2).flatten(2)]

    def _settings(self) -> dict[str, Any]:
        return {"query": self._query(), "heads": self.attention.num_heads, "residual": bool(self.use_residual)}

    @classmethod
    def _arguments(cls, model: Model) -> dict[str, Any]:
        return {
            "input_feature_query": model.features[model.query],
            "number_of_heads": model.heads,
            "dropout": model.training.dropout,
            "use_residual": model.residual,
            "use_norm": model.weights.norm,
            "use_post_norm": "post_norm.weight" in model.weights.tensors,
        }
