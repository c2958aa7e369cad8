"""Streaming `aggregate`: blocks of rows, with long rows cut along their steps."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fusecli.aggregate import formula
from fusecli.aggregate.checks import refuse_empty_rows, split_segments, whole_numbers
from fusecli.aggregate.recipe import Recipe
from fusecli.aggregate.reducing import Reducing, reduced_rows
from fusecli.backends.base import Backend
from fusecli.base.errors import InputError
from fusecli.base.slicing import cut_by_cost
from fusecli.base.text import shape_text
from fusecli.engine.footprint import Footprint
from fusecli.engine.plan import Plan, Schedule
from fusecli.engine.step_results import StepLayout
from fusecli.engine.worker import Worker, row_of_step
from fusecli.files.stores import CALL_BYTES
from fusecli.rows.binding import step_reader
from fusecli.rows.blocks import Rows, chunks_of, is_read_to_find_steps, larger, spans_of
from fusecli.rows.contents import Contents
from fusecli.rows.feature import Feature, real_steps_of
from fusecli.rows.padding import MASK_TILE, BoundMask
from fusecli.rows.readers import GridReader
from fusecli.rows.steps import ABSENT, PerRow, Steps, as_array
from fusecli.rows.zero_padding import refuse_zero_ends

# A time-first file is read a step at a time, so a block takes enough rows to make each read this long.
_TIME_FIRST_RUN = 1 << 15
_POOLED_COPIES = 2  # a pooled row goes through about twice as many temporaries as a step does


class Segments:
    """The result has a row for each segment, so they are counted before the work."""

    def __init__(self, contents: Contents, recipe: Recipe) -> None:
        self._features, self._recipe = contents.features, recipe
        ((entry, *_),) = contents.named["--segments"].values()
        is_numeric = entry.tensor.dtype.kind in ("integer", "float")
        readers = [step_reader(feature, entry.tensor) if is_numeric else None for feature in self._features]
        if not readers[0] or not all(readers):
            feature = self._features[readers.index(None)]
            raise InputError(
                f"--segments needs an integer for each step, {shape_text(feature.mask_shape)} for {feature.name}, "
                f"but {entry.name} is {entry.tensor.dtype.name} {shape_text(entry.tensor.shape)}",
                "Save the ids as a mask would be, with a negative one where a step belongs to no segment.",
            )
        self._ids = BoundMask(
            entry.name, "mask", entry.tensor, readers[0], order=contents.alignment.order_of(entry.origin)
        )
        rows = [chunk.start + self.of_chunk(chunk)[1] for chunk in chunks_of(self._features, MASK_TILE * 16)]
        self.rows = np.concatenate([np.empty(0, "i8"), *rows])  # of the input, for each row of the result

    def of_chunk(self, chunk: slice) -> tuple[list[Steps], np.ndarray, np.ndarray]:
        rows, feature = range(chunk.start, chunk.stop), self._features[0]
        stored = feature.stored_steps(rows)
        ids = self._ids.for_each_step(rows, stored, feature.name, lambda ids: whole_numbers(ids[:, 0], self._ids.name))
        return split_segments(real_steps_of(self._features, rows), ids, stored.each_count, self._recipe)


class _Block(NamedTuple):
    rows: slice  # of the result
    steps: Sequence[Steps]  # of each feature
    segments: tuple[np.ndarray, np.ndarray] | None  # each row's row of the input, and its id


def _tiles_per_read(features: Sequence[Feature]) -> int:
    """A tile stays in the caches, which is best unless finding the steps costs more than reading them."""
    if any(f.order is not None and f.row_elements * f.reader.dtype.itemsize < CALL_BYTES for f in features):
        return 4  # the more shuffled rows a block has, the more of them share a call
    return 2 if is_read_to_find_steps(features) else 1


class AggregationBlocks:
    def __init__(
        self,
        plan: Plan,
        recipe: Recipe,
        layout: StepLayout | None,
        segments: Segments | None,
        reducing: Reducing | None,
        backend: Backend,
    ) -> None:
        self._plan, self._features, tile = plan, plan.features, backend.budget.tile * _tiles_per_read(plan.features)
        self._reducing, self._tiles = reducing, reducing.value if reducing else 1
        self._layout, self._segments, self._tile = layout, segments, tile
        self._result, self._ends = plan.computed[0], recipe.ends
        # Zeros at a row's ends are noticed in what is read, unless the ends aren't what is read.
        self._reads_ends = not (recipe.skip or recipe.skip_last or segments or recipe.combine == "steps")
        self._recipe = replace(recipe, skip=0, skip_last=0) if segments else recipe
        self._read_widths = [
            (feature.read_with[0] if feature.read_with else feature).width for feature in self._features
        ]
        self._width = sum([feature.width for feature in self._features])
        self._most_steps = max(1, tile // (self._width if recipe.keeps_steps else max(self._read_widths)))
        self._pooled_width = self._width * len(recipe.modes)
        self._fewest_rows = self._rows_for_long_reads()

    def _rows_for_long_reads(self) -> int:
        readers = [feature.reader for feature in self._features]
        widths = [reader.width for reader in readers if isinstance(reader, GridReader) and reader.is_time_first]
        if not widths:
            return 1
        # Where steps are written out again, the rows that help reading shorten the writes.
        wanted = math.isqrt(self._tile // self._width) if self._recipe.keeps_steps else _TIME_FIRST_RUN // min(widths)
        return max(1, min(wanted, self._tile // (_POOLED_COPIES * self._pooled_width)))

    def schedule(self) -> Schedule:
        chunks = chunks_of(self._features, self._tile * self._tiles, self._fewest_rows)
        # The steps that are read, and the result, each with what is made of them on the way.
        holds_steps = self._plan.reads_all_steps and self._reducing is not Reducing.WHILE_READING
        reading = 3 * self._tile if holds_steps else 0
        footprint = Footprint(reading + 3 * max(self._tile, self._pooled_width), has_kernels=bool(self._reducing))
        # Without masks, the blocks of a small file are those of every file of its shape.
        is_fixed = len(chunks) == 1 and self._reads_ends and not any(feature.masks for feature in self._features)
        blocks = self._split(chunks[0]) if is_fixed else ()
        return Schedule(chunks, (lambda _: blocks) if is_fixed else self._split, self._run, footprint)

    def _split(self, chunk: slice) -> list[_Block]:
        features, first_row, segments = self._features, chunk.start, None
        if self._segments:
            each, rows, ids = self._segments.of_chunk(chunk)
            first_row, segments = int(np.searchsorted(self._segments.rows, chunk.start)), (chunk.start + rows, ids)
        else:
            each = real_steps_of(features, range(chunk.start, chunk.stop))
        if not self._plan.contents.selection.zero_empty_rows:
            refuse_empty_rows([feature.name for feature in features], each, self._recipe, lambda row: chunk.start + row)
        for feature in () if self._reads_ends else features:
            stored_rows = as_array(feature.stored_steps(range(chunk.start, chunk.stop)).stored_rows)
            refuse_zero_ends(feature, stored_rows[stored_rows != ABSENT], self._ends)
        return [
            _Block(
                slice(first_row + some.start, first_row + some.stop),
                [steps.of_rows(some) for steps in each],
                segments and (segments[0][some], segments[1][some]),
            )
            for some in cut_by_cost(each[0].rows, self._row_costs(each), self._tile, self._fewest_rows)
        ]

    def _row_costs(self, each: Sequence[Steps]) -> PerRow:
        """The most elements that a row takes up at once."""
        costs: PerRow = _POOLED_COPIES * self._pooled_width
        if self._recipe.keeps_steps or self._recipe.totals:
            for steps, width in zip(each, self._read_widths, strict=True):
                if self._recipe.combine == "steps":
                    costs = costs + steps.counts * width
                else:
                    costs = larger(
                        costs, steps.counts * (self._width if self._recipe.keeps_steps else width) // self._tiles
                    )
        return costs

    def _run(self, block: _Block, worker: Worker) -> None:
        ends, rows = self._ends if self._reads_ends else (), range(block.rows.start, block.rows.stop)
        pairs = zip(self._features, block.steps, strict=True)
        if self._reducing:
            stored = [
                reduced_rows(*pair, ends, self._recipe, self._reducing, self._most_steps, worker) for pair in pairs
            ]
        else:
            stored = [worker.rows(*pair, ends) for pair in pairs]
        scales = formula.combine_steps(
            stored, lambda: [feature.stored_counts(rows) for feature in self._features], self._recipe, worker.ops
        )
        if self._layout:
            self._write_steps(
                self._layout, block, formula.side_by_side(scales, self._recipe, self._most_steps, worker.ops), worker
            )
            return
        pooled = formula.pool(scales, self._recipe, self._most_steps * self._tiles, worker.ops)
        values = worker.checked(self._result, pooled, partial(self._blame, block, worker))
        worker.writer.write(self._result.name, block.rows.start * (values.size // len(values)), values)
        for spec, numbers in zip(self._plan.computed[1:], block.segments or (), strict=True):
            worker.writer.write(spec.name, block.rows.start, numbers)

    def _write_steps(self, layout: StepLayout, block: _Block, joined: Rows, worker: Worker) -> None:
        spans = spans_of(joined.steps, self._most_steps)
        for span in spans:
            steps = joined.steps.between(span.start, span.stop)
            values = worker.checked(
                self._result,
                joined.read(span.start, span.stop).packed,
                lambda index, steps=steps: self._blame(block, worker, row_of_step(steps, index)),  # type: ignore[misc]
            )
            layout.write(
                self._result.name, block.rows, steps, values, worker.writer, len(spans) == 1 or steps.rows == 1
            )
        layout.write_mask(self._plan.computed[1:], block.rows, joined.steps, worker.writer)

    def _blame(self, block: _Block, worker: Worker, row: int) -> tuple[str, Iterator[tuple[Feature, Steps]]]:
        """The scales that pool to NaN or infinity on their own: NaN in a step that is passed over does no harm."""
        modes = ("sum",) if self._recipe.keeps_steps else self._recipe.modes
        alone = Recipe(
            modes, skip=self._recipe.skip, skip_last=self._recipe.skip_last, bidirectional=self._recipe.bidirectional
        )
        suspects = [
            (feature, steps.of_rows(slice(row, row + 1)))
            for feature, steps in zip(self._features, block.steps, strict=True)
        ]

        def is_finite(suspect: tuple[Feature, Steps]) -> bool:
            pooled = formula.pool([worker.rows(*suspect, ends=())], alone, self._most_steps, worker.ops)
            return float(abs(pooled).max()) < math.inf

        spoiled = [suspect for suspect in suspects if not is_finite(suspect)]
        return str(block.segments[0][row] if block.segments else block.rows.start + row), iter(spoiled or suspects)
