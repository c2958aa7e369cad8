"""A trained head's outputs: a linear map of the mean of each sample's real fused tokens."""

import math

import numpy as np

from fusecli.backends.base import Array, Mask
from fusecli.base.dtypes import F64
from fusecli.base.slicing import extent
from fusecli.engine.worker import Worker
from fusecli.files.writer import TensorSpec
from fusecli.fusion.weights import Weights
from fusecli.rows.feature import Feature
from fusecli.rows.padding import empty_row_error


class HeadBlock:
    """Gathers the tokens of whole samples. A 4-D query has a row for each of a sample's frames."""

    def __init__(self, query: Feature, rows: slice, weights: Weights, worker: Worker) -> None:
        self._query, self._weights, self._worker = query, weights, worker
        self._frames = query.view.frames or 1
        self._samples = slice(rows.start // self._frames, rows.stop // self._frames)
        self._sums, self._counts = np.zeros((extent(self._samples), weights.hidden)), np.zeros(extent(self._samples))

    def add(self, rows: slice, fused: Array, real: Mask | None) -> None:
        ops = self._worker.ops
        samples, starts = np.unique(np.arange(rows.start, rows.stop) // self._frames, return_index=True)
        counts = np.full(extent(rows), fused.shape[1]) if real is None else real.sum(1)
        self._sums[samples - self._samples.start] += np.add.reduceat(ops.store(ops.sum_steps(fused, None), F64), starts)
        self._counts[samples - self._samples.start] += np.add.reduceat(counts, starts)

    def write(self, spec: TensorSpec, zero_empty_rows: bool) -> None:
        if not self._counts.all() and not zero_empty_rows:
            raise empty_row_error(
                self._samples.start + self._counts.argmin(), f"token in {self._query.name} for the head"
            )
        means = self._sums / np.maximum(self._counts, 1)[:, None]
        outputs = means @ self._weights.tensors["head.weight"].T + self._weights.tensors["head.bias"]
        shape = (spec.shape[0], math.prod(spec.shape[1:]))
        by_sample = self._query._replace(view=self._query.view._replace(frames=0))
        box = (self._samples, slice(0, shape[1]))
        self._worker.write(spec, shape, box, self._worker.ops.load(outputs, F64, F64), lambda _: [by_sample])
