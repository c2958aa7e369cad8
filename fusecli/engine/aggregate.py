"""Planning and streaming `aggregate`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate

import numpy as np

from fusecli.backends.base import Array, Backend, Mask
from fusecli.dtypes import BOOL
from fusecli.engine.catalog import Catalog
from fusecli.engine.feature import MASK_TILE, Feature
from fusecli.engine.masks import attach_masks
from fusecli.engine.options import OutputOptions, Selection
from fusecli.engine.plan import Plan, Schedule, natural_dtype
from fusecli.engine.selection import check_kept, choose_features, choose_kept
from fusecli.engine.worker import Worker
from fusecli.errors import InputError
from fusecli.files.provenance import Record
from fusecli.files.writer import TensorSpec
from fusecli.ops import aggregation
from fusecli.ops.padding import Padding, empty_row_error
from fusecli.ops.recipe import POOLING_MODES, Recipe
from fusecli.slicing import cut, extent

# A time-first file is read a step at a time, so a block takes enough rows to make each read this long.
_TIME_FIRST_RUN = 1 << 15


@dataclass(frozen=True)
class Aggregation:
    recipe: Recipe
    result_name = "aggregated"

    def plan(self, catalog: Catalog, selection: Selection, output: OutputOptions) -> "AggregationPlan":
        recipe = self.recipe
        kept = choose_kept(catalog, selection.keep)
        features = choose_features(catalog, selection, kept, {recipe.rank})
        shape = recipe.result_shape([feature.name for feature in features], [feature.shape for feature in features])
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
                computed.append(TensorSpec("attention_mask", BOOL, shape[:2], axes[:2]))
        roles = ["scale"] * len(features)
        return AggregationPlan(
            catalog,
            features,
            kept,
            selection,
            output,
            computed,
            self._title,
            roles,
            ("time", "units"),
            [],
            details,
            0,
            recipe,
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


def _real_steps(feature: Feature, padding: Padding | None, rows: slice, span: slice) -> Mask:
    """Like a mask for `span`, which may reach past the scale's end."""
    real = np.zeros((extent(rows), extent(span)), bool)
    if (inside := min(span.stop, feature.view.steps) - span.start) > 0:
        real[:, :inside] = padding.real(slice(span.start, span.start + inside)) if padding else True
    return real


def _real_steps_differ(features: Sequence[Feature], skip: int) -> bool:
    longest = max(feature.view.steps for feature in features)
    if len(features) == 1 or not any(feature.masks for feature in features):
        return any(feature.view.steps < longest for feature in features)
    for rows in cut(features[0].view.rows, MASK_TILE // longest):
        paddings = [feature.padding(rows, skip) for feature in features]
        for span in cut(longest, MASK_TILE):
            first, *others = (_real_steps(*pair, rows, span) for pair in zip(features, paddings, strict=True))
            if not all(np.array_equal(first, other) for other in others):
                return True
    return False


class _StoredScale:
    def __init__(self, feature: Feature, rows: slice, skip: int, tile: int, worker: Worker) -> None:
        self.length, self.padding = feature.view.steps, feature.padding(rows, skip)
        self._feature, self._rows, self._tile, self._worker = feature, rows, tile, worker

    @property
    def spans(self) -> Sequence[slice]:
        return cut(self.length, self._tile // (extent(self._rows) * self._feature.view.units))

    def steps(self, span: slice) -> Array:
        return self._worker.read(self._feature, self._rows, span)

    def step(self, index: int | np.ndarray) -> Array:
        return self._worker.pick(self._feature, self._rows, index)


@dataclass(frozen=True)
class AggregationPlan(Plan):
    recipe: Recipe = Recipe()  # noqa: RUF009 (it is frozen)

    def schedule(self, backend: Backend) -> Schedule:
        recipe, tile, views = self.recipe, backend.budget.tile, [feature.view for feature in self.features]
        width, longest = sum(view.units for view in views), max(view.steps for view in views)
        reads_all = recipe.keeps_steps or bool(recipe.reductions)
        if recipe.keeps_steps:
            row_elements = longest * width
        elif recipe.reductions:
            row_elements = max(view.steps * view.units for view in views)
        else:
            row_elements = longest if recipe.skip or any(feature.masks for feature in self.features) else 1
        rows = tile // row_elements
        if time_first := [view.units for view in views if view.layout == "time-first"]:
            # Where steps are written out again, the rows that help reading shorten the writes.
            wanted = int((tile / width) ** 0.5) if recipe.keeps_steps else _TIME_FIRST_RUN // min(time_first)
            rows = max(rows, wanted)
        pooled_width = width * len(recipe.modes)
        block_rows = max(1, min(rows, tile // pooled_width))
        return Schedule(
            cut(views[0].rows, block_rows),
            partial(self._run, tile),
            held_elements=3 * tile + 3 * (max(tile, width) if recipe.keeps_steps else block_rows * pooled_width),
            read_elements=sum(view.size if reads_all else view.rows * view.units for view in views),
        )

    def _run(self, tile: int, rows: slice, worker: Worker) -> None:
        scales = [_StoredScale(feature, rows, self.recipe.skip, tile, worker) for feature in self.features]
        for feature, scale in zip(self.features, scales, strict=True):
            empty = scale.padding.empty_row if scale.padding else None
            if empty is not None and not self.selection.zero_empty_rows:
                after = f" after --skip {self.recipe.skip}" if self.recipe.skip else ""
                raise empty_row_error(rows.start + empty, f"step in {feature.name}{after}")
        if self.recipe.keeps_steps:
            self._stack(scales, tile, rows, worker)
        else:
            pooled = aggregation.pool(scales, self.recipe, worker.ops)
            worker.write(
                self.result,
                self.result.shape,
                (rows, slice(0, pooled.shape[1])),
                pooled,
                partial(self._suspects, tile, worker),
            )

    def _stack(self, scales: Sequence[_StoredScale], tile: int, rows: slice, worker: Worker) -> None:
        width = sum(feature.view.units for feature in self.features)
        shape = (self.result.shape[0], max(scale.length for scale in scales), width)
        divisors = aggregation.flatten_divisors(scales, self.recipe, worker.ops)
        for span in cut(shape[1], tile // (extent(rows) * width)):
            joined = aggregation.stack(scales, span, self.recipe, divisors, worker.ops)
            worker.write(
                self.result, shape, (rows, span, slice(0, width)), joined, partial(self._suspects, tile, worker)
            )
            if len(self.computed) > 1:
                masks = [_real_steps(f, s.padding, rows, span) for f, s in zip(self.features, scales, strict=True)]
                worker.writer.write("attention_mask", shape[:2], (rows, span), np.logical_or.reduce(masks))

    def _suspects(self, tile: int, worker: Worker, row: int) -> Sequence[Feature]:
        """Those that pool to something not finite on their own: NaN in a step that is passed over does no harm."""
        probe = Recipe(("sum",)) if self.recipe.keeps_steps else self.recipe
        scales = [
            _StoredScale(feature, slice(row, row + 1), self.recipe.skip, tile, worker) for feature in self.features
        ]
        peaks = [float(abs(aggregation.pool([scale], probe, worker.ops)).max()) for scale in scales]
        return [
            feature for feature, peak in zip(self.features, peaks, strict=True) if not peak < np.inf
        ] or self.features
