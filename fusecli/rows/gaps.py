"""How far two tensors are apart, gathered from pieces of their rows."""

import numpy as np

from fusecli.base.slicing import starts_of


class Gaps:
    def __init__(self) -> None:
        self.largest_gap = self.largest_value = 0.0
        self.worst_row: int | None = None
        self._unit = 0.0  # in which products of float64 values neither overflow nor vanish
        self._cosine, self._last_row, self._last_products = 1.0, -1, np.zeros((3, 1))

    @np.errstate(all="ignore")
    def add(self, first_row: int, counts: np.ndarray, ours: np.ndarray, theirs: np.ndarray) -> None:
        """`ours` and `theirs` are flat, with `counts` values for each row."""
        if not ours.size:
            return
        are_singles = ours.dtype == theirs.dtype == np.float32
        gaps = abs(ours - theirs) if are_singles else None
        if gaps is None or not np.isfinite(gaps.max()):
            gaps, ours, theirs = _careful_gaps(ours, theirs)
        self.largest_value = float(max(self.largest_value, ours.max(), -ours.min(), theirs.max(), -theirs.min()))
        if (gap := float(gaps.max())) > self.largest_gap:
            self.largest_gap = gap
            self.worst_row = first_row + int(np.searchsorted(np.cumsum(counts), gaps.argmax(), "right"))
        if are_singles:
            products = _row_products(ours.astype("f8"), theirs.astype("f8"), counts)
        else:
            self._unit = self._unit or self.largest_value
            products = _row_products(ours / (self._unit or 1), theirs / (self._unit or 1), counts)
        # A long row comes in several pieces, so the last one's products wait for the next.
        if first_row == self._last_row:
            products[:, :1] += self._last_products
        else:
            products = np.column_stack([self._last_products, products])
        self._cosine = min(self._cosine, _lowest_cosine(products[:, :-1]))
        self._last_row, self._last_products = first_row + len(counts) - 1, products[:, -1:]

    def lowest_cosine(self) -> float:
        return min(self._cosine, _lowest_cosine(self._last_products))


def _careful_gaps(ours: np.ndarray, theirs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The gaps and both sides, in float64. NaN and infinity agree only with their like, and count as zeros."""
    a, b = ours.astype("f8"), theirs.astype("f8")
    gaps = abs(a - b)
    if ours.dtype.kind != "f" and theirs.dtype.kind != "f":  # large integers may be equal only as floats
        gaps = np.maximum(gaps, ours != theirs)
    elif not np.isfinite(gaps.max()):
        is_odd, is_same = ~np.isfinite(a) | ~np.isfinite(b), (a == b) | (np.isnan(a) & np.isnan(b))
        gaps[is_odd] = np.where(is_same[is_odd], 0, np.inf)
        a[is_odd] = b[is_odd] = 0
    return gaps, a, b


def _row_products(a: np.ndarray, b: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """a·b, a·a and b·b of each row that has values: (3, rows)."""
    pairs = ((a, b), (a, a), (b, b))
    if counts.min() == counts.max():
        return np.stack([np.vecdot(x.reshape(len(counts), -1), y.reshape(len(counts), -1)) for x, y in pairs])
    starts = starts_of(counts)[counts > 0]
    return np.stack([np.add.reduceat(x * y, starts) for x, y in pairs])


def _lowest_cosine(products: np.ndarray) -> float:
    """Two rows of zeros agree; one of zeros is at right angles to any other."""
    both, ours, theirs = products
    lengths = np.sqrt(ours) * np.sqrt(theirs)
    cosines = np.divide(both, lengths, out=(ours == theirs).astype("f8"), where=lengths > 0)
    return float(cosines.min(initial=1))
