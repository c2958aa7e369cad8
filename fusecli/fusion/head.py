"""A trained head's outputs: a linear map of the mean of each sample's real fused tokens."""

import math
import threading
from collections.abc import Sequence

import numpy as np

from fusecli.backends.base import Tokens
from fusecli.base.dtypes import F64, DType
from fusecli.engine.plan import OutputOptions, as_bytes, text_spec
from fusecli.engine.worker import Worker
from fusecli.files.results import CsvResult
from fusecli.files.writer import TensorSpec
from fusecli.fusion.model import HEAD_OUTPUTS, Model
from fusecli.fusion.outputs import blame_features
from fusecli.rows.feature import Feature
from fusecli.rows.padding import empty_row_error
from fusecli.rows.steps import Steps

_MOST_OUTPUTS_HELD = 1 << 20


def class_names(model: Model) -> np.ndarray:
    names = model.training.classes or map(str, range(len(model.weights.tensors["head.bias"])))
    return np.array([name.encode(errors="surrogateescape") for name in names])


def head_specs(model: Model, samples: int, dtype: DType, output: OutputOptions) -> list[TensorSpec]:
    if not (task := model.training.task):
        return []
    if task == "classification" and output.format is CsvResult:
        return [
            text_spec("prediction", samples, class_names(model).itemsize),
            TensorSpec("probability", dtype, (samples,), ("batch",)),
        ]
    bias = model.weights.tensors["head.bias"]
    shape = (samples,) if model.training.scalar_head else (samples, len(bias))
    if bias.itemsize == 8 and not output.dtype:  # it was trained on float64 targets, whose offset may need that
        dtype = F64
    return [TensorSpec(HEAD_OUTPUTS[task], dtype, shape, ("batch", "outputs"))]


def whole_samples(chunks: Sequence[slice], model: Model, frames: int | None) -> Sequence[slice]:
    """Chunks that cut no sample's frames apart, and whose outputs are few enough to hold."""
    if not model.training.task or not chunks:
        return chunks
    most = min(chunks[0].stop, _MOST_OUTPUTS_HELD // len(model.weights.tensors["head.bias"]))
    rows, rows_per_sample = chunks[-1].stop, frames or 1
    step = max(1, most // rows_per_sample) * rows_per_sample
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]


class ChunkHead:
    """Gathers what the blocks of one chunk give. The last to finish writes the outputs."""

    def __init__(
        self,
        model: Model,
        specs: Sequence[TensorSpec],
        features: Sequence[Feature],
        chunk: slice,
        each: Sequence[Steps],
        fused: Steps,
    ) -> None:
        self._model, self._specs, self._chunk, self._name = model, specs, chunk, features[model.query].name
        self._frames, self._blame = features[0].frames or 1, blame_features(features, chunk, each)
        self._counts = fused.each_count.reshape(-1, self._frames).sum(1)
        self._parts: dict[int, tuple[slice, np.ndarray]] = {}
        self._lock, self.blocks = threading.Lock(), 0

    def refuse_empty_samples(self) -> None:
        if not self._counts.all():
            sample = self._chunk.start // self._frames + self._counts.argmin()
            raise empty_row_error(sample, f"token in {self._name} for the head")

    def add(self, block: int, rows: slice, fused: Tokens, worker: Worker) -> None:
        """The head is linear, so it can take each block's sums before they are added up."""
        sums = worker.ops.store(worker.ops.sum_steps(fused), F64) @ self._model.weights.tensors["head.weight"].T
        with self._lock:
            self._parts[block] = rows, sums
            if len(self._parts) < self.blocks:
                return
        totals = np.zeros((self._chunk.stop - self._chunk.start, sums.shape[1]))
        for _, (some, part) in sorted(self._parts.items()):  # in one order, whichever thread was first
            totals[some.start - self._chunk.start : some.stop - self._chunk.start] += part
        means = totals.reshape(len(self._counts), self._frames, -1).sum(1) / np.maximum(self._counts, 1)[:, None]
        self._write(means + self._model.weights.tensors["head.bias"], worker)

    def _write(self, outputs: np.ndarray, worker: Worker) -> None:
        first_sample, spec = self._chunk.start // self._frames, self._specs[-1]
        if self._specs[0].is_text:
            names = class_names(self._model)
            worker.writer.write(self._specs[0].name, first_sample * names.itemsize, as_bytes(names[outputs.argmax(1)]))
            outputs = 1 / np.exp(outputs - outputs.max(1, keepdims=True)).sum(1)
        stored = worker.checked(
            spec, worker.ops.load(outputs, F64, F64), lambda sample: self._blame(sample * self._frames)
        )
        worker.writer.write(spec.name, first_sample * math.prod(spec.shape[1:]), stored)
