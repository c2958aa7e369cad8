"""Choosing the cheapest strategy from shapes alone. Costs count multiply-adds in a large float32 matrix product."""

from functools import lru_cache
from itertools import product

from fusecli.fusion.shortcuts.strategy import Sizes, Strategy, code_widths, head_width, triangle_strips

# Preparing weights is done in float64 on one thread, and factoring is slower still.
_PREPARE = 6
_FACTOR = 40
_SMALL_PRODUCT = 1.3  # attention's
_PRODUCT_BY_HEAD = 1.15
_PRODUCT_CALL = 8000
_ELEMENT_PASS = 15
# Products for narrower heads are bound by memory, at this cost for each element of a head's query or mixture.
_NARROW_HEAD, _NARROW_HEAD_ELEMENT = 32, 64
COMPILING = 2e9
_MOST_TRIALS = 16


@lru_cache(maxsize=256)
def cheapest(sizes: Sizes) -> Strategy:
    wide = (False,) * len(sizes.widths)
    if sizes.has_one_key:
        starts = [Strategy(wide, one_key=True, merge_output=merge) for merge in (False, True)]
    else:
        merges = product((False, True), repeat=2)
        starts = [Strategy(wide), *(Strategy(wide, absorb=True, merge_query=q, merge_output=o) for q, o in merges)]
    return min((_with_factoring(start, sizes) for start in starts), key=lambda strategy: cost(strategy, sizes))


def _with_factoring(strategy: Strategy, sizes: Sizes) -> Strategy:
    """Tries factoring the key features, all of one width together, and then the query."""
    widths = sorted(set(sizes.widths[1:]))[:_MOST_TRIALS]
    groups = [{i for i, other in enumerate(sizes.widths) if i and other == width} for width in widths]
    for group in [*groups, {0}]:
        trial = strategy._replace(
            factored=tuple(factored or i in group for i, factored in enumerate(strategy.factored))
        )
        if cost(trial, sizes) < cost(strategy, sizes):
            strategy = trial
    return strategy


def cost(strategy: Strategy, sizes: Sizes) -> float:
    stages = _Stages(strategy, sizes)
    if strategy.one_key:
        return stages.encoding() + stages.residual() + stages.only_value()
    projections = stages.absorbed_projections() if strategy.absorb else stages.projections()
    return stages.encoding() + stages.residual() + projections + stages.attention()


def product_calls(strategy: Strategy, sizes: Sizes) -> int:
    """What attention pays to start its many small products, which the compiled kernel doesn't."""
    return sizes.rows * (1 if strategy.absorb else sizes.heads) * 3 * _PRODUCT_CALL


class _Stages:
    def __init__(self, strategy: Strategy, sizes: Sizes) -> None:
        self._strategy, self._sizes, self._hidden = strategy, sizes, sizes.hidden
        self._counts = [sizes.rows * tokens for tokens in sizes.tokens]
        self._codes = code_widths(strategy, sizes)
        # What it takes to bring a feature's code back to the hidden width.
        self._expansions = [
            code * sizes.hidden * factored for code, factored in zip(self._codes, strategy.factored, strict=True)
        ]

    def encoding(self) -> float:
        total = 0.0
        for count, width, code, expansion in zip(
            self._counts, self._sizes.widths, self._codes, self._expansions, strict=True
        ):
            skipped_zeros = code * code * (1 - 1 / triangle_strips(code)) / 2 if expansion else 0
            projection = count * (width * code - skipped_zeros)
            norm = count * code * (3 if expansion else 5) * _ELEMENT_PASS
            factoring = (_FACTOR * (width + 1) + _PREPARE * 2 * self._hidden) * expansion
            total += projection + norm + factoring
        return total

    def residual(self) -> float:
        return self._counts[0] * self._expansions[0] if self._sizes.residual else 0

    def only_value(self) -> float:
        to_value, merge = self._codes[1] * self._hidden, self._strategy.merge_output
        return _two_maps(self._counts[1], to_value + self._hidden**2, to_value, self._hidden, merge)

    def projections(self) -> float:
        keys = zip(self._counts[1:], self._codes[1:], strict=True)
        keys_and_values = sum(count * code * 2 * self._hidden for count, code in keys)
        queries_and_output = self._counts[0] * (self._codes[0] + self._hidden) * self._hidden
        return keys_and_values + queries_and_output

    def absorbed_projections(self) -> float:
        hidden, heads, queries, code = self._hidden, self._sizes.heads, self._counts[0], self._codes[0]
        width, (*_, merge_query, merge_output) = head_width(self._strategy, self._sizes), self._strategy
        keys = zip(self._counts[1:], self._expansions[1:], strict=True)
        to_common_width = sum(count * expansion for count, expansion in keys) if len(self._counts) > 2 else 0
        before = _two_maps(queries, (code + width) * hidden, code * heads * width, hidden // heads, merge_query)
        after = _two_maps(queries, (width + hidden) * hidden, heads * width * hidden, hidden // heads, merge_output)
        maps_by_head = 2 - merge_query - merge_output if hidden // heads < _NARROW_HEAD else 0
        return to_common_width + before + after + maps_by_head * queries * heads * width * _NARROW_HEAD_ELEMENT

    def attention(self) -> float:
        sizes, width = self._sizes, head_width(self._strategy, self._sizes)
        queries, keys = self._counts[0] * sizes.heads, sum(sizes.tokens[1:])
        scores_and_mixing = queries * width * (2 * keys * _SMALL_PRODUCT + 3 * _ELEMENT_PASS)
        softmax = queries * keys * 2 * _ELEMENT_PASS
        return scores_and_mixing + softmax + min(product_calls(self._strategy, sizes), COMPILING)


def _two_maps(tokens: int, apart: int, merged: int, inner_width: int, merge: bool) -> float:
    """`apart` and `merged` are the weights that a token meets."""
    return (tokens + _PREPARE * inner_width) * merged if merge else tokens * apart * _PRODUCT_BY_HEAD
