"""Planning `fuse`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from fusecli.backends.base import Backend
from fusecli.base.dtypes import BOOL, F64
from fusecli.engine.plan import OUTPUT_MASK, Plan, Schedule, natural_dtype
from fusecli.files.writer import TensorSpec
from fusecli.fusion.blocks import FusionBlocks
from fusecli.fusion.formula import Layers, check_widths
from fusecli.fusion.pairing import features_for, query_among
from fusecli.fusion.shortcuts.prepare import prepare
from fusecli.fusion.shortcuts.strategy import Sizes, cheapest
from fusecli.fusion.tiling import choose_tiling
from fusecli.fusion.weights import HEAD_OUTPUTS, NewWeights, Weights
from fusecli.rows.catalog import Catalog
from fusecli.rows.feature import Feature
from fusecli.rows.kept import check_kept, choose_kept
from fusecli.rows.masks import attach_masks
from fusecli.rows.options import OutputOptions, Selection
from fusecli.rows.reading import check_reading


@dataclass(frozen=True)
class Fusion:
    """With `new`, `weights` are those made for the first file of a batch, or None until then."""

    weights: Weights | None
    new: NewWeights | None = None
    source: str = ""  # where the weights come from, for the report
    query: str | None = None
    residual: bool | None = None
    attention: bool = False
    heat_map: bool = False
    prepared: dict[object, Layers] = field(default_factory=dict)  # so that a batch prepares its weights once
    result_name = "fused"

    def plan(self, catalog: Catalog, selection: Selection, output: OutputOptions) -> "FusionPlan":
        kept = choose_kept(catalog, selection.keep)
        features = features_for(None if self.new else self.weights, catalog, selection, kept)
        names, widths = tuple(feature.name for feature in features), [feature.view.units for feature in features]
        weights = self.weights or (self.new and self.new.make(widths))
        assert weights
        check_widths(names, widths, weights.widths)
        position = query_among(self.query, features, catalog, weights.query)
        check_kept(kept, features[0].shape[0])
        features = attach_masks(features, catalog, selection, one_clock=False)
        check_reading(weights.reading or (), features, catalog, selection)
        residual = weights.residual if self.residual is None else self.residual
        query, keys = features[position], features[:position] + features[position + 1 :]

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
            computed=self._outputs(features, query, weights, output),
            title=f"fuse: {replace(weights, residual=residual).description}",
            roles=["query" if feature is query else "key" for feature in features],
            axis_names=("tokens", "width"),
            notes=self._notes(weights, names, position, sizes),
            details=details,
            flops=2 * cheapest(sizes)[1],
            fusion=self,
            base_weights=weights,
            query=position,
            sizes=sizes,
        )

    def _outputs(
        self, features: Sequence[Feature], query: Feature, weights: Weights, output: OutputOptions
    ) -> list[TensorSpec]:
        dtype, lead = output.dtype or natural_dtype(features), query.shape[:-1]
        axes = {1: ("batch",), 2: ("batch", "tokens"), 3: ("batch", "time", "tokens")}[len(lead)]
        specs = [TensorSpec(output.name or self.result_name, dtype, (*lead, weights.hidden), (*axes, "hidden"))]
        if query.masks:
            specs.append(TensorSpec(OUTPUT_MASK, BOOL, lead, axes))
        if self.attention:
            keys = sum(feature.view.steps for feature in features if feature is not query)
            shape = (*lead, keys) if len(lead) > 1 else (*lead, 1, keys)
            specs.append(TensorSpec("attention", dtype, shape, (*(axes[:-1] or axes), "queries", "keys")))
        if weights.task:
            bias = weights.tensors["head.bias"]
            shape = lead[:1] if weights.scalar_head else (lead[0], len(bias))
            head_dtype = F64 if bias.itemsize == 8 and not output.dtype else dtype
            specs.append(TensorSpec(HEAD_OUTPUTS[weights.task], head_dtype, shape, ("batch", "outputs")))
        return specs

    def _notes(self, weights: Weights, names: Sequence[str], query: int, sizes: Sizes) -> list[str]:
        notes = [f"weights: {self.source}" + (", untrained" if weights.untrained else "")]
        if weights.features and query != weights.query:
            notes.append(f"--query {names[query]} overrides the recorded query, {names[weights.query or 0]}")
        if weights.features and sizes.residual != weights.residual:
            notes.append(f"--{'' if sizes.residual else 'no-'}residual overrides what the weights record")
        if len(names) == 1:
            notes.append("with one feature, there is no attention")
        elif sum(sizes.tokens[1:]) == 1:
            notes.append("with one key token, attention is constant")
        return notes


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
        tiling = choose_tiling(self.sizes, strategy, backend.budget, self.fusion.attention or self.fusion.heat_map)
        return FusionBlocks(self, self.weights, self.sizes, prepared[key], tiling, self.fusion.heat_map).schedule()
