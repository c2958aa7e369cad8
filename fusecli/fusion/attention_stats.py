"""Running totals of attention weights, for the report and the plot. Their size doesn't grow with the rows."""

import threading
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from fusecli.base.slicing import indices_of
from fusecli.rows.steps import Steps

_MOST_BINS = 512


class AttentionFindings(NamedTuple):
    shares: dict[str, float]  # of the attention, for each key feature
    heat_map: np.ndarray | None  # the mean weight of a pair of tokens, binned; NaN where a query is never real
    queries: int
    keys: Mapping[str, int]  # each feature's tokens


class AttentionStats:
    def __init__(self, queries: int, keys: Mapping[str, int], heat_map: bool) -> None:
        self._queries, self._keys, self._key_ends = queries, keys, np.cumsum(list(keys.values()))
        self._bins = (min(queries, _MOST_BINS), min(int(self._key_ends[-1]), _MOST_BINS))
        self._by_feature, self._real_queries = np.zeros(len(keys)), np.zeros(self._bins[0])
        self._totals = np.zeros(self._bins) if heat_map else None
        self._lock = threading.Lock()

    def _query_bins(self, queries: Steps) -> np.ndarray:
        return indices_of(queries.start, queries.length) * self._bins[0] // max(1, self._queries)

    def count(self, queries: Steps) -> None:
        with self._lock:
            self._real_queries += np.bincount(self._query_bins(queries), minlength=self._bins[0])

    def add(self, weights: np.ndarray, queries: Steps, keys: slice) -> None:
        """`weights` is (real queries, the key positions `keys`)."""
        positions = np.arange(keys.start, keys.stop)
        features = np.searchsorted(self._key_ends, positions, side="right")
        by_feature = np.bincount(features, np.ones(len(weights), weights.dtype) @ weights, len(self._by_feature))
        with self._lock:
            self._by_feature += by_feature
        if self._totals is None:
            return
        key_bins, key_starts = np.unique(positions * self._bins[1] // self._key_ends[-1], return_index=True)
        order = np.argsort(bins := self._query_bins(queries), kind="stable")
        query_bins, query_starts = np.unique(bins[order], return_index=True)
        binned = np.add.reduceat(np.add.reduceat(weights, key_starts, 1)[order], query_starts, dtype="f8")
        with self._lock:
            self._totals[np.ix_(query_bins, key_bins)] += binned

    def findings(self) -> AttentionFindings:
        shares = dict(zip(self._keys, (self._by_feature / (self._by_feature.sum() or 1)).tolist(), strict=True))
        heat_map = None
        if self._totals is not None:
            keys_per_bin = np.diff(-(-np.arange(self._bins[1] + 1) * self._key_ends[-1] // self._bins[1]))
            heat_map = self._totals / np.outer(np.where(self._real_queries, self._real_queries, np.nan), keys_per_bin)
        return AttentionFindings(shares, heat_map, self._queries, self._keys)
