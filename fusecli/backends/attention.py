"""Softmax attention over rows of any lengths, on any backend.

Scores are in bits: the queries carry the factor log2(e) / √d, so that the softmax is made of powers of two.
Heads have keys and values of their own, side by side, or else one `shared` vector serves them all as both.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fusecli.backends.base import Array, Ops, Tokens
from fusecli.backends.tokens import groups_of
from fusecli.base.dtypes import F64
from fusecli.base.slicing import Box, boxes, starts_of

# Lower scores weigh nothing beside the peak's 0, and exp is slow where it underflows.
_LOWEST_SCORE = -100.0
_NO_KEYS = -1e30  # stands for minus infinity, whose differences would be NaN
_FEW_KEYS = 8


class Attended(NamedTuple):
    mixed: Array  # (queries, heads * width): the heads' mixtures of values, side by side
    log_total: Array  # (queries, heads): log2 of the softmax's denominator


class Rectangle(NamedTuple):
    """Rows of similar lengths, padded to the longest with copies of their last token."""

    queries: Array  # (rows, queries, width)
    keys_values: Array  # (rows, keys, width)
    real_keys: np.ndarray | None  # (rows, keys)
    rows: np.ndarray | None = None  # their positions among all rows; None if these are all, and none is padded
    query_indices: np.ndarray | None = None  # (rows, queries), among all queries; -1 for padding


def rectangles(queries: Tokens, keys_values: Tokens, ops: Ops) -> Iterator[Rectangle]:
    """The rows that have both queries and keys, grouped so that padding at most doubles an axis."""
    if queries.counts is None and keys_values.counts is None:
        yield Rectangle(queries.values, keys_values.values, None)
        return
    query_counts, key_counts = queries.each_count, keys_values.each_count
    rows = np.flatnonzero(np.minimum(query_counts, key_counts))
    size_class = np.ceil(np.log2(query_counts[rows])) * 64 + np.ceil(np.log2(key_counts[rows]))
    for group in (rows[positions] for positions in groups_of(size_class)):
        query_indices, real_queries = _padded_indices(query_counts, group)
        key_indices, real_keys = _padded_indices(key_counts, group)
        yield Rectangle(
            ops.take(queries.packed, query_indices),
            ops.take(keys_values.packed, key_indices),
            None if real_keys.all() else real_keys,
            group,
            np.where(real_queries, query_indices, -1),
        )


def _padded_indices(counts: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    steps = np.arange(counts[rows].max())
    return starts_of(counts)[rows, None] + np.minimum(steps, counts[rows, None] - 1), steps < counts[rows, None]


def by_rectangle(
    compute: Callable[[Rectangle], Sequence[Array]], queries: Tokens, keys: Tokens, widths: Sequence[int], ops: Ops
) -> list[Array]:
    """Arrays of (queries, width) from a function that gives (rows, queries, width); zeros for rows without keys."""
    parts, places, count = [], [], len(queries.packed)
    for rectangle in rectangles(queries, keys, ops):
        results = [result.reshape(-1, width) for result, width in zip(compute(rectangle), widths, strict=True)]
        if rectangle.query_indices is None:
            return results
        real = np.flatnonzero(rectangle.query_indices >= 0)
        parts.append([result if len(real) == len(result) else ops.take(result, real) for result in results])
        places.append(rectangle.query_indices.ravel()[real])
    if not parts:
        return [ops.zeros((count, width), queries.values) for width in widths]
    return [ops.spread(ops.concat(own, 0), np.concatenate(places), count) for own in zip(*parts, strict=True)]


class Attention(NamedTuple):
    heads: int
    shared: bool
    ops: Ops
    scores_budget: int
    # If set, float32 NumPy arrays go to a kernel compiled for rows of about so many queries, where one can be.
    compiled_for: int | None = None

    def attend(self, queries: Tokens, keys_values: Tokens, reuse_queries: bool = False) -> Attended:
        if self.compiled_for:
            from fusecli.backends.compiled.attention import attend, target_for

            if target := target_for(self.compiled_for, self.heads, self.shared):
                return Attended(*attend(queries, keys_values, self.heads, self.shared, target, reuse_queries))
        widths = (queries.values.shape[-1], self.heads)
        mixed, log_total = by_rectangle(self._attend_rectangle, queries, keys_values, widths, self.ops)
        if keys_values.counts is not None and not keys_values.counts.all():
            log_total = self.ops.fill_unless(log_total, np.repeat(keys_values.counts > 0, queries.each_count), _NO_KEYS)
        return Attended(mixed, log_total)

    def _attend_rectangle(self, rectangle: Rectangle) -> Attended:
        """softmax(Q Kᵀ) V, in tiles of scores that fit a cache."""
        ops, (rows, count, width) = self.ops, rectangle.queries.shape
        attended = Attended(*(ops.empty((rows, count, size), rectangle.queries) for size in (width, self.heads)))
        mixed, log_total = map(self._by_group, attended)
        values = self._part(rectangle.keys_values, -1)
        for box, scores in self._scores(rectangle):
            peak = self._peak(scores)
            scores -= peak
            weights = ops.exp2(ops.at_least(scores, _LOWEST_SCORE))
            if rectangle.real_keys is not None:
                weights *= ops.from_host(rectangle.real_keys[box[0], None, None], weights)
            total = weights @ (ops.zeros((weights.shape[3], 1), weights) + 1)
            into = mixed[box].reshape(
                *weights.shape[:3], values.shape[3]
            )  # a view: one of the joined axes is 1 or whole
            if weights.shape[3] < values.shape[3]:
                ops.matmul(weights / total, values[box[:2]], into)
            else:
                ops.matmul(weights, values[box[:2]], into)
                into /= total
            log_total[box] = (peak + ops.log2(total)).reshape(log_total[box].shape)
        return attended

    def _peak(self, scores: Array) -> Array:
        if scores.shape[3] > _FEW_KEYS:
            return self.ops.max(scores, 3)[..., None]
        peak = scores[..., :1] + 0  # reducing a short axis is slow
        for key in range(1, scores.shape[3]):
            peak = self.ops.maximum(peak, scores[..., key : key + 1])
        return peak

    def merge(self, left: Attended, right: Attended, in_float64: bool) -> Attended:
        """Attention over two spans of keys together, from that over each."""
        ops = self.ops
        if in_float64:
            left = Attended(*(ops.cast(part, F64) for part in left))
        peak = ops.at_least(ops.maximum(left.log_total, right.log_total), _NO_KEYS)
        left_total, right_total = ops.exp2(left.log_total - peak), ops.exp2(right.log_total - peak)
        total = ops.at_least(left_total + right_total, 1)
        by_head = (len(peak), self.heads, left.mixed.shape[1] // self.heads)
        mixed = left.mixed.reshape(by_head) * (left_total / total)[..., None]
        mixed += right.mixed.reshape(by_head) * (right_total / total)[..., None]
        return Attended(mixed.reshape(left.mixed.shape), peak + ops.log2(total))

    def weights(self, queries: Tokens, keys_values: Tokens, log_total: Array) -> Array:
        """(queries, the most keys of a row), averaged over the heads. A row's keys come first, then zeros."""
        ops, width = self.ops, queries.values.shape[-1]
        most_keys = int(keys_values.each_count.max())

        def of_rectangle(rectangle: Rectangle) -> list[Array]:
            shift = self._by_group(rectangle.queries[..., width:])
            (rows, count, _), keys = rectangle.queries.shape, rectangle.keys_values.shape[1]
            average = ops.zeros((rows, count, most_keys), rectangle.queries)
            for box, scores in self._scores(rectangle._replace(queries=rectangle.queries[..., :width])):
                by_head = scores.reshape(*shift[box].shape[:4], keys)
                by_head -= shift[box]
                weights = ops.exp2(ops.at_least(by_head, _LOWEST_SCORE))
                average[box[0], box[2], :keys] += _sum_axis(_sum_axis(weights, 3), 1)
            if rectangle.real_keys is not None:
                average[..., :keys] *= ops.from_host(rectangle.real_keys[:, None], average)
            average /= self.heads
            return [average]

        with_totals = ops.concat([queries.values, log_total.reshape(*queries.values.shape[:-1], -1)], -1)
        return by_rectangle(of_rectangle, queries.holding(with_totals), keys_values, [most_keys], ops)[0]

    def _scores(self, rectangle: Rectangle) -> Iterator[tuple[Box, Array]]:
        """Boxes in (rows, groups, queries), each with its (rows, groups, queries * heads of a group, keys)."""
        queries, keys = self._by_group(rectangle.queries), self._part(rectangle.keys_values, 0).swapaxes(2, 3)
        for box in boxes(queries.shape[:3], self.scores_budget // (queries.shape[3] * keys.shape[3])):
            tile = queries[box]
            yield box, tile.reshape(*tile.shape[:2], -1, tile.shape[4]) @ keys[box[:2]]

    def _by_group(self, by_query: Array) -> Array:
        """(rows, queries, heads * n) -> (rows, groups, queries, heads of a group, n). A group shares its keys."""
        groups, heads_per_group = (1, self.heads) if self.shared else (self.heads, 1)
        return by_query.reshape(*by_query.shape[:2], groups, heads_per_group, -1).swapaxes(1, 2)

    def _part(self, keys_values: Array, part: int) -> Array:
        """The keys (part 0) or values (part -1) as (rows, groups, keys, width)."""
        parts, groups = (1, 1) if self.shared else (2, self.heads)
        return keys_values.reshape(*keys_values.shape[:2], parts, groups, -1)[:, :, part].swapaxes(1, 2)


def _sum_axis(values: Array, axis: int) -> Array:
    return values.squeeze(axis) if values.shape[axis] == 1 else values.sum(axis)
