"""Cutting axes into pieces."""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

Box = tuple[slice, ...]


def extent(piece: slice) -> int:
    return piece.stop - piece.start


def cut(whole: slice | int, most: int) -> list[slice]:
    """The fewest pieces of at most `most`, as even as they can be."""
    start, length = (0, whole) if isinstance(whole, int) else (whole.start, extent(whole))
    count = -(-length // max(1, most))
    return [slice(start + length * i // count, start + length * (i + 1) // count) for i in range(count)]


def cut_by_cost(count: int, costs: int | np.ndarray, budget: int, fewest: int = 1) -> list[slice]:
    """Pieces of `count` items that cost at most `budget` together, unless that leaves a piece under `fewest` items."""
    if isinstance(costs, int):
        return cut(count, max(fewest, budget // max(1, costs)))
    ends, pieces, start = np.cumsum(costs), [], 0
    while start < count:
        spent = ends[start - 1] if start else 0
        stop = min(count, max(start + fewest, int(np.searchsorted(ends, spent + budget, "right"))))
        pieces.append(slice(start, stop))
        start = stop
    return pieces


def boxes(shape: Sequence[int], most: int) -> Iterator[Box]:
    """Boxes of at most `most` elements that cover `shape` in row-major order, with the last axes whole if they fit."""
    if 0 in shape:
        return iter(())
    pieces = []
    for length in reversed(shape):
        pieces.append(cut(length, most))
        most //= length
    return product(*reversed(pieces))


def starts_of(lengths: np.ndarray) -> np.ndarray:
    """Where each of some runs starts when they lie end to end."""
    return np.cumsum(lengths) - lengths


def indices_of(starts: np.ndarray, lengths: np.ndarray, stride: int = 1) -> np.ndarray:
    """Every index in some runs: starts (3, 10) and lengths (2, 3) give 3, 4, 10, 11, 12."""
    indices = np.repeat(starts - starts_of(lengths) * stride, lengths)
    indices += np.arange(0, len(indices) * stride, stride) if stride else 0
    return indices


def joined_runs(starts: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The same runs, with each that begins where the last one ended made part of it."""
    firsts = np.flatnonzero(np.concatenate([[True], starts[1:] != (starts + lengths)[:-1]]))
    return starts[firsts], np.add.reduceat(lengths, firsts)
