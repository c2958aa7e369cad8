"""Rearranging the tokens of rows, on any backend."""

from collections.abc import Iterator, Sequence

import numpy as np

from fusecli.backends.base import Array, Ops, Tokens
from fusecli.base.slicing import indices_of, starts_of


def end_to_end(parts: Sequence[Tokens], ops: Ops) -> Tokens:
    """In each row, the first part's steps, then the second's, and so on."""
    if len(parts) == 1:
        return parts[0]
    if all(part.counts is None for part in parts):
        return Tokens(ops.concat([part.values for part in parts], 1))
    counts = np.stack([part.each_count for part in parts])
    starts = starts_of(counts.ravel()).reshape(counts.shape)
    by_row = indices_of(starts.T.ravel(), counts.T.ravel())
    return Tokens(ops.take(ops.concat([part.packed for part in parts], 0), by_row), counts.sum(0))


def for_each_step(by_row: Array, tokens: Tokens, ops: Ops) -> Array:
    """(rows, width) -> what broadcasts against `tokens.values`."""
    if tokens.counts is None:
        return by_row[:, None]
    return ops.take(by_row, np.repeat(np.arange(tokens.rows), tokens.counts))


def groups_of(keys: np.ndarray) -> Iterator[np.ndarray]:
    """The positions of each value in `keys`."""
    order = np.argsort(keys, kind="stable")
    return iter(np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(keys) else ())
