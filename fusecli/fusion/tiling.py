"""How an attention fusion is cut to fit a backend's budget. Sizes count elements."""

from collections.abc import Sequence
from typing import NamedTuple

from fusecli.backends.base import Budget
from fusecli.engine.footprint import Footprint
from fusecli.fusion.shortcuts.strategy import Sizes, Strategy, code_widths, head_width
from fusecli.rows.blocks import larger
from fusecli.rows.steps import PerRow

# With fewer tokens than this at a time, a matrix product spends its time fetching the weights.
FEWEST_TOKENS = 128


class TokenSizes(NamedTuple):
    """What a token takes up in a block, at the two stages where the block is largest."""

    query_encoding: int
    key_encoding: int
    query_attending: int
    key_attending: int

    def peak(self, queries: PerRow, keys: PerRow) -> PerRow:
        encoding = queries * self.query_encoding + keys * self.key_encoding
        return larger(encoding, queries * self.query_attending + keys * self.key_attending)


class Tiling(NamedTuple):
    token_sizes: TokenSizes
    query_span: int  # the most tokens of one row that are held at once
    key_span: int
    kept_keys: int  # the most keys of one row that are encoded once for all its spans of queries
    footprint: Footprint


def _token_sizes(sizes: Sizes, strategy: Strategy, weights_per_query: int) -> TokenSizes:
    (query_width, *key_widths), (query_code, *key_codes) = sizes.widths, code_widths(strategy, sizes)
    mixture = sizes.heads * head_width(strategy, sizes)  # as wide as the queries
    key_and_value = head_width(strategy, sizes) if strategy.absorb else sizes.hidden * (1 if strategy.one_key else 2)
    # A code lies first beside its feature, and then beside what is made of it. Joining features copies that twice.
    key_encoding = max(key_codes) + max(*key_widths, key_and_value)
    key_encoding = max(key_encoding, 3 * key_and_value if len(key_widths) > 1 else 0)
    # The mixture lies first beside the queries, and then beside the output and what the residual takes.
    output = sizes.hidden * (2 if strategy.factored[0] or not sizes.residual else 1)
    query_attending = query_code + mixture + max(mixture, output) + 2 * weights_per_query
    return TokenSizes(query_code + max(query_width, mixture), key_encoding, query_attending, key_and_value)


def choose_tiling(
    sizes: Sizes, strategy: Strategy, budget: Budget, compiled: bool, weights_per_query: int, longest: Sequence[int]
) -> Tiling:
    """`longest` bounds a row's tokens, for each feature as in `sizes`."""
    token = _token_sizes(sizes, strategy, min(weights_per_query, 2 * budget.tokens))
    per_query, per_key = max(token.query_encoding, token.query_attending), token.key_encoding
    fewest = min(FEWEST_TOKENS, budget.tokens)
    query_span = min(budget.tokens, max(fewest, budget.block // per_query))
    # BLAS adds one key after another, so its rounding grows with the span. The compiled kernel's doesn't.
    key_span = min(2 * budget.tokens if compiled else budget.tokens // 2, max(fewest, budget.block // per_key))
    kept_keys, keys = 4 * budget.block // token.key_attending, sum(sizes.tokens[1:])
    most_queries, *most_keys = (max(tokens, fewest) for tokens in longest)
    spans = min(query_span, most_queries) * per_query + min(key_span, sum(most_keys)) * per_key
    in_flight = max(budget.block, spans)
    # The blocks of a row share its kept keys, and one row's last blocks run beside the next one's first.
    blocks_per_row = -(-sizes.tokens[0] // query_span)
    kept = keys * token.key_attending if key_span < keys <= kept_keys else 0
    makes_scores = weights_per_query or not (compiled or strategy.one_key)
    temporaries = in_flight * 3 // 4 + budget.scores if makes_scores else in_flight // 3
    footprint = Footprint(in_flight + temporaries + kept // max(1, blocks_per_row), shared=kept)
    return Tiling(token, query_span, key_span, kept_keys, footprint)
