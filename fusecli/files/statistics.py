"""A tensor's statistics, streamed."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from fusecli.base.dtypes import DType
from fusecli.base.minifloats import decode
from fusecli.base.slicing import cut
from fusecli.files.tensors import Tensor

_PIECE_ELEMENTS = 1 << 18
_PIECES_PER_TASK = 32


class Statistics(NamedTuple):
    """All but the last two are over the finite values."""

    finite: int = 0
    minimum: float = math.inf
    maximum: float = -math.inf
    mean: float = 0.0
    squared_deviations: float = 0.0
    nan: int = 0
    infinite: int = 0

    @property
    def deviation(self) -> float:
        return math.sqrt(self.squared_deviations / self.finite)


def measure(tensor: Tensor, threads: int) -> Statistics:
    pool = ThreadPoolExecutor(threads)
    try:
        pieces = list(tensor.pieces(_PIECE_ELEMENTS))
        tasks = (pieces[some] for some in cut(len(pieces), _PIECES_PER_TASK))
        return reduce(_joined, pool.map(partial(_measure_pieces, tensor.dtype), tasks), Statistics())
    finally:
        pool.shutdown(cancel_futures=True)


def _measure_pieces(dtype: DType, pieces: list[Callable[[], np.ndarray]]) -> Statistics:
    with np.errstate(all="ignore"):
        return reduce(_joined, (_measure_values(decode(read().ravel(), dtype)) for read in pieces))


def _measure_values(values: np.ndarray) -> Statistics:
    if not values.size:
        return Statistics()
    lowest, highest = values.min().item(), values.max().item()
    if not (math.isfinite(lowest) and math.isfinite(highest)):
        finite, nan = values[np.isfinite(values)], int(np.count_nonzero(np.isnan(values)))
        rest = _measure_values(finite)
        return rest._replace(nan=nan, infinite=len(values) - len(finite) - nan)
    centred = values.astype("f8")
    mean = float(centred.mean())
    centred -= mean
    return Statistics(len(values), lowest + 0, highest + 0, mean, float(centred @ centred))


def _joined(left: Statistics, right: Statistics) -> Statistics:
    """Joining deviations about each part's own mean loses no digits to a large offset."""
    count, gap = left.finite + right.finite, right.mean - left.mean
    share = right.finite / max(1, count)
    return Statistics(
        count,
        min(left.minimum, right.minimum),
        max(left.maximum, right.maximum),
        left.mean + gap * share,
        left.squared_deviations + right.squared_deviations + left.finite * share * gap * gap,
        left.nan + right.nan,
        left.infinite + right.infinite,
    )
