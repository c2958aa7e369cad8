"""Large jobs that sum steps, take their maximum or pick one use a compiled kernel, which takes steps as stored.

Only the job decides, since the kernel rounds differently, and results mustn't depend on the cores.
"""

from enum import Enum

import numpy as np

from fusecli.aggregate.recipe import Recipe
from fusecli.aggregate.totals import Totals
from fusecli.backends.base import Backend, Tokens
from fusecli.base.dtypes import F32
from fusecli.engine.plan import Plan
from fusecli.files.stores import CALL_BYTES
from fusecli.rows.blocks import Loader, Rows, spans_of
from fusecli.rows.feature import Feature
from fusecli.rows.readers import GridReader
from fusecli.rows.steps import PerRow, Steps
from fusecli.rows.zero_padding import Ends, watch_for_zeros

HALVES_WORTH_REDUCING = 1e8
FLOATS_WORTH_REDUCING = 4e8
READS_WORTH_REDUCING = 40_000
FEWEST_STEPS = 64  # in shorter rows of float32, NumPy is as fast


class Reducing(Enum):
    """The value is how many tiles of steps a block takes."""

    WHILE_READING = 32  # they aren't held
    AFTER_READING = 2  # for 16-bit floats, which it spares writing and reading again as float32


def choose_reducing(plan: Plan, recipe: Recipe, backend: Backend) -> Reducing | None:
    has_many_halves = plan.reads_all_steps and plan.halves >= HALVES_WORTH_REDUCING
    if not (has_many_halves or _repays_reading(plan)):
        return None
    if backend.name != "numpy" or plan.arithmetic != F32 or not recipe.reduction:
        return None
    from fusecli.backends.compiled.reductions import can_reduce

    readers = [feature.reader for feature in plan.features]
    if any(feature.read_with for feature in plan.features):
        return None
    if any(isinstance(reader, GridReader) and not reader.has_adjoining_steps for reader in readers):
        return None
    is_in_files = all(reader.in_file() for reader in readers)
    if not (is_in_files or has_many_halves) or not all(can_reduce(reader.dtype, reader.width) for reader in readers):
        return None
    return Reducing.WHILE_READING if is_in_files else Reducing.AFTER_READING


def _repays_reading(plan: Plan) -> bool:
    features = plan.features
    if plan.reads_all_steps:
        return plan.elements >= FLOATS_WORTH_REDUCING and all(one.usual_steps >= FEWEST_STEPS for one in features)
    # A step of a long row takes a read of its own, and in Python those hold the GIL for a third of their time.
    return features[0].rows * len(features) >= READS_WORTH_REDUCING and all(
        one.row_elements * one.reader.dtype.itemsize >= CALL_BYTES for one in features
    )


def reduced_rows(
    feature: Feature, steps: Steps, ends: Ends, recipe: Recipe, reducing: Reducing, most_steps: int, loader: Loader
) -> Rows:
    """Reading them gives a single step for each row: the recipe's reduction of those that were asked for."""
    from fusecli.backends.compiled.reductions import Runs, reduce_in_file, reduce_in_memory

    reader, reduction = feature.reader, recipe.reduction
    assert reduction

    def read(first: PerRow, stop: PerRow) -> Tokens:
        loader.before_reading()
        some = steps.between(first, stop)
        runs = Runs(some.rows, some.row, some.length, reader.width, reader.dtype)
        if reducing is Reducing.WHILE_READING and (place := reader.in_file()):
            reduced = reduce_in_file(reduction, place.file.descriptor, place.address + reader.addresses(some), runs)
        else:
            reduced = reduce_in_memory(reduction, np.ascontiguousarray(reader.read(some)), runs)
        if reduced is None:  # the usual way of reading says what is wrong
            rows, totals = loader.rows(feature, some, ends), Totals({reduction}, loader.ops)
            for span in spans_of(some, most_steps):
                totals.add(rows.read(span.start, span.stop), span)
            return Tokens(getattr(totals, reduction)[:, None])
        watch_for_zeros(feature, some, reduced.outer, ends)
        return Tokens(reduced.totals[:, None])

    return Rows(steps, reader.width, read)
