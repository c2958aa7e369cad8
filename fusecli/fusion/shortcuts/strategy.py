"""Exact rearrangements of the attention fusion's products, each with its algebra."""

from typing import NamedTuple


class Sizes(NamedTuple):
    """The query comes first in `tokens` and `widths`."""

    rows: int
    tokens: tuple[int, ...]  # of a usual row
    widths: tuple[int, ...]
    hidden: int
    heads: int
    residual: bool
    has_one_key: bool = False  # no row has more


class Strategy(NamedTuple):
    # For each feature. With [W b] = Q R, the token W x + b is Q (R [x 1]), and Q keeps lengths. So a feature passes
    # its norm as the code R [x 1], and Q is multiplied into whatever follows. R is triangular, and short if x is.
    factored: tuple[bool, ...]
    # q · (Wk x) = (Wkᵀ q) · x, and Σ a Wv x = Wv Σ a x. So keys and values are never formed: their weights act on
    # the queries and on the mixtures instead.
    absorb: bool = False
    # The softmax of one score is 1. So with one key token, the attention is that token's value for every query.
    one_key: bool = False
    # B (A x) = (B A) x. The two maps before the scores, or the two after the mixing, become one.
    merge_query: bool = False
    merge_output: bool = False


def triangle_strips(width: int) -> int:
    """R is triangular, so a code is made in this many strips, which skip most of its zeros."""
    return min(4, max(1, width // 96))


def code_widths(strategy: Strategy, sizes: Sizes) -> list[int]:
    """How wide each feature's tokens are after the norm."""
    pairs = zip(sizes.widths, strategy.factored, strict=True)
    return [min(width + 1, sizes.hidden) if factored else sizes.hidden for width, factored in pairs]


def head_width(strategy: Strategy, sizes: Sizes) -> int:
    """Of one head's queries, keys and values."""
    if not strategy.absorb:
        return sizes.hidden // sizes.heads
    return code_widths(strategy, sizes)[1] if len(sizes.widths) == 2 else sizes.hidden
