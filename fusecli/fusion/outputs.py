"""The tensors that a fusion writes, and writing a block's tokens to them."""

from collections.abc import Sequence
from typing import NamedTuple

from fusecli.backends.base import Array
from fusecli.engine.step_results import StepLayout
from fusecli.engine.worker import Blame, Worker, row_of_step
from fusecli.files.writer import TensorSpec
from fusecli.rows.feature import Feature
from fusecli.rows.steps import Steps


class Outputs(NamedTuple):
    layout: StepLayout
    fused: TensorSpec | None = None  # a table of predictions goes without
    companions: Sequence[TensorSpec] = ()
    attention: TensorSpec | None = None
    head: Sequence[TensorSpec] = ()

    @property
    def specs(self) -> list[TensorSpec]:
        return [spec for spec in (self.fused, *self.companions, self.attention, *self.head) if spec]

    def write_fused(self, rows: slice, steps: Steps, fused: Array, blame: Blame, worker: Worker) -> None:
        """`steps` are all real ones of these rows, or a stretch of those of one row."""
        if not self.fused:
            return
        width = fused.shape[-1]
        stored = worker.checked(self.fused, fused.reshape(-1, width), lambda index: blame(row_of_step(steps, index)))
        self.layout.write(self.fused.name, rows, steps, stored, worker.writer)
        self.layout.write_mask(self.companions, rows, steps, worker.writer)


def blame_features(features: Sequence[Feature], rows: slice, each: Sequence[Steps]) -> Blame:
    def blame(row: int) -> tuple[str, list[tuple[Feature, Steps]]]:
        suspects = [
            (feature, steps.of_rows(slice(row, row + 1))) for feature, steps in zip(features, each, strict=True)
        ]
        return features[0].row_label(rows.start + row), suspects

    return blame
