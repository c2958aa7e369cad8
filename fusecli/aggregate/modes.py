"""The pooling modes. Each takes a block of one scale, and gives (rows, units); zeros for a row without real steps."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fusecli.aggregate.totals import Totals
from fusecli.backends.base import Array, Ops
from fusecli.base.dtypes import F32
from fusecli.rows.blocks import Rows, larger
from fusecli.rows.steps import PerRow
from fusecli.rows.zero_padding import BOTH_ENDS, Ends


class Scale(NamedTuple):
    rows: Rows
    unskipped: Rows  # with the steps that --skip and --skip-last leave out
    totals: Totals  # those that the modes need

    @property
    def counts(self) -> PerRow:
        return self.rows.steps.counts


def step_at(rows: Rows, rank: PerRow, ops: Ops) -> Array:
    values, counts = rows.read(rank, rank + 1)
    return values[:, 0] if counts is None else ops.spread(values, np.flatnonzero(counts), len(counts))


def _divided(values: Array, divisor: float | np.ndarray, ops: Ops) -> Array:
    """By at least 1, since a row without steps has totals of zero."""
    if not isinstance(divisor, np.ndarray):
        return values / max(divisor, 1)
    exact = values if values.itemsize > 2 else ops.cast(values[:0], F32)  # counts aren't exact in 16 bits
    return values / ops.from_host(np.maximum(divisor, 1)[:, None], exact)


def last(scale: Scale, ops: Ops) -> Array:
    return step_at(scale.rows, scale.counts - 1, ops)


def both_directions(scale: Scale, ops: Ops) -> Array:
    """The backward half of a bidirectional network has seen the whole row at its first step."""
    half = scale.rows.width // 2
    return ops.concat([last(scale, ops)[:, :half], first(scale, ops)[:, half:]], 1)


def first(scale: Scale, ops: Ops) -> Array:
    return step_at(scale.rows, 0, ops)


def class_token(scale: Scale, ops: Ops) -> Array:
    return step_at(scale.unskipped, 0, ops)


def total(scale: Scale, ops: Ops) -> Array:
    return scale.totals.sum


def average(scale: Scale, ops: Ops) -> Array:
    return _divided(scale.totals.sum, scale.counts, ops)


def sqrt_mean(scale: Scale, ops: Ops) -> Array:
    return _divided(scale.totals.sum, scale.counts**0.5, ops)


def weighted_mean(scale: Scale, ops: Ops) -> Array:
    return _divided(scale.totals.ramp, scale.counts * (scale.counts + 1) / 2, ops)


def maximum(scale: Scale, ops: Ops) -> Array:
    steps = scale.rows.steps
    if steps.first_empty_row is None:
        return scale.totals.max
    return ops.fill_unless(scale.totals.max, steps.each_count > 0, 0)


def deviation(scale: Scale, ops: Ops) -> Array:
    variance = _divided(scale.totals.squared_deviations, larger(scale.counts - 1, 1), ops)
    is_zero = variance <= 0  # where the square root has no gradient
    return (abs(variance) + is_zero) ** 0.5 * ~is_zero


class Mode(NamedTuple):
    pool: Callable[[Scale, Ops], Array]
    totals: frozenset[str] = frozenset()  # gathered over all steps; without any, only one step of a row is read
    ends: Ends = BOTH_ENDS  # of a row, at which padding with zeros would change the result
    is_linear: bool = True  # mixing scales before it and after it give the same


POOLINGS = {
    "last": Mode(last, ends=("ends",)),
    "first": Mode(first, ends=("begins",)),
    "cls": Mode(class_token, ends=("begins",)),
    "sum": Mode(total, frozenset({"sum"}), ends=()),
    "average": Mode(average, frozenset({"sum"})),
    "weighted-mean": Mode(weighted_mean, frozenset({"ramp"})),
    "sqrt-mean": Mode(sqrt_mean, frozenset({"sum"})),
    "max": Mode(maximum, frozenset({"max"}), is_linear=False),
    "std": Mode(deviation, frozenset({"squared_deviations"}), is_linear=False),
    "concat": Mode(last, ends=("ends",)),
}
MODES = (*POOLINGS, "flatten", "sequence", "none")
