"""Planning `aggregate`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np

from fusecli.aggregate.blocks import AggregationPlan, real_mask
from fusecli.aggregate.recipe import POOLING_MODES, Recipe
from fusecli.base import limits
from fusecli.base.dtypes import BOOL
from fusecli.base.errors import InputError
from fusecli.base.slicing import cut
from fusecli.engine.plan import OUTPUT_MASK, natural_dtype
from fusecli.files.provenance import Record
from fusecli.files.writer import TensorSpec
from fusecli.rows.catalog import Catalog
from fusecli.rows.feature import MASK_TILE, Feature
from fusecli.rows.kept import check_kept, choose_kept
from fusecli.rows.masks import attach_masks
from fusecli.rows.options import OutputOptions, Selection
from fusecli.rows.selection import choose_features


@dataclass(frozen=True)
class Aggregation:
    recipe: Recipe
    result_name = "aggregated"

    def plan(self, catalog: Catalog, selection: Selection, output: OutputOptions) -> AggregationPlan:
        recipe = self.recipe
        kept = choose_kept(catalog, selection.keep)
        features = choose_features(catalog, selection, kept, {recipe.rank})
        shape = recipe.result_shape([feature.name for feature in features], [feature.shape for feature in features])
        if not recipe.keeps_steps and shape[1] > limits.POOLED_WIDTH:
            raise InputError(
                f"the result would be {shape[1]:,} units wide, over the limit of {limits.POOLED_WIDTH:,}",
                "Take fewer modes at once.",
            )
        check_kept(kept, shape[0])
        features = attach_masks(features, catalog, selection, one_clock=True)
        uneven = [f for f in features if catalog.records[f.entry.origin].get("uneven_steps") and not selection.no_mask]
        if uneven and recipe.modes[0] in POOLING_MODES:
            raise InputError(
                f"{uneven[0].name} joins scales whose real steps differ, so pooling it would count their zero padding",
                "Pool the scales themselves, or add --no-mask to pool the zeros too.",
            )

        axes = ("batch", "time", "units") if len(shape) == 3 else ("batch", "units")
        computed = [TensorSpec(output.name or self.result_name, output.dtype or natural_dtype(features), shape, axes)]
        details: Record = {"operation": "aggregate", "options": self._options, "columns": _columns(features, recipe)}
        if recipe.modes == ("sequence",):
            details["uneven_steps"] = bool(uneven) or _real_steps_differ(features, recipe.skip)
            if recipe.skip or any(feature.masks for feature in features):
                computed.append(TensorSpec(OUTPUT_MASK, BOOL, shape[:2], axes[:2]))
        return AggregationPlan(
            catalog=catalog,
            features=features,
            kept=kept,
            selection=selection,
            output=output,
            computed=computed,
            title=self._title,
            roles=["scale"] * len(features),
            axis_names=("time", "units"),
            details=details,
            recipe=recipe,
        )

    @cached_property
    def _options(self) -> Record:
        return {name: getattr(self.recipe, name) for name in self.recipe.__dataclass_fields__}

    @cached_property
    def _title(self) -> str:
        flags = [name.replace("_", "-") for name, value in self._options.items() if value is True]
        skip = [f"skip {self.recipe.skip}"] if self.recipe.skip else []
        return ", ".join([f"aggregate: {' + '.join(self.recipe.modes)}", *skip, *flags])


def _columns(features: Sequence[Feature], recipe: Recipe) -> list[Record]:
    """In `flatten` and `sequence`, these are the columns within each step."""
    parts = [(mode, feature) for mode in recipe.modes for feature in features]
    stops = accumulate(feature.view.units for _, feature in parts)
    return [
        {"feature": feature.name, "mode": mode, "start": stop - feature.view.units, "stop": stop}
        for (mode, feature), stop in zip(parts, stops, strict=True)
    ]


def _real_steps_differ(features: Sequence[Feature], skip: int) -> bool:
    longest = max(feature.view.steps for feature in features)
    if len(features) == 1 or not any(feature.masks for feature in features):
        return any(feature.view.steps < longest for feature in features)
    for rows in cut(features[0].view.rows, MASK_TILE // longest):
        paddings = [feature.padding(rows, skip) for feature in features]
        for span in cut(longest, MASK_TILE):
            first, *others = (real_mask(*pair, rows, span) for pair in zip(features, paddings, strict=True))
            if not all(np.array_equal(first, other) for other in others):
                return True
    return False
