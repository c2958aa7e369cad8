"""Large jobs that only add steps up leave that to a compiled kernel, which takes them as they are stored.

Only the job decides, since the kernel rounds differently, and results mustn't depend on the cores.
"""

from enum import Enum

import numpy as np

from fusecli.aggregate.recipe import Recipe
from fusecli.backends.base import Backend, Tokens
from fusecli.base.dtypes import F32
from fusecli.engine.plan import Plan
from fusecli.rows.blocks import Loader, Rows, sum_of_steps
from fusecli.rows.feature import Feature
from fusecli.rows.readers import GridReader
from fusecli.rows.steps import PerRow, Steps
from fusecli.rows.zero_padding import Ends, watch_for_zeros

HALVES_WORTH_SUMMING = 1e8
FLOATS_WORTH_SUMMING = 4e8
FEWEST_STEPS = 64  # in shorter rows of float32, NumPy is as fast


class Summing(Enum):
    """The value is how many tiles of steps a block takes."""

    WHILE_READING = 32  # they aren't held
    AFTER_READING = 2  # for 16-bit floats, which it spares writing and reading again as float32


def choose_summing(plan: Plan, recipe: Recipe, backend: Backend) -> Summing | None:
    has_many_halves = plan.halves >= HALVES_WORTH_SUMMING
    if not has_many_halves and (
        plan.elements < FLOATS_WORTH_SUMMING or any(feature.usual_steps < FEWEST_STEPS for feature in plan.features)
    ):
        return None
    if backend.name != "numpy" or plan.arithmetic != F32 or not recipe.only_sums:
        return None
    from fusecli.backends.compiled.sums import can_sum

    readers = [feature.reader for feature in plan.features]
    if any(feature.read_with for feature in plan.features):
        return None
    if any(isinstance(reader, GridReader) and not reader.has_adjoining_steps for reader in readers):
        return None
    is_in_files = all(reader.in_file() for reader in readers)
    if not (is_in_files or has_many_halves) or not all(can_sum(reader.dtype, reader.width) for reader in readers):
        return None
    return Summing.WHILE_READING if is_in_files else Summing.AFTER_READING


def summed_rows(feature: Feature, steps: Steps, ends: Ends, summing: Summing, most_steps: int, loader: Loader) -> Rows:
    """Reading them gives a single step for each row: the sum of those that were asked for."""
    from fusecli.backends.compiled.sums import Runs, sum_in_file, sum_in_memory

    reader = feature.reader

    def read(first: PerRow, stop: PerRow) -> Tokens:
        loader.before_reading()
        some = steps.between(first, stop)
        runs = Runs(some.rows, some.row, some.length, reader.width, reader.dtype)
        if summing is Summing.WHILE_READING and (place := reader.in_file()):
            sums = sum_in_file(place.file.descriptor, place.address + reader.addresses(some), runs)
        else:
            sums = sum_in_memory(np.ascontiguousarray(reader.read(some)), runs)
        if sums is None:  # the usual way of reading says what is wrong
            return Tokens(sum_of_steps(loader.rows(feature, some, ends), most_steps, loader.ops)[:, None])
        watch_for_zeros(feature, some, sums.outer, ends)
        return Tokens(sums.totals[:, None])

    return Rows(steps, reader.width, read)
