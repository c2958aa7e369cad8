"""Streaming attention fusion: blocks of rows, with long rows cut along their queries and their keys."""

import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fusecli.backends.attention import Attended, Attention
from fusecli.backends.base import Array, Budget, Lane, Tokens
from fusecli.backends.tokens import for_each_step
from fusecli.base.slicing import cut_by_cost
from fusecli.engine.plan import Plan, Schedule
from fusecli.engine.worker import Worker
from fusecli.fusion.attention_stats import AttentionStats
from fusecli.fusion.attention_weights import WeightsWriter
from fusecli.fusion.formula import AttentionLayers, attention_fusion
from fusecli.fusion.head import ChunkHead, whole_samples
from fusecli.fusion.model import Model
from fusecli.fusion.outputs import Outputs, blame_features
from fusecli.fusion.shapes import refuse_rows_without_keys
from fusecli.fusion.shortcuts.strategy import Sizes, Strategy
from fusecli.fusion.tiling import FEWEST_TOKENS, choose_tiling
from fusecli.rows.blocks import Rows, as_tokens, chunks_of, rows_end_to_end, spans_of
from fusecli.rows.feature import real_steps_of
from fusecli.rows.steps import Steps

# Rounding grows with the number of sums added up, so past this many spans they are kept in float64.
_SPANS_IN_FLOAT32 = 32
_UNBOUNDED = 1 << 32  # steps of a row whose length is not stored in the header


class _EncodedKeys:
    """A long row's keys and values, encoded once for all its blocks, by whichever threads need them first."""

    def __init__(self) -> None:
        self._spans: dict[int, Tokens] = {}
        self._locks: dict[int, threading.Lock] = {}

    def of(self, keys: Rows, spans: Sequence[slice], ops: Lane) -> list[Tokens]:
        for wait in (False, True):
            for i, span in enumerate(spans):
                if (lock := self._locks.setdefault(i, threading.Lock())).acquire(blocking=wait):
                    try:
                        if i not in self._spans:
                            self._spans[i] = keys.read(span.start, span.stop)
                            ops.synchronize()
                    finally:
                        lock.release()
        return [self._spans[i] for i in range(len(spans))]


class _Block(NamedTuple):
    number: int
    rows: slice
    queries: Steps
    each: Sequence[Steps]  # all real steps of these rows, for each feature
    encoded_keys: _EncodedKeys | None
    head: ChunkHead | None


class AttentionBlocks:
    def __init__(
        self,
        plan: Plan,
        model: Model,
        outputs: Outputs,
        layers: AttentionLayers,
        strategy: Strategy,
        sizes: Sizes,
        budget: Budget,
        compiled: bool,
        heat_map: bool,
    ) -> None:
        self._features, self._model, self._outputs, self._layers = plan.features, model, outputs, layers
        self._strategy, self._budget = strategy, budget
        self._compiled_for = sizes.tokens[0] if compiled else None
        self._zero_empty_rows = plan.contents.selection.zero_empty_rows
        self._query = plan.features[model.query]
        self._key_positions = [i for i in range(len(plan.features)) if i != model.query]
        self._keys = [plan.features[i] for i in self._key_positions]
        self._weights_writer = None
        # Where each key feature's tokens are among the attention weights. Otherwise only their order matters.
        self._key_lengths = [key.reader.steps or _UNBOUNDED for key in self._keys]
        if outputs.attention or heat_map:
            self._key_lengths = [key.reader.longest for key in self._keys]
            names = [key.name for key in self._keys]
            stats = AttentionStats(
                self._query.reader.longest, dict(zip(names, self._key_lengths, strict=True)), heat_map
            )
            self._weights_writer = WeightsWriter(outputs, stats, sum(self._key_lengths))
        weights_per_query = sum(self._key_lengths) if self._weights_writer else 0
        longest = [self._query.reader.steps or _UNBOUNDED, *self._key_lengths]
        self._tiling = choose_tiling(sizes, strategy, budget, compiled, weights_per_query, longest)

    def schedule(self) -> Schedule:
        chunks = whole_samples(chunks_of(self._features, self._budget.block), self._model, self._query.frames)
        findings = self._weights_writer.stats.findings if self._weights_writer else None
        return Schedule(chunks, self._split, self._run, self._tiling.footprint, findings)

    def _split(self, chunk: slice) -> list[_Block]:
        tiling, each = self._tiling, real_steps_of(self._features, range(chunk.start, chunk.stop))
        queries, keys = each[self._model.query], [each[i] for i in self._key_positions]
        if not self._zero_empty_rows:
            names = [key.name for key in self._keys]
            refuse_rows_without_keys(keys, names, lambda row: self._query.row_label(chunk.start + row))
        head = None
        if self._outputs.head:
            head = ChunkHead(self._model, self._outputs.head, self._features, chunk, each, queries)
        costs = tiling.token_sizes.peak(queries.counts, sum(steps.counts for steps in keys))
        fewest_rows = min(FEWEST_TOKENS, self._budget.tokens) // max(1, *(steps.longest for steps in each))
        blocks: list[_Block] = []
        for some in cut_by_cost(queries.rows, costs, self._budget.block, max(1, fewest_rows)):
            rows = slice(chunk.start + some.start, chunk.start + some.stop)
            own = [steps.of_rows(some) for steps in each]
            own_queries = own[self._model.query]
            keeps_keys = sum(own[i].total for i in self._key_positions) <= tiling.kept_keys
            # Keys that are too many to keep are encoded again for each span of queries, so those are longer.
            longest_span = tiling.query_span * (1 if keeps_keys else 4)
            spans = spans_of(own_queries, own_queries.total if own_queries.rows > 1 else longest_span)
            encoded_keys = _EncodedKeys() if keeps_keys and (len(spans) > 1 or self._weights_writer) else None
            for span in spans:
                blocks.append(
                    _Block(len(blocks), rows, own_queries.between(span.start, span.stop), own, encoded_keys, head)
                )
        if head:
            head.blocks = len(blocks)
            if not self._zero_empty_rows:
                head.refuse_empty_samples()
        return blocks

    def _run(self, block: _Block, worker: Worker) -> None:
        ops, blame = worker.ops, blame_features(self._features, block.rows, block.each)
        # Layer by layer, so that what each has read is freed before the next makes more.
        layers = zip(self._key_positions, self._layers.encode_keys, self._layers.to_keys_values, strict=True)
        parts = [
            worker.rows(self._features[i], block.each[i]).mapped(encode, 0).mapped(to_keys_values, 0)
            for i, encode, to_keys_values in layers
        ]
        keys = rows_end_to_end(parts, self._key_lengths, ops)
        spans = spans_of(keys.steps, keys.steps.total if keys.steps.rows > 1 else self._tiling.key_span)
        attention = Attention(self._model.heads, self._strategy.absorb, ops, self._budget.scores, self._compiled_for)

        def keys_values() -> Iterator[Tokens]:
            if block.encoded_keys:
                return iter(block.encoded_keys.of(keys, spans, ops))
            return (keys.read(span.start, span.stop) for span in spans)

        def attend(queries: Tokens) -> Array:
            if self._strategy.one_key:
                mixed, log_total = _only_value(queries, next(keys_values()), ops), None
            else:
                is_last_use = len(spans) == 1 and not self._weights_writer
                mixed, log_total = _attend_over_spans(attention, queries, keys_values(), is_last_use)
                mixed = ops.cast(mixed, worker.arithmetic).reshape(*queries.values.shape[:-1], mixed.shape[1])
            if self._weights_writer and block.queries.total and keys.steps.total:
                for span, tokens in zip(spans, keys_values(), strict=True):
                    if log_total is None:
                        weights = ops.from_host(np.repeat(keys.steps.each_count, queries.each_count)[:, None], mixed)
                    else:
                        weights = attention.weights(queries, tokens, ops.cast(log_total, worker.arithmetic))
                    some_keys = keys.steps.between(span.start, span.stop)
                    self._weights_writer.write(
                        block.rows, block.queries, some_keys, weights, len(spans) == 1, blame, worker
                    )
            return mixed

        query = worker.rows(self._query, block.queries)
        has_key = None if keys.steps.first_empty_row is None else keys.steps.each_count > 0
        fused = attention_fusion(self._layers, query.read(0, block.queries.longest), attend, has_key, ops)
        if self._weights_writer:
            self._weights_writer.stats.count(block.queries)
        self._outputs.write_fused(block.rows, block.queries, fused, blame, worker)
        if block.head:
            block.head.add(block.number, block.rows, as_tokens(fused, block.queries), worker)


def _attend_over_spans(
    attention: Attention, queries: Tokens, keys_values: Iterator[Tokens], reuse_queries: bool
) -> Attended:
    attended = attention.attend(queries, next(keys_values), reuse_queries)
    for number, tokens in enumerate(keys_values):
        attended = attention.merge(attended, attention.attend(queries, tokens), in_float64=number >= _SPANS_IN_FLOAT32)
    return attended


def _only_value(queries: Tokens, key: Tokens, ops: Lane) -> Array:
    by_row = key.packed if key.counts is None else ops.spread(key.values, np.flatnonzero(key.counts), key.rows)
    values = for_each_step(by_row, queries, ops)
    if queries.counts is None and queries.values.shape[1] > 1:
        return values + ops.zeros((1, queries.values.shape[1], 1), values)
    return values
