"""How an attention fusion is cut to fit a backend's budget. Sizes count elements."""

from collections.abc import Sequence
from typing import NamedTuple

from fusecli.backends.base import Budget
from fusecli.engine.footprint import Footprint
from fusecli.fusion.shortcuts.strategy import Sizes, Strategy, code_widths, head_width

# With fewer tokens than this at a time, a matrix product spends its time fetching the weights.
FEWEST_TOKENS = 128


class Tiling(NamedTuple):
    per_query: int  # what a token takes up in a block
    per_key: int
    query_span: int  # the most tokens of one row that are held at once
    key_span: int
    kept_keys: int  # the most keys of one row that are encoded once for all its spans of queries
    footprint: Footprint


def choose_tiling(
    sizes: Sizes, strategy: Strategy, budget: Budget, compiled: bool, weights_per_query: int, longest: Sequence[int]
) -> Tiling:
    """`longest` bounds a row's tokens, for each feature as in `sizes`."""
    width = head_width(strategy, sizes)
    encoded_key = width if strategy.absorb else 2 * sizes.hidden
    is_code_kept = strategy.absorb and len(sizes.widths) == 2  # else a token is made on the way
    per_key = max(sizes.widths[1:]) + (0 if is_code_kept else sizes.hidden) + encoded_key
    if len(sizes.widths) > 2:  # joining the features' keys row by row copies them twice
        per_key = max(per_key, 3 * encoded_key)
    # The mixture lies first beside the queries, and then beside the output and what the residual takes.
    mixture, output = sizes.heads * width, sizes.hidden * (2 if strategy.factored[0] or not sizes.residual else 1)
    per_query = sizes.widths[0] + code_widths(strategy, sizes)[0] + mixture + max(mixture, output)
    per_query += 2 * min(weights_per_query, 2 * budget.tokens)
    fewest = min(FEWEST_TOKENS, budget.tokens)
    query_span = min(budget.tokens, max(fewest, budget.block // per_query))
    # BLAS adds one key after another, so its rounding grows with the span. The compiled kernel's doesn't.
    key_span = min(2 * budget.tokens if compiled else budget.tokens // 2, max(fewest, budget.block // per_key))
    kept_keys, keys = 4 * budget.block // encoded_key, sum(sizes.tokens[1:])
    most_queries, *most_keys = (max(tokens, fewest) for tokens in longest)
    spans = min(query_span, most_queries) * per_query + min(key_span, sum(most_keys)) * per_key
    in_flight = max(budget.block, spans)
    # The blocks of a row share its kept keys, and one row's last blocks run beside the next one's first.
    kept, blocks_per_row = keys * encoded_key if key_span < keys <= kept_keys else 0, -(-sizes.tokens[0] // query_span)
    makes_scores = weights_per_query or not (compiled or strategy.one_key)
    temporaries = in_flight * 3 // 4 + budget.scores if makes_scores else in_flight // 4
    footprint = Footprint(in_flight + temporaries + kept // max(1, blocks_per_row), shared=kept)
    return Tiling(per_query, per_key, query_span, key_span, kept_keys, footprint)
