"""Softmax attention in tiles, so that no more than a cache's worth of scores exists at a time.

Scores are in bits (the queries carry the factor log2 e), since exp2 is faster than exp.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from fusecli.backends.base import Array, Mask, Ops
from fusecli.base.dtypes import F32, F64
from fusecli.base.slicing import Box, boxes

# While each query's total weight is within this factor of 1, weights neither overflow nor lose digits.
_SAFE_TOTAL = 2.0**64
# Lower scores weigh nothing beside the peak's 0, and exp2 is slow where it underflows.
_LOWEST_SCORE = -100.0
# Rounding grows with the number of sums added up, so past this many spans they are kept in float64.
_SPANS_IN_FLOAT32 = 32


class Memory(NamedTuple):
    """A span of key tokens, zero at padding."""

    tokens: Array  # (rows, keys, width): keys then values, or one vector that serves all heads as both
    real: Mask | None


class _Keys(NamedTuple):
    vectors: Array  # (rows, groups, width, keys)
    real: Mask | None


class Attention:
    """One block of queries attending over spans of keys. `memories` is iterated more than once.

    Heads come in groups that share their keys: a group for each head, or one group of all.
    """

    def __init__(
        self,
        queries: Array,
        memories: Iterable[Memory],
        has_key: Mask | None,
        heads: int,
        shared: bool,
        ops: Ops,
        budget: int,
    ) -> None:
        rows, count, width = queries.shape
        self._groups, self._members = (1, heads) if shared else (heads, 1)
        self._memories, self._has_key, self._shared, self._ops, self._budget = memories, has_key, shared, ops, budget
        self._shape = (rows, count, self._groups, self._members)
        self._queries = queries.reshape(*self._shape, width // heads).swapaxes(1, 2)
        # Softmax subtracts each query's peak only to keep exp in range. Most scores are in range already.
        self._shift: Array | None = None
        if not self._mix():
            self._shift = self._peaks()
            self._mix()

    def result(self) -> Array:
        """(rows, queries, width): the heads' mixtures of values, side by side."""
        mixed = self._ops.cast(self._mixed / self._total, F32 if self._queries.itemsize == 4 else F64)
        return mixed.swapaxes(1, 2).reshape(*self._shape[:2], -1)

    def weights(self, memory: Memory) -> Array:
        """(rows, queries, keys), averaged over the heads."""
        average = self._ops.zeros((*self._shape[:2], memory.tokens.shape[1]), self._queries)
        shares, keys = 1 / (self._total * (self._groups * self._members)), self._keys(memory)
        for box in self._tiles(keys):
            weights = self._by_member(self._weights(keys, box))
            weights *= shares[box]
            average[box[0], box[2]] += _sum_axis(_sum_axis(weights, 3), 1)
            del weights
        return average if memory.real is None else average * self._ops.from_host(memory.real[:, None], average)

    def _mix(self) -> bool:
        """Sum the weighted values and the weights; False if unshifted weights left the safe range."""
        self._mixed, self._total = self._zeros(self._queries.shape[-1]), self._zeros(1)
        unchecked = self._shift is None
        for number, memory in enumerate(self._memories):
            if number == _SPANS_IN_FLOAT32:
                self._mixed, self._total = self._ops.cast(self._mixed, F64), self._ops.cast(self._total, F64)
            keys, values = self._keys(memory), self._split(memory.tokens, -1)
            counts = np.ones(memory.tokens.shape[:2], bool) if memory.real is None else memory.real
            counted = self._ops.from_host(counts[:, None, :, None], values)
            for box in self._tiles(keys):
                weights = self._weights(keys, box)
                total = weights @ counted[box[0]]
                if unchecked and not float(total.max()) < _SAFE_TOTAL:
                    return False
                unchecked = False
                self._total[box] += self._by_member(total)
                self._mixed[box] += self._by_member(weights @ values[box[:2]])
                del weights  # so that the next tile takes its place
        if self._has_key is not None:
            self._total = self._ops.fill(self._total, self._has_key, 1)
        return float(self._total.min()) > 1 / _SAFE_TOTAL and float(self._total.max()) < _SAFE_TOTAL

    def _peaks(self) -> Array:
        peaks = self._zeros(1) - math.inf
        for memory in self._memories:
            keys = self._keys(memory)
            for box in self._tiles(keys):
                peak = self._ops.max(self._by_member(self._scores(keys, box, masked=True)), -1)
                peaks[box] = self._ops.maximum(peaks[box], peak[..., None])
        return peaks if self._has_key is None else self._ops.fill(peaks, self._has_key, 0)

    def _keys(self, memory: Memory) -> _Keys:
        return _Keys(self._split(memory.tokens, 0).swapaxes(2, 3), memory.real)

    def _tiles(self, keys: _Keys) -> Iterator[Box]:
        """Boxes in (rows, groups, queries)."""
        return boxes(self._queries.shape[:3], self._budget // (self._members * keys.vectors.shape[3]))

    def _scores(self, keys: _Keys, box: Box, masked: bool) -> Array:
        """(rows, groups, queries * members, keys)."""
        queries = self._queries[box]
        scores = queries.reshape(*queries.shape[:2], -1, queries.shape[4]) @ keys.vectors[box[:2]]
        if masked and keys.real is not None:
            scores += self._ops.from_host(np.where(keys.real[box[0], None, None], 0, -np.inf), scores)
        return scores

    def _weights(self, keys: _Keys, box: Box) -> Array:
        """Before they are divided by their total. Those of padding meet zeros, and aren't counted."""
        scores = self._scores(keys, box, masked=self._shift is not None)
        if self._shift is not None:
            scores -= self._shift[box].reshape(*scores.shape[:3], 1)
            scores = self._ops.at_least(scores, _LOWEST_SCORE)
        return self._ops.exp2(scores)

    def _split(self, tokens: Array, part: int) -> Array:
        """The keys (part 0) or values (part -1) as (rows, groups, keys, width)."""
        parts = tokens.reshape(*tokens.shape[:2], 1 if self._shared else 2, self._groups, -1)
        return parts[:, :, part].swapaxes(1, 2)

    def _by_member(self, tile: Array) -> Array:
        return tile.reshape(*tile.shape[:2], -1, self._members, tile.shape[3])

    def _zeros(self, width: int) -> Array:
        return self._ops.zeros((*self._shape, width), self._queries).swapaxes(1, 2)


def _sum_axis(values: Array, axis: int) -> Array:
    return values.squeeze(axis) if values.shape[axis] == 1 else values.sum(axis)
