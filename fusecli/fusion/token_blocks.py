"""Streaming the fusions that work token by token."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fusecli.backends.base import Budget
from fusecli.base.slicing import cut_by_cost
from fusecli.engine.footprint import Footprint
from fusecli.engine.plan import Plan, Schedule
from fusecli.engine.worker import Worker
from fusecli.fusion.formula import TokenLayers, token_fusion
from fusecli.fusion.head import ChunkHead, whole_samples
from fusecli.fusion.model import Model
from fusecli.fusion.outputs import Outputs, blame_features
from fusecli.fusion.shapes import unequal_tokens_error
from fusecli.fusion.tiling import FEWEST_TOKENS
from fusecli.rows.blocks import as_tokens, chunks_of, mean_step, spans_of
from fusecli.rows.feature import real_steps_of
from fusecli.rows.padding import empty_row_error
from fusecli.rows.steps import EvenSteps, PerRow, Steps, as_array, steps_in_all


class _Block(NamedTuple):
    number: int
    rows: slice
    fused: Steps  # those that the block writes
    each: Sequence[Steps]  # those that it reads, of each feature
    head: ChunkHead | None


class TokenBlocks:
    def __init__(self, plan: Plan, model: Model, outputs: Outputs, layers: TokenLayers, budget: Budget) -> None:
        self._features, self._model, self._outputs, self._layers = plan.features, model, outputs, layers
        self._zero_empty_rows, self._pools_first = plan.contents.selection.zero_empty_rows, model.training.pools_first
        weights = model.weights
        widest = max(len(values) for values in weights.tensors.values())
        self._per_token = sum(weights.widths) + 2 * len(weights.widths) * weights.hidden + 2 * widest
        self._budget = max(budget.block, min(FEWEST_TOKENS, budget.tokens) * self._per_token)

    def schedule(self) -> Schedule:
        chunks = whole_samples(chunks_of(self._features, self._budget), self._model, self._features[0].frames)
        return Schedule(chunks, self._split, self._run, Footprint(3 * self._budget // 2))

    def _split(self, chunk: slice) -> list[_Block]:
        rows = range(chunk.start, chunk.stop)
        each = real_steps_of(self._features, rows)
        if self._pools_first:
            fused: Steps = EvenSteps(rows, 0, 1)
            stored = [steps.counts * feature.width for feature, steps in zip(self._features, each, strict=True)]
            costs: PerRow = self._per_token + sum(stored)
            if not self._zero_empty_rows:
                self._refuse_empty_rows(rows, each)
        else:
            fused = self._common_tokens(rows, each)
            costs = fused.counts * self._per_token
            each = [fused.stored_in(steps.stored_rows) for steps in each]
        head = None
        if self._outputs.head:
            head = ChunkHead(self._model, self._outputs.head, self._features, chunk, each, fused)
        blocks: list[_Block] = []
        for some in cut_by_cost(len(rows), costs, self._budget):
            block_rows, whole = slice(chunk.start + some.start, chunk.start + some.stop), fused.of_rows(some)
            for span in spans_of(whole, whole.total if whole.rows > 1 else self._budget // self._per_token):
                read = [steps.of_rows(some) for steps in each]
                read = read if self._pools_first else [steps.between(span.start, span.stop) for steps in read]
                blocks.append(_Block(len(blocks), block_rows, whole.between(span.start, span.stop), read, head))
        if head:
            head.blocks = len(blocks)
            if not self._zero_empty_rows:
                head.refuse_empty_samples()
        return blocks

    def _refuse_empty_rows(self, rows: range, each: Sequence[Steps]) -> None:
        for feature, steps in zip(self._features, each, strict=True):
            if (row := steps.first_empty_row) is not None:
                raise empty_row_error(feature.row_label(rows[row]), f"token in {feature.name}")

    def _common_tokens(self, rows: range, each: Sequence[Steps]) -> Steps:
        """A token is real if it is in every feature."""
        first = self._features[0]
        for feature in self._features[1:]:
            ours, theirs = (np.broadcast_to(one.stored_counts(rows), len(rows)) for one in (first, feature))
            are_present = (as_array(each[0].stored_rows) >= 0) & (as_array(feature.stored_steps(rows).stored_rows) >= 0)
            if (differs := (ours != theirs) & are_present).any():
                row = int(differs.argmax())
                raise unequal_tokens_error(
                    f"row {rows[row]} has {ours[row]} in {first.name} and {theirs[row]} in {feature.name}"
                )
        return steps_in_all(each)

    def _run(self, block: _Block, worker: Worker) -> None:
        features = [worker.rows(feature, steps) for feature, steps in zip(self._features, block.each, strict=True)]
        if self._pools_first:
            means = (mean_step(rows, self._budget // rows.width, worker.ops) for rows in features)
            values = [worker.ops.cast(mean, worker.arithmetic) for mean in means]
        else:
            values = [rows.read(0, rows.steps.longest).values for rows in features]
        fused = token_fusion(self._layers, values, worker.ops)
        self._outputs.write_fused(
            block.rows, block.fused, fused, blame_features(self._features, block.rows, block.each), worker
        )
        if block.head:
            block.head.add(block.number, block.rows, as_tokens(fused, block.fused), worker)
