"""Cutting arrays in memory into blocks of rows.

Steps may be copied, to drop their padding or to widen them. A block's copies stay in the cache and are used again,
where those of a whole array would be fresh memory, which takes several times as long to get as to add up.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from fusecli.aggregate.api_rows import ScaleArray
from fusecli.backends.base import Array
from fusecli.base.slicing import cut_by_cost
from fusecli.rows.steps import as_array

BLOCK_ELEMENTS = 1 << 20


def is_worth_cutting(scales: Sequence[ScaleArray]) -> bool:
    if sum([scale.steps.total * scale.values.shape[-1] for scale in scales]) <= 2 * BLOCK_ELEMENTS:
        return False
    if isinstance(first := scales[0].values, np.ndarray):
        return True
    from fusecli.backends.torch_sums import copies_are_slow

    return copies_are_slow(first)


def blocks_of(scales: Sequence[ScaleArray]) -> Iterator[Sequence[ScaleArray]]:
    rows = len(scales[0].values) if scales[0].offsets is None else len(scales[0].offsets) - 1
    costs = [
        np.bincount(as_array(scale.steps.stored_rows), scale.steps.each_count, rows) * scale.values.shape[-1]
        for scale in scales
    ]
    pieces = cut_by_cost(rows, np.max(costs, 0), BLOCK_ELEMENTS)
    blocks = zip(*(_parts(scale, pieces) for scale in scales), strict=True)
    return (block for block in blocks if block[0].steps.rows)


def _parts(scale: ScaleArray, pieces: Sequence[slice]) -> Iterator[ScaleArray]:
    values, steps, offsets, counts = scale
    firsts = np.array([rows.start for rows in pieces])
    # With segments, a stored row has any number of rows in the result.
    edges = [*np.searchsorted(as_array(steps.stored_rows), firsts).tolist(), steps.rows]
    parts = _split(values, (firsts if offsets is None else offsets[firsts])[1:].tolist())
    for rows, part, first, stop in zip(pieces, parts, edges, edges[1:], strict=False):
        own = steps.of_rows(slice(first, stop))
        within = range(own.rows) if isinstance(own.stored_rows, range) else own.stored_rows - rows.start
        yield ScaleArray(
            part,
            own.stored_in(within),
            None if offsets is None else offsets[rows.start : rows.stop + 1] - offsets[rows.start],
            counts if isinstance(counts, int) else counts[rows],
        )


def _split(values: Array, cuts: list[int]) -> Sequence[Array]:
    if isinstance(values, np.ndarray):
        return np.split(values, cuts)
    # Each slice, and each part of a tensor_split, would get a gradient as large as the whole.
    return values.split(np.diff([0, *cuts, len(values)]).tolist())
