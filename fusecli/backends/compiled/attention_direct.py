"""Attention for one query at a time, with its units along the vector lanes.

A row of a few tokens would leave a tile's lanes empty, and wouldn't repay transposing its queries.
"""

from typing import NamedTuple

from fusecli.backends.compiled.ir import Value
from fusecli.backends.compiled.vectors import LOWEST, dot, exp2, lanes_within, pieces

MOST_PAIRS = 32  # of a query and a key, in a row
_MOST_LANES = 8  # longer vectors only take longer to add up


class Head(NamedTuple):
    """One head's keys and values, where they lie among the tokens."""

    keys: Value
    values: Value
    key_count: Value
    stride: int
    width: int


def attend(query: Value, head: Head, scratch: Value, lanes: int) -> tuple[Value, Value]:
    """Replaces `query` by its mixture, and gives the denominator as (shift, total). A score fills a whole vector."""
    code, lanes = query.code, lanes_within(head.width, min(lanes, _MOST_LANES))
    peak = [code.constant(LOWEST, lanes=lanes)]
    with code.loop(head.key_count, carry=peak) as key:
        score = dot(query, head.keys + key * head.stride, head.width, lanes)
        (scratch + key * lanes).store(score)
        peak[0] = score.max(peak[0])

    total = [code.constant(0, lanes=lanes)]
    with code.loop(head.key_count * lanes, lanes, carry=total) as at:
        weight = exp2((scratch + at).load(lanes) - peak[0])
        (scratch + at).store(weight)
        total[0] += weight

    share, size = total[0].like(1).apply("div", total[0]), lanes_within(head.width, 4 * lanes)
    with pieces(code, head.width, size) as unit:
        sums = [code.constant(0, lanes=size)]
        with code.loop(head.key_count, carry=sums) as key:
            weight = ((scratch + key * lanes).load(lanes) * share).repeat(size // lanes)
            sums[0] = weight.math("fmuladd", (head.values + (key * head.stride + unit)).load(size), sums[0])
        (query + unit).store(sums[0])
    return peak[0].first(), total[0].first()
