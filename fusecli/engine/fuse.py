"""Planning `fuse`."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from fusecli.backends.base import Backend
from fusecli.dtypes import BOOL, F64
from fusecli.engine.catalog import Catalog
from fusecli.engine.fuse_blocks import FusionBlocks
from fusecli.engine.masks import attach_masks
from fusecli.engine.options import OutputOptions, Selection
from fusecli.engine.pairing import check_reading, features_for, query_among
from fusecli.engine.plan import Plan, Schedule, natural_dtype
from fusecli.engine.selection import check_kept, choose_kept
from fusecli.files.writer import TensorSpec
from fusecli.ops.fusion import Layers, check_widths
from fusecli.weights.model import HEAD_OUTPUTS, Seed, Weights
from fusecli.weights.prepare import prepare
from fusecli.weights.strategy import Sizes, cheapest


@dataclass(frozen=True)
class Fusion:
    """Either `seed` is None, or `weights` are those it gave for the first file of a batch, if any yet."""

    weights: Weights | None
    seed: Seed | None = None
    source: str = ""  # where the weights come from, for the report
    query: str | None = None
    residual: bool | None = None
    attention: bool = False
    heat_map: bool = False
    prepared: dict[object, Layers] = field(default_factory=dict)  # so that a batch prepares its weights once
    result_name = "fused"

    def plan(self, catalog: Catalog, selection: Selection, output: OutputOptions) -> "FusionPlan":
        kept = choose_kept(catalog, selection.keep)
        features = features_for(None if self.seed else self.weights, catalog, selection, kept)
        names, widths = tuple(feature.name for feature in features), [feature.view.units for feature in features]
        weights = self.weights or (self.seed and self.seed.weights(widths))
        assert weights
        check_widths(names, widths, weights.widths)
        position = query_among(self.query, features, catalog, weights.query)
        check_kept(kept, features[0].shape[0])
        features = attach_masks(features, catalog, selection, one_clock=False)
        check_reading(weights, features, catalog, selection)
        residual = weights.residual if self.residual is None else self.residual
        query, keys = features[position], features[:position] + features[position + 1 :]
        key_tokens = sum(key.view.steps for key in keys)

        dtype, lead = output.dtype or natural_dtype(features), query.shape[:-1]
        axes = {1: ("batch",), 2: ("batch", "tokens"), 3: ("batch", "time", "tokens")}[len(lead)]
        computed = [TensorSpec(output.name or self.result_name, dtype, (*lead, weights.hidden), (*axes, "hidden"))]
        if query.masks:
            computed.append(TensorSpec("attention_mask", BOOL, lead, axes))
        if self.attention:
            shape = (*lead, key_tokens) if len(lead) > 1 else (*lead, 1, key_tokens)
            computed.append(TensorSpec("attention", dtype, shape, (*(axes[:-1] or axes), "queries", "keys")))
        if weights.task:
            bias = weights.tensors["head.bias"]
            outputs, dtype = (
                () if weights.scalar_head else bias.shape,
                output.dtype or (F64 if bias.itemsize == 8 else dtype),
            )
            computed.append(TensorSpec(HEAD_OUTPUTS[weights.task], dtype, (lead[0], *outputs), ("batch", "outputs")))

        notes = [f"weights: {self.source}" + (", untrained" if weights.untrained else "")]
        if not self.seed and weights.query not in (None, position):
            notes.append(f"--query {query.name} overrides the recorded query, {names[weights.query or 0]}")
        if not self.seed and weights.features and residual != weights.residual:
            notes.append(f"--{'' if residual else 'no-'}residual overrides what the weights record")
        if key_tokens < 2:
            notes.append(
                "with one key token, attention is constant" if keys else "with one feature, there is no attention"
            )
        options = {"query": query.name, "heads": weights.heads, "hidden_dim": weights.hidden, "norm": weights.norm}
        details = {
            "operation": "fuse",
            "options": options | {"residual": residual, "attention": self.attention},
            "weights": {"digest": weights.digest, "untrained": weights.untrained},
            "columns": [
                {"feature": query.name, "keys": [key.name for key in keys], "start": 0, "stop": weights.hidden}
            ],
        }
        views = [feature.view for feature in (query, *keys)]
        tokens, units = tuple(view.steps for view in views), tuple(view.units for view in views)
        sizes = Sizes(query.view.rows, tokens, units, weights.hidden, weights.heads or 1, residual)
        return FusionPlan(
            catalog=catalog,
            features=features,
            kept=kept,
            selection=selection,
            output=output,
            computed=computed,
            title=f"fuse: {replace(weights, residual=residual).description}",
            roles=["query" if feature is query else "key" for feature in features],
            axis_names=("tokens", "width"),
            notes=notes,
            details=details,
            flops=2 * cheapest(sizes)[1],
            fusion=self,
            base_weights=weights,
            query=position,
            sizes=sizes,
        )


@dataclass(frozen=True, kw_only=True)
class FusionPlan(Plan):
    fusion: Fusion
    base_weights: Weights
    query: int
    sizes: Sizes

    @cached_property
    def weights(self) -> Weights:
        """With every setting as this job uses it."""
        names = tuple(feature.name for feature in self.features)
        return replace(self.base_weights, features=names, query=self.query, residual=self.sizes.residual)

    def schedule(self, backend: Backend) -> Schedule:
        strategy, prepared = cheapest(self.sizes)[0], self.fusion.prepared
        key = (backend, self.query, strategy, self.arithmetic)
        if key not in prepared:
            with backend.lane() as ops:
                prepared[key] = prepare(self.weights, self.query, strategy, ops, self.arithmetic)
        blocks = FusionBlocks(
            self, self.weights, self.sizes, strategy, prepared[key], backend.budget, self.fusion.heat_map
        )
        return blocks.schedule()
