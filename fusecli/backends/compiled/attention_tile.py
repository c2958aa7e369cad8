"""The steps of flash attention on one tile of queries.

Queries lie along the vector lanes, a strip of them to a vector. So a key or a value is only ever broadcast, the softmax
never reduces across lanes, and no query affects another.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from fusecli.backends.compiled.ir import Value
from fusecli.backends.compiled.lookahead import Lookahead
from fusecli.backends.compiled.target import Blocking
from fusecli.backends.compiled.vectors import LOWEST, exp2, multiply, pieces, rows_from, transpose

# Weights are 2^8 too large, so that what they make of values near 1e-30 is not flushed to zero while it still counts.
# A million values of 1e30 still have a finite sum.
_GAIN_BITS = 8
# Taken from a shift of any size, this leaves a score that weighs nothing.
_FAR = 1e33
# A block of so many sums takes about as long as the memory needs for one token of the next head.
_SUMS_PER_TOKEN_FETCHED = 80


class Strip(NamedTuple):
    """Where a strip's state lies in the scratch memory. Each part is a run of vectors."""

    queries: Value  # (width, lanes)
    scores: Value  # (keys, lanes), and then the weights in their place
    mixed: Value  # (width, lanes): Σ weight * value
    peak: Value  # the highest score so far
    shift: Value  # what `mixed` and `total` are relative to
    rescale: Value  # what the last change of shift does to them
    total: Value  # Σ weight, in float64


def strip_offsets(width: int, blocking: Blocking) -> list[int]:
    """In floats: where each part of a strip starts, and then the strip's size."""
    overhang = max(blocking.rows, blocking.tail_rows)
    vectors = (width, blocking.tile_keys + overhang, width + overhang, 1, 1, 1, 2)
    return [blocking.lanes * start for start in accumulate(vectors, initial=0)]


class Tile:
    """Writes the code for `count` queries. Lanes and rows past the end of an array repeat its last one."""

    def __init__(
        self, scratch: Value, count: Value, heads: int, width: int, blocking: Blocking, lookaheads: Sequence[Lookahead]
    ) -> None:
        self._code, self._scratch, self._count, self._lookaheads = scratch.code, scratch, count, lookaheads
        self._heads, self._width, self._blocking, self._lanes = heads, width, blocking, blocking.lanes
        self._side = 4 if width >= 4 else 1

    def start(self, queries: Value) -> None:
        """Transpose the queries, and clear the sums."""
        code, lanes, side = self._code, self._lanes, self._side
        with code.loop(self._count, lanes) as first:
            strip = self._strip(first)
            with code.loop(lanes, side) as lane:
                sources = rows_from(queries, self._heads * self._width, first + lane, side, self._count)
                with pieces(code, self._width, side) as unit:
                    corner = strip.queries + (unit * lanes + lane)
                    for i, line in enumerate(transpose([(source + unit).load(side) for source in sources])):
                        (corner + i * lanes).store(line)
            with code.loop(self._width * lanes, lanes) as at:
                (strip.mixed + at).store(code.constant(0, lanes=lanes))
            strip.peak.store(code.constant(LOWEST, lanes=lanes))
            strip.shift.store(code.constant(LOWEST, lanes=lanes))
            strip.total.store(code.constant(0, "double", lanes))

    def score(self, keys: Value, key_count: Value) -> None:
        """scores = K Qᵀ, and peak = max(peak, scores)."""
        lanes = self._lanes
        for strips, rows in self._register_blocks():
            with self._code.loop(key_count, rows) as key:
                self._fetch_ahead(len(strips) * rows)
                block = rows_from(keys, self._width, key, rows, key_count)
                sums = iter(multiply(block, 1, [strip.queries for strip in strips], lanes, self._width))
                for strip in strips:
                    scores, peak = strip.scores + key * lanes, strip.peak.load(lanes)
                    for row in range(rows):
                        score = next(sums)
                        (scores + row * lanes).store(score)
                        peak = score.max(peak)
                    strip.peak.store(peak)

    def weigh(self, key_count: Value) -> None:
        """weights = 2^(scores - shift), and total = total * rescale + Σ weights."""
        code, lanes = self._code, self._lanes
        with code.loop(self._count, lanes) as first:
            strip = self._strip(first)
            # A whole shift makes `rescale` a power of two, so rescaling never rounds, however often the peak rises.
            shift = strip.peak.load(lanes).math("ceil")
            rescale = exp2((strip.shift.load(lanes) - shift).max(LOWEST))
            strip.shift.store(shift)
            strip.rescale.store(rescale)
            # Two keys at once overlap exp2's long chains. An odd one out is paired with a key of no weight.
            end = key_count * lanes
            (strip.scores + end).store(shift - _FAR)
            shifts, sums = shift.repeat(2), [code.constant(0, lanes=2 * lanes)]
            with code.loop(end, 2 * lanes, carry=sums) as at:
                weights = exp2((strip.scores + at).load(2 * lanes) - shifts, _GAIN_BITS)
                (strip.scores + at).store(weights)
                sums[0] += weights
            even, odd = (sums[0].shuffle(sums[0], range(start, start + lanes)) for start in (0, lanes))
            earlier = strip.total.load(lanes) * rescale.cast("fpext", "double")
            strip.total.store(earlier + (even + odd).cast("fpext", "double"))

    def mix(self, values: Value, key_count: Value) -> None:
        """mixed = mixed * rescale + Vᵀ weights."""
        lanes = self._lanes
        for strips, rows in self._register_blocks():
            with self._code.loop(self._width, rows) as unit:
                self._fetch_ahead(len(strips) * rows)
                block = rows_from(values, 1, unit, rows, self._width)
                sums = iter(multiply(block, self._width, [strip.scores for strip in strips], lanes, key_count))
                for strip in strips:
                    mixed, rescale = strip.mixed + unit * lanes, strip.rescale.load(lanes)
                    for row in range(rows):
                        at = mixed + row * lanes
                        at.store(at.load(lanes).math("fmuladd", rescale, next(sums)))

    def finish(self, mixed: Value, shifts: Value, totals: Value) -> None:
        """Write out mixed / total, transposed back, and the softmax's denominator as total * 2^shift."""
        code, lanes, side = self._code, self._lanes, self._side
        with code.loop(self._count, lanes) as first:
            strip, count = self._strip(first), (self._count - first).min(lanes)
            with code.loop(count, side) as lane:
                targets = rows_from(mixed, self._heads * self._width, first + lane, side, self._count)
                total = (strip.total + lane).load(side)
                share = total.like(1).apply("div", total).cast("fptrunc", "float")
                with pieces(code, self._width, side) as unit:
                    corner = strip.mixed + (unit * lanes + lane)
                    lines = transpose([(corner + i * lanes).load(side) * share for i in range(side)])
                    for target, line in zip(targets, lines, strict=True):
                        (target + unit).store(line)
            with code.loop(count) as lane:
                at = (first + lane) * self._heads
                (shifts + at).store((strip.shift + lane).load())
                (totals + at).store((strip.total + lane).load().cast("fptrunc", "float") * 2.0**-_GAIN_BITS)

    def _register_blocks(self) -> Iterator[tuple[list[Strip], int]]:
        """The caller's body is written twice: for all the strips of a full tile, and for each strip of any other."""
        code, lanes, blocking = self._code, self._lanes, self._blocking
        last_strip = (blocking.strips - 1) * lanes
        with code.when(self._count > last_strip):
            yield [self._strip(first) for first in range(0, last_strip + 1, lanes)], blocking.rows
        if blocking.strips > 1:
            with code.when(self._count < last_strip + 1), code.loop(self._count, lanes) as first:
                yield [self._strip(first)], blocking.tail_rows

    def _fetch_ahead(self, vectors: int) -> None:
        for lookahead in self._lookaheads:
            lookahead.advance(max(1, vectors * self._lanes // _SUMS_PER_TOKEN_FETCHED))

    def _strip(self, first_query: Value | int) -> Strip:
        *offsets, size = strip_offsets(self._width, self._blocking)
        start = self._scratch + first_query * (size // self._lanes)
        strip = Strip(*(start + offset for offset in offsets))
        return strip._replace(total=strip.total.cast("bitcast", "double*"))
