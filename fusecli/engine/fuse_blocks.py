"""Streaming `fuse`: blocks of rows, with long rows cut along their queries and their keys."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate

import numpy as np

from fusecli.backends.base import Array, Budget, Mask
from fusecli.dtypes import F64
from fusecli.engine.attention_tally import AttentionTally
from fusecli.engine.feature import Feature
from fusecli.engine.plan import Findings, Plan, Schedule
from fusecli.engine.worker import Worker
from fusecli.files.writer import TensorSpec
from fusecli.machine import usable_cores
from fusecli.ops import fusion
from fusecli.ops.attention import Attention, Memory
from fusecli.ops.fusion import Layers, Tokens
from fusecli.ops.padding import Padding, empty_row_error
from fusecli.slicing import cut, extent
from fusecli.weights.model import HEAD_OUTPUTS, Weights
from fusecli.weights.strategy import Sizes, Strategy, head_width

# With fewer tokens than this at a time, a matrix product spends its time fetching the weights.
_FEWEST_TOKENS = 128
# A row's keys are encoded again for each span of its queries, so spans are shortened for idle cores only this far.
_SHORTEST_SHARED_SPAN = 512


class _Rereading:
    """Memories that are too large to keep, and so are made again for each pass."""

    def __init__(self, make: Callable[[], Iterator[Memory]]) -> None:
        self._make = make

    def __iter__(self) -> Iterator[Memory]:
        return self._make()


class FusionBlocks:
    def __init__(
        self,
        plan: Plan,
        weights: Weights,
        sizes: Sizes,
        strategy: Strategy,
        layers: Layers,
        budget: Budget,
        heat_map: bool,
    ) -> None:
        self._plan, self._weights, self._sizes, self._layers, self._budget = plan, weights, sizes, layers, budget
        self._keys = list(plan.features)
        self._query = self._keys.pop(weights.query or 0)
        self._key_starts = list(accumulate(sizes.tokens[1:], initial=0))
        # The result may be called "attention" too, but then no other tensor is.
        extras = {spec.name: spec for spec in plan.computed[1:]}
        self._attention, self._head = extras.get("attention"), extras.get(HEAD_OUTPUTS.get(weights.task or "", ""))
        wanted = self._keys and (self._attention or heat_map)
        self._tally = AttentionTally(sizes.tokens[0], sizes.tokens[1:], heat_map) if wanted else None
        self._choose_sizes(strategy)

    def _choose_sizes(self, strategy: Strategy) -> None:
        sizes, budget, queries, keys = self._sizes, self._budget, self._sizes.tokens[0], self._key_starts[-1]
        width = head_width(strategy, sizes)
        memory_width = width if strategy.absorb else 2 * sizes.hidden
        per_key = max(sizes.widths[1:], default=0) + sizes.hidden + memory_width
        fewest = min(_FEWEST_TOKENS, budget.keys)
        self._key_spans = cut(keys, min(budget.keys, max(fewest, budget.block // per_key)))
        key_span = extent(self._key_spans[-1]) if keys else 0
        per_query = sizes.widths[0] + sizes.hidden + 2 * sizes.heads * width + (2 * key_span if self._tally else 0)

        self._query_span = min(queries, max(fewest, 2 * budget.block // per_query))
        if idle := usable_cores() // max(1, sizes.rows):
            self._query_span = min(self._query_span, max(_SHORTEST_SHARED_SPAN, -(-queries // idle)))
        per_row = self._query_span * per_query + key_span * per_key
        self._block_rows = max(1, budget.block // per_row, fewest // max(self._query_span, key_span))
        all_keys = self._block_rows * keys * memory_width
        self._keeps_memories = len(self._key_spans) <= 1 or all_keys <= 2 * budget.block
        scores = min(budget.scores, self._block_rows * sizes.heads * self._query_span * key_span)
        self._held = 3 * self._block_rows * per_row // 2 + scores + all_keys * self._keeps_memories

    def schedule(self) -> Schedule:
        rows, queries = self._sizes.rows, self._sizes.tokens[0]
        spans = cut(queries, self._query_span)
        if self._head:  # it averages a sample's tokens, so one block takes the whole sample
            frames = self._query.view.frames or 1
            samples = cut(rows // frames, self._block_rows // frames)
            blocks = [(slice(some.start * frames, some.stop * frames), spans) for some in samples]
        else:
            blocks = [(some, [span]) for some in cut(rows, self._block_rows) for span in spans]
        reads = self._query.view.size + len(spans) * sum(key.view.size for key in self._keys)
        return Schedule(blocks, self._run, self._held, reads, self._findings)

    def _findings(self) -> Findings:
        if not self._tally:
            return Findings()
        shares = dict(zip((key.name for key in self._keys), self._tally.shares(), strict=True))
        return Findings(shares, self._tally.heat_map())

    def _run(self, block: tuple[slice, Sequence[slice]], worker: Worker) -> None:
        all_rows, spans = block
        sums, counts = (np.zeros((extent(all_rows), width if self._head else 0)) for width in (self._sizes.hidden, 1))
        for rows in cut(all_rows, self._block_rows):
            paddings = [key.padding(rows) for key in self._keys]
            has_key = self._rows_with_a_key(rows, paddings)
            for span in spans:
                fused, real = self._fuse(rows, span, paddings, has_key, worker)
                if self._head:
                    here = slice(rows.start - all_rows.start, rows.stop - all_rows.start)
                    sums[here] += worker.ops.store(worker.ops.sum_steps(fused, None), F64)
                    counts[here, 0] += extent(span) if real is None else real.sum(1)
        if self._head:
            self._write_head(self._head, all_rows, sums, counts, worker)

    def _rows_with_a_key(self, rows: slice, paddings: Sequence[Padding | None]) -> Mask | None:
        """None if all have one."""
        if not paddings or not all(paddings):
            return None
        has_key = np.logical_or.reduce([padding.count > 0 for padding in paddings if padding])
        if not has_key.all() and not self._plan.selection.zero_empty_rows:
            row = self._query.row_label(rows.start + int(has_key.argmin()))
            raise empty_row_error(row, f"key in {' or '.join(key.name for key in self._keys)}")
        return None if has_key.all() else has_key

    def _fuse(
        self, rows: slice, span: slice, paddings: Sequence[Padding | None], has_key: Mask | None, worker: Worker
    ) -> tuple[Array, Mask | None]:
        real = self._query.real(rows, span) if self._query.masks else None
        rereading = _Rereading(lambda: (self._memory(rows, keys, paddings, worker) for keys in self._key_spans))
        memories: Iterable[Memory] = list(rereading) if self._keeps_memories else rereading

        def attend(queries: Array | None) -> Array:
            attention = None
            if queries is not None:
                shared, budget = self._layers.shared_memory, self._budget.scores
                attention = Attention(queries, memories, has_key, self._sizes.heads, shared, worker.ops, budget)
            if self._tally:
                self._report_weights(self._tally, attention, memories, rows, span, real, worker)
            return attention.result() if attention else next(iter(memories)).tokens

        query = Tokens(worker.read(self._query, rows, span), real)
        fused = fusion.fuse(self._layers, query, attend, has_key, worker.ops)
        shape = (self._sizes.rows, self._sizes.tokens[0], self._sizes.hidden)
        worker.write(self._plan.result, shape, (rows, span, slice(0, shape[2])), fused, self._suspects)
        if real is not None:
            worker.writer.write("attention_mask", shape[:2], (rows, span), real)
        return fused, real

    def _memory(self, rows: slice, keys: slice, paddings: Sequence[Padding | None], worker: Worker) -> Memory:
        pieces = []
        for i, (key, start, padding) in enumerate(zip(self._keys, self._key_starts, paddings, strict=False)):
            steps = slice(max(0, keys.start - start), min(key.view.steps, keys.stop - start))
            if extent(steps) > 0:
                pieces.append((i, Tokens(worker.read(key, rows, steps), padding.real(steps) if padding else None)))
        return fusion.remember(self._layers, pieces, worker.ops)

    def _report_weights(
        self,
        tally: AttentionTally,
        attention: Attention | None,
        memories: Iterable[Memory],
        rows: slice,
        span: slice,
        real: Mask | None,
        worker: Worker,
    ) -> None:
        ops, shape = worker.ops, (self._sizes.rows, self._sizes.tokens[0], self._key_starts[-1])
        for keys, memory in zip(self._key_spans, memories, strict=True):
            if attention:
                weights = attention.weights(memory)
            else:
                weights = ops.zeros((extent(rows), extent(span), 1), memory.tokens) + 1
                weights = weights if memory.real is None else ops.fill(weights, memory.real[:, 0], 0)
            weights = weights if real is None else ops.fill(weights, real, 0)
            if self._attention:
                worker.write(self._attention, shape, (rows, span, keys), weights, self._suspects)
            tally.add(weights, extent(rows) if real is None else real.sum(0), span, keys, ops)

    def _write_head(self, spec: TensorSpec, rows: slice, sums: np.ndarray, counts: np.ndarray, worker: Worker) -> None:
        frames, tensors = self._query.view.frames or 1, self._weights.tensors
        sums, counts = (part.reshape(-1, frames, part.shape[1]).sum(1) for part in (sums, counts))
        if not counts.all() and not self._plan.selection.zero_empty_rows:
            raise empty_row_error(rows.start // frames + counts.argmin(), f"token in {self._query.name} for the head")
        outputs = sums / np.maximum(counts, 1) @ tensors["head.weight"].T + tensors["head.bias"]
        shape = (spec.shape[0], math.prod(spec.shape[1:]))
        box = (slice(rows.start // frames, rows.stop // frames), slice(0, shape[1]))
        worker.write(spec, shape, box, worker.ops.load(outputs, F64, F64), self._suspects)

    def _suspects(self, _row: int) -> Sequence[Feature]:
        return self._plan.features
