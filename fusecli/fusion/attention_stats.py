"""Running totals of attention weights, for the report and the plot. Their size doesn't grow with the rows."""

import threading
from collections.abc import Sequence

import numpy as np

from fusecli.backends.base import Array, Lane
from fusecli.base.dtypes import F64

_MOST_BINS = 512


class AttentionTally:
    def __init__(self, queries: int, keys: Sequence[int], heat_map: bool) -> None:
        self._tokens, self._key_ends = (queries, sum(keys)), np.cumsum(keys)
        self._bins = tuple(min(count, _MOST_BINS) for count in self._tokens)
        self._by_feature = np.zeros(len(keys))
        self._weights, self._pairs = (np.zeros(self._bins) if heat_map else None for _ in range(2))
        self._lock = threading.Lock()

    def add(self, weights: Array, real_rows: int | np.ndarray, queries: slice, keys: slice, ops: Lane) -> None:
        """`weights` is (rows, queries, keys); `real_rows` counts the rows in which each query is real."""
        by_pair = weights.sum(0) if len(weights) > 1 else weights[0]
        features = np.searchsorted(self._key_ends, np.arange(keys.start, keys.stop), side="right")
        by_feature = np.bincount(features, ops.store(by_pair.sum(0), F64), len(self._by_feature))
        with self._lock:
            self._by_feature += by_feature
            if self._weights is not None and self._pairs is not None:
                totals = ops.store(by_pair, F64)
                self._add_binned(self._weights, totals, queries, keys)
                self._add_binned(
                    self._pairs, np.broadcast_to(np.reshape(real_rows, (-1, 1)), totals.shape), queries, keys
                )

    def _add_binned(self, into: np.ndarray, values: np.ndarray, *spans: slice) -> None:
        touched = []
        for axis, span in enumerate(spans):
            bins = np.arange(span.start, span.stop) * self._bins[axis] // self._tokens[axis]
            values = np.add.reduceat(values, np.flatnonzero(np.diff(bins, prepend=-1)), axis)
            touched.append(slice(bins[0], bins[-1] + 1))
        into[tuple(touched)] += values

    def shares(self) -> list[float]:
        return (self._by_feature / (self._by_feature.sum() or 1)).tolist()

    def heat_map(self) -> np.ndarray | None:
        """The mean weight of a pair of tokens; NaN where a query is never real."""
        if self._weights is None or self._pairs is None:
            return None
        return self._weights / np.where(self._pairs > 0, self._pairs, np.nan)
