"""Putting a block's attention weights where their tokens are stored, for --attention and --plot."""

import numpy as np

from fusecli.backends.base import Array
from fusecli.base.slicing import indices_of
from fusecli.engine.worker import Blame, Worker, row_of_step
from fusecli.fusion.attention_stats import AttentionStats
from fusecli.fusion.outputs import Outputs
from fusecli.rows.steps import EvenSteps, Steps


class WeightsWriter:
    def __init__(self, outputs: Outputs, stats: AttentionStats, stored_keys: int) -> None:
        self._outputs, self.stats, self._stored_keys = outputs, stats, stored_keys

    def write(
        self, rows: slice, queries: Steps, keys: Steps, weights: Array, are_all_keys: bool, blame: Blame, worker: Worker
    ) -> None:
        """`weights` is (queries, the most `keys` of a row). Only one long row's keys come in several spans."""
        first, stop = (0, self._stored_keys) if are_all_keys else (int(bound[0]) for bound in keys.bounds())
        placed = _at_positions(
            np.array(worker.ops.store(weights, worker.arithmetic)), queries, keys, slice(first, stop)
        )
        self.stats.add(placed, queries, slice(first, stop))
        spec, layout = self._outputs.attention, self._outputs.layout
        if not spec:
            return
        on_device = worker.ops.load(placed, worker.arithmetic, worker.arithmetic)
        stored = worker.checked(spec, on_device, lambda index: blame(row_of_step(queries, index)))
        if are_all_keys:
            layout.write(spec.name, rows, queries, stored, worker.writer)
        else:
            starts = indices_of(layout.step_starts(rows, queries), queries.length) * self._stored_keys + first
            worker.writer.write_runs(spec.name, starts, np.ones_like(starts), stored, fill_gaps=False)


def _at_positions(by_rank: np.ndarray, queries: Steps, keys: Steps, columns: slice) -> np.ndarray:
    width = columns.stop - columns.start
    if isinstance(keys, EvenSteps) and keys.counts == width:
        return by_rank
    positions = np.full((keys.rows, by_rank.shape[1]), width)  # a spare column takes what lies past a row's keys
    positions[np.arange(by_rank.shape[1]) < keys.each_count[:, None]] = (
        indices_of(keys.start, keys.length) - columns.start
    )
    placed = np.zeros((len(by_rank), width + 1), by_rank.dtype)
    np.put_along_axis(placed, np.repeat(positions, queries.each_count, 0), by_rank, 1)
    return np.ascontiguousarray(placed[:, :width])
