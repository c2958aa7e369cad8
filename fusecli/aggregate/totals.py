"""What the pooling modes gather over all real steps, in one pass."""

from collections.abc import Collection

import numpy as np

from fusecli.backends.base import Array, Ops, Tokens
from fusecli.backends.tokens import for_each_step
from fusecli.base.dtypes import F32, F64

_TINY = 2.0**-40  # smaller values may differ by amounts whose squares vanish in float32


class Totals:
    """Each is (rows, units), and only those that are wanted exist. Spans are added up in float64."""

    sum: Array = None
    ramp: Array = None  # the sum in which the kth step is weighed by k
    max: Array = None
    squared_deviations: Array = None  # from the mean

    def __init__(self, wanted: Collection[str], ops: Ops) -> None:
        self._wanted, self._ops = wanted, ops
        self.count: np.ndarray | None = None
        self.mean: Array = None

    def add(self, tokens: Tokens, span: slice) -> None:
        """`tokens` are the rows' steps whose ranks are in `span`."""
        ops, wanted = self._ops, self._wanted
        if "sum" in wanted or "squared_deviations" in wanted:
            span_sum = ops.sum_steps(tokens)
            self.sum = self._plus(self.sum, span_sum)
            if "squared_deviations" in wanted:
                self._add_deviations(tokens, span_sum)
        if "ramp" in wanted:
            self.ramp = self._plus(self.ramp, ops.sum_steps(tokens, np.arange(span.start + 1, span.stop + 1)))
        if "max" in wanted:
            self.max = ops.max_steps(tokens) if self.max is None else ops.maximum(self.max, ops.max_steps(tokens))

    def _plus(self, total: Array, more: Array) -> Array:
        return more if total is None else self._ops.cast(total, F64) + more

    def _add_deviations(self, tokens: Tokens, span_sum: Array) -> None:
        """About each span's own mean, so that a large common offset costs no digits; Chan's formula joins them."""
        ops, count = self._ops, tokens.each_count[:, None]
        span_sum = ops.cast(span_sum, F64)
        divisor = ops.from_host(np.maximum(count, 1), span_sum)
        rough_mean = ops.cast(span_sum / divisor, F64 if tokens.values.itemsize == 8 else F32)
        centred = tokens.values - for_each_step(rough_mean, tokens, ops)
        correction = ops.sum_steps(tokens.holding(centred)) / divisor
        mean = rough_mean + correction
        squares = self._sum_of_squares(tokens.holding(centred), mean) - correction * correction * divisor
        if self.count is None:
            self.count, self.mean, self.squared_deviations = count, mean, squares
            return
        gap, share = mean - self.mean, count / np.maximum(self.count + count, 1)
        between = gap * gap * ops.from_host(self.count * share, mean)
        self.squared_deviations = self.squared_deviations + squares + between
        self.count, self.mean = self.count + count, self.mean + gap * ops.from_host(share, mean)

    def _sum_of_squares(self, centred: Tokens, mean: Array) -> Array:
        """In float64 where the squares are out of float32's range, which is too slow to do always."""
        squares = self._ops.sum_steps(centred.holding(centred.values * centred.values))
        may_have_vanished = (squares < _TINY**2) & (abs(mean) < _TINY) & (mean != 0)
        if not (may_have_vanished | (squares == np.inf)).any():
            return squares
        wide = self._ops.cast(centred.values, F64)
        return self._ops.sum_steps(centred.holding(wide * wide))
