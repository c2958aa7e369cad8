"""How a fusion is cut to fit a backend's budget. Sizes count elements."""

from typing import NamedTuple

from fusecli.backends.base import Budget
from fusecli.base.cores import usable_cores
from fusecli.base.slicing import cut, extent
from fusecli.fusion.shortcuts.strategy import Sizes, Strategy, head_width

# With fewer tokens than this at a time, a matrix product spends its time fetching the weights.
_FEWEST_TOKENS = 128
# A row's keys are encoded again for each span of its queries, so spans are shortened for idle cores only this far.
_SHORTEST_SHARED_SPAN = 512


class Tiling(NamedTuple):
    rows: int
    query_spans: list[slice]
    key_spans: list[slice]  # of all key features' tokens in a row
    keeps_keys: bool  # else they are read and encoded again for each pass over them
    scores: int
    held: int


def choose_tiling(sizes: Sizes, strategy: Strategy, budget: Budget, with_weights: bool) -> Tiling:
    queries, keys, width = sizes.tokens[0], sum(sizes.tokens[1:]), head_width(strategy, sizes)
    fewest = min(_FEWEST_TOKENS, budget.keys)

    memory_width = width if strategy.absorb else 2 * sizes.hidden
    per_key = max(sizes.widths[1:], default=0) + sizes.hidden + memory_width
    key_spans = cut(keys, min(budget.keys, max(fewest, budget.block // per_key)))
    key_span = extent(key_spans[-1]) if keys else 0

    per_query = sizes.widths[0] + sizes.hidden + 2 * sizes.heads * width + (2 * key_span if with_weights else 0)
    query_span = min(queries, max(fewest, 2 * budget.block // per_query))
    if cores_per_row := usable_cores() // max(1, sizes.rows):
        query_span = min(query_span, max(_SHORTEST_SHARED_SPAN, -(-queries // cores_per_row)))

    per_row = query_span * per_query + key_span * per_key
    rows = max(1, budget.block // per_row, fewest // max(query_span, key_span))
    all_keys = rows * keys * memory_width
    keeps_keys = len(key_spans) <= 1 or all_keys <= 2 * budget.block
    scores = min(budget.scores, rows * sizes.heads * query_span * key_span)
    held = 3 * rows * per_row // 2 + scores + all_keys * keeps_keys
    return Tiling(rows, cut(queries, query_span), key_spans, keeps_keys, budget.scores, held)
