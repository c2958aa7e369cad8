"""Streaming `aggregate`: blocks of rows, with long rows cut along their steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from fusecli.aggregate import formula as aggregation
from fusecli.aggregate.recipe import Recipe
from fusecli.backends.base import Array, Backend, Mask
from fusecli.base.slicing import cut, extent
from fusecli.engine.plan import OUTPUT_MASK, Plan, Schedule
from fusecli.engine.worker import Worker
from fusecli.rows.feature import Feature
from fusecli.rows.padding import Padding, empty_row_error

# A time-first file is read a step at a time, so a block takes enough rows to make each read this long.
_TIME_FIRST_RUN = 1 << 15


def real_mask(feature: Feature, padding: Padding | None, rows: slice, span: slice) -> Mask:
    """Like a mask for `span`, which may reach past the scale's end."""
    real = np.zeros((extent(rows), extent(span)), bool)
    if (inside := min(span.stop, feature.view.steps) - span.start) > 0:
        real[:, :inside] = padding.real(slice(span.start, span.start + inside)) if padding else True
    return real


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


@dataclass(frozen=True, kw_only=True)
class AggregationPlan(Plan):
    recipe: Recipe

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
            box = (rows, slice(0, pooled.shape[1]))
            worker.write(self.result, self.result.shape, box, pooled, partial(self._suspects, tile, worker))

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
                masks = [real_mask(f, s.padding, rows, span) for f, s in zip(self.features, scales, strict=True)]
                worker.writer.write(OUTPUT_MASK, shape[:2], (rows, span), np.logical_or.reduce(masks))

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
