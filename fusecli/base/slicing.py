"""Cutting axes into pieces."""

from collections.abc import Iterator, Sequence
from itertools import product

Box = tuple[slice, ...]


def extent(piece: slice) -> int:
    return piece.stop - piece.start


def cut(whole: slice | int, most: int) -> list[slice]:
    """The fewest pieces of at most `most`, as even as they can be."""
    start, length = (0, whole) if isinstance(whole, int) else (whole.start, extent(whole))
    count = -(-length // max(1, most))
    return [slice(start + length * i // count, start + length * (i + 1) // count) for i in range(count)]


def boxes(shape: Sequence[int], most: int) -> Iterator[Box]:
    """Boxes of at most `most` elements that cover `shape`, with the last axes whole where they fit."""
    pieces = []
    for length in reversed(shape):
        pieces.append(cut(length, most))
        most //= max(1, length)
    return product(*reversed(pieces))
