"""Streaming `fuse`: blocks of rows, with long rows cut along their queries and their keys."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate

import numpy as np

from fusecli.backends.attention import Attention, Memory
from fusecli.backends.base import Array, Mask
from fusecli.base.slicing import cut, extent
from fusecli.engine.plan import OUTPUT_MASK, Findings, Plan, Schedule
from fusecli.engine.worker import Worker
from fusecli.fusion import formula as fusion
from fusecli.fusion.attention_stats import AttentionTally
from fusecli.fusion.formula import Layers, Tokens
from fusecli.fusion.head import HeadBlock
from fusecli.fusion.shortcuts.strategy import Sizes
from fusecli.fusion.tiling import Tiling
from fusecli.fusion.weights import HEAD_OUTPUTS, Weights
from fusecli.rows.feature import Feature
from fusecli.rows.padding import Padding


class _Rereading:
    """Memories that are too large to keep, and so are made again for each pass."""

    def __init__(self, make: Callable[[], Iterator[Memory]]) -> None:
        self._make = make

    def __iter__(self) -> Iterator[Memory]:
        return self._make()


class FusionBlocks:
    def __init__(
        self, plan: Plan, weights: Weights, sizes: Sizes, layers: Layers, tiling: Tiling, heat_map: bool
    ) -> None:
        self._plan, self._weights, self._sizes, self._layers, self._tiling = plan, weights, sizes, layers, tiling
        self._keys = list(plan.features)
        self._query = self._keys.pop(weights.query or 0)
        self._key_starts = list(accumulate(sizes.tokens[1:], initial=0))
        # The result may be called "attention" too, but then no other tensor is.
        extras = {spec.name: spec for spec in plan.computed[1:]}
        self._attention, self._head = extras.get("attention"), extras.get(HEAD_OUTPUTS.get(weights.task or "", ""))
        wanted = self._keys and (self._attention or heat_map)
        self._tally = AttentionTally(sizes.tokens[0], sizes.tokens[1:], heat_map) if wanted else None

    def schedule(self) -> Schedule:
        rows, spans = self._sizes.rows, self._tiling.query_spans
        if self._head:  # it averages a sample's tokens, so one block takes the whole sample
            frames = self._query.view.frames or 1
            samples = cut(rows // frames, self._tiling.rows // frames)
            blocks = [(slice(some.start * frames, some.stop * frames), spans) for some in samples]
        else:
            blocks = [(some, [span]) for some in cut(rows, self._tiling.rows) for span in spans]
        reads = self._query.view.size + len(spans) * sum(key.view.size for key in self._keys)
        return Schedule(blocks, self._run, self._tiling.held, reads, self._findings)

    def _findings(self) -> Findings:
        if not self._tally:
            return Findings()
        shares = dict(zip((key.name for key in self._keys), self._tally.shares(), strict=True))
        return Findings(shares, self._tally.heat_map())

    def _run(self, block: tuple[slice, Sequence[slice]], worker: Worker) -> None:
        all_rows, spans = block
        head = HeadBlock(self._query, all_rows, self._weights, worker) if self._head else None
        for rows in cut(all_rows, self._tiling.rows):
            paddings = [key.padding(rows) for key in self._keys]
            has_key = self._rows_with_a_key(rows, paddings)
            for span in spans:
                fused, real = self._fuse(rows, span, paddings, has_key, worker)
                if head:
                    head.add(rows, fused, real)
        if head and self._head:
            head.write(self._head, self._plan.selection.zero_empty_rows)

    def _rows_with_a_key(self, rows: slice, paddings: Sequence[Padding | None]) -> Mask | None:
        if not paddings or not all(paddings):
            return None
        has_key = np.logical_or.reduce([padding.count > 0 for padding in paddings if padding])
        names, allowed = [key.name for key in self._keys], self._plan.selection.zero_empty_rows
        return fusion.check_keys(has_key, names, allowed, lambda row: self._query.row_label(rows.start + row))

    def _fuse(
        self, rows: slice, span: slice, paddings: Sequence[Padding | None], has_key: Mask | None, worker: Worker
    ) -> tuple[Array, Mask | None]:
        real = self._query.real(rows, span) if self._query.masks else None
        rereading = _Rereading(lambda: (self._memory(rows, keys, paddings, worker) for keys in self._tiling.key_spans))
        memories: Iterable[Memory] = list(rereading) if self._tiling.keeps_keys else rereading

        def attend(queries: Array | None) -> Array:
            attention = None
            if queries is not None:
                shared, budget = self._layers.shared_memory, self._tiling.scores
                attention = Attention(queries, memories, has_key, self._sizes.heads, shared, worker.ops, budget)
            if self._tally:
                self._report_weights(self._tally, attention, memories, rows, span, real, worker)
            return attention.result() if attention else next(iter(memories)).tokens

        query = Tokens(worker.read(self._query, rows, span), real)
        fused = fusion.fuse(self._layers, query, attend, has_key, worker.ops)
        shape = (self._sizes.rows, self._sizes.tokens[0], self._sizes.hidden)
        worker.write(self._plan.result, shape, (rows, span, slice(0, shape[2])), fused, self._suspects)
        if real is not None:
            worker.writer.write(OUTPUT_MASK, shape[:2], (rows, span), real)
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
        for keys, memory in zip(self._tiling.key_spans, memories, strict=True):
            if attention:
                weights = attention.weights(memory)
            else:
                weights = ops.zeros((extent(rows), extent(span), 1), memory.tokens) + 1
                weights = weights if memory.real is None else ops.fill(weights, memory.real[:, 0], 0)
            weights = weights if real is None else ops.fill(weights, real, 0)
            if self._attention:
                worker.write(self._attention, shape, (rows, span, keys), weights, self._suspects)
            tally.add(weights, extent(rows) if real is None else real.sum(0), span, keys, ops)

    def _suspects(self, _row: int) -> Sequence[Feature]:
        return self._plan.features
