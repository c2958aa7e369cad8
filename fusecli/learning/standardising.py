"""Bringing each column to a mean of 0 and a deviation of 1, so that its unit doesn't matter."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from fusecli.aggregate.totals import Totals
from fusecli.backends.base import Tokens
from fusecli.backends.numpy_backend import NumpyOps
from fusecli.base.slicing import cut

_PIECE_ELEMENTS = 1 << 17


class Standardiser(NamedTuple):
    mean: np.ndarray
    scale: np.ndarray  # 1 for a constant column, which is only centred
    is_constant: np.ndarray

    def __call__(self, values: np.ndarray, in_place: bool = False) -> np.ndarray:
        """In float32."""
        centred = np.subtract(values, self.mean.astype(values.dtype), out=values if in_place else None)
        centred /= self.scale.astype(values.dtype)
        return centred.astype("f4", copy=False)

    @property
    def deviation(self) -> np.ndarray:
        return np.where(self.is_constant, 0, self.scale)

    def undo(self, values: np.ndarray) -> np.ndarray:
        return values * self.deviation + self.mean


class Moments:
    """Gathers blocks of (rows, columns)."""

    def __init__(self, columns: int) -> None:
        self._columns, self._totals = columns, Totals({"squared_deviations"}, NumpyOps())

    def add(self, values: np.ndarray, rows: np.ndarray | None = None) -> None:
        """Only its `rows`, if they are given."""
        for some in cut(len(values if rows is None else rows), max(16, _PIECE_ELEMENTS // self._columns)):
            self._totals.add(Tokens(values[None, some if rows is None else rows[some]].astype("f8")), some)

    def standardiser(self) -> Standardiser:
        totals = self._totals
        mean = deviation = np.zeros(self._columns)
        if totals.count is not None:
            mean, deviation = totals.mean[0], np.sqrt(np.maximum(totals.squared_deviations / totals.count, 0))[0]
        is_constant = deviation <= 1e-13 * abs(mean)
        return Standardiser(mean, np.where(is_constant, 1, deviation), is_constant)


def standardiser_of(blocks: Iterable[np.ndarray], columns: int) -> Standardiser:
    moments = Moments(columns)
    for values in blocks:
        moments.add(values)
    return moments.standardiser()
