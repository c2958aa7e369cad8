"""Choosing, from shapes alone, the cheapest of several exact orders of a fusion's products.

Costs count multiply-adds in a large float32 matrix product.
"""

from functools import lru_cache
from typing import NamedTuple

# Preparing weights is done in float64 on one thread, and factoring is slower still.
_PREPARE = 6
_FACTOR = 40
_SMALL_PRODUCT = 1.3  # attention's products, and those made head by head
_PRODUCT_CALL = 8000
_ELEMENT_PASS = 15
_MOST_TRIALS = 16


def triangle_pieces(width: int) -> int:
    """A narrow feature's code is a triangular product, made in this many strips so that most zeros are skipped."""
    return min(4, max(1, width // 96))


class Sizes(NamedTuple):
    """The query comes first in `tokens` and `widths`."""

    rows: int
    tokens: tuple[int, ...]
    widths: tuple[int, ...]
    hidden: int
    heads: int
    residual: bool


class Strategy(NamedTuple):
    # A feature narrower than the hidden width stays in its own width + 1 dimensions through the norm.
    narrow: tuple[bool, ...]
    # Keys and values are never formed: their weights act on the queries and on the mixtures instead.
    absorb: bool = False
    # With one key token the softmax is 1, so only its value matters.
    one_key: bool = False
    # The two maps before the scores, or the two after the mixing, are multiplied into one.
    merge_query: bool = False
    merge_output: bool = False


@lru_cache(maxsize=256)
def cheapest(sizes: Sizes) -> tuple[Strategy, float]:
    """The strategy and its cost."""
    wide = (False,) * len(sizes.widths)
    if len(wide) == 1:
        starts = [Strategy(wide)]
    elif sum(sizes.tokens[1:]) == 1:
        starts = [Strategy(wide, one_key=True, merge_output=merge) for merge in (False, True)]
    else:
        merges = [(query, output) for query in (False, True) for output in (False, True)]
        starts = [Strategy(wide), *(Strategy(wide, True, False, *merge) for merge in merges)]
    best = min((_narrowed(start, sizes) for start in starts), key=lambda strategy: cost(strategy, sizes))
    return best, cost(best, sizes)


def _narrowed(strategy: Strategy, sizes: Sizes) -> Strategy:
    """Tries narrowing the key features, all of one width together, and then the query."""
    widths = sorted(set(sizes.widths[1:]))[:_MOST_TRIALS]
    groups = [{i for i, other in enumerate(sizes.widths) if i and other == width} for width in widths]
    for group in [*groups, {0}]:
        trial = strategy._replace(narrow=tuple(narrow or i in group for i, narrow in enumerate(strategy.narrow)))
        if sizes.widths[min(group)] + 1 < sizes.hidden and cost(trial, sizes) < cost(strategy, sizes):
            strategy = trial
    return strategy


def code_widths(strategy: Strategy, sizes: Sizes) -> list[int]:
    """How wide each feature's tokens are after the norm."""
    return [width + 1 if narrow else sizes.hidden for width, narrow in zip(sizes.widths, strategy.narrow, strict=True)]


def head_width(strategy: Strategy, sizes: Sizes) -> int:
    """Of one head's queries, keys and values."""
    if not strategy.absorb:
        return sizes.hidden // sizes.heads
    return code_widths(strategy, sizes)[1] if len(sizes.widths) == 2 else sizes.hidden


def cost(strategy: Strategy, sizes: Sizes) -> float:
    hidden, heads, codes = sizes.hidden, sizes.heads, code_widths(strategy, sizes)
    counts = [sizes.rows * tokens for tokens in sizes.tokens]
    # What it takes to bring a feature's code back to the hidden width.
    expand = [code * hidden if narrow else 0 for code, narrow in zip(codes, strategy.narrow, strict=True)]
    total = 0.0
    for count, width, code, expansion in zip(counts, sizes.widths, codes, expand, strict=True):
        share = (1 + 1 / triangle_pieces(width)) / 2 if expansion else 1
        total += (
            count * (width * share + 3 * _ELEMENT_PASS) * code + (_FACTOR * code + _PREPARE * 2 * hidden) * expansion
        )
    if sizes.residual or len(counts) == 1:
        total += counts[0] * expand[0]
    if len(counts) == 1:
        return total

    def pair(count: int, first: int, second: int, merged: int, inner: int, merge: bool) -> float:
        return (count + _PREPARE * inner) * merged if merge else count * (first + second) * _SMALL_PRODUCT

    if strategy.one_key:
        return total + pair(counts[1], codes[1] * hidden, hidden**2, codes[1] * hidden, hidden, strategy.merge_output)

    width, keys = head_width(strategy, sizes), sum(sizes.tokens[1:])
    total += counts[0] * heads * width * (2 * keys * _SMALL_PRODUCT + 3 * _ELEMENT_PASS)
    total += counts[0] * heads * keys * 2 * _ELEMENT_PASS
    total += sizes.rows * (1 if strategy.absorb else heads) * 3 * _PRODUCT_CALL
    if not strategy.absorb:
        memory = sum(count * code * 2 * hidden for count, code in zip(counts[1:], codes[1:], strict=True))
        return total + memory + counts[0] * (codes[0] + hidden) * hidden
    if len(counts) > 2:
        total += sum(count * expansion for count, expansion in zip(counts[1:], expand[1:], strict=True))
    inner = hidden // heads
    total += pair(counts[0], codes[0] * hidden, hidden * width, codes[0] * heads * width, inner, strategy.merge_query)
    return total + pair(counts[0], width * hidden, hidden**2, heads * width * hidden, inner, strategy.merge_output)
