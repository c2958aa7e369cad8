"""Results that keep their rows' steps: padded with a mask, or packed with offsets."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from fusecli.base.dtypes import BOOL, I64, DType
from fusecli.files.results import OFFSETS, PACKED_AXIS
from fusecli.files.writer import TensorSpec, Writer
from fusecli.rows.feature import Feature
from fusecli.rows.steps import Steps

OUTPUT_MASK = "attention_mask"  # the automatic name, so that the next command uses it unasked


class StepLayout:
    """Where each step of a result goes. A row is as long as its longest feature, or as all of them `end_to_end`."""

    def __init__(
        self,
        features: Sequence[Feature],
        steps_axis: str,
        merging: bool,
        may_pack: bool = True,
        end_to_end: bool = False,
        keeps_steps: bool = True,
    ) -> None:
        """Without `keeps_steps`, each row has been pooled to one."""
        self._keeps_steps, self._has_steps = keeps_steps, keeps_steps and features[0].has_steps
        self._features, self._end_to_end, self._merging = features, end_to_end, merging
        first = features[0]
        self.rows, self.offsets = first.rows, None
        if may_pack and keeps_steps and not merging and all(feature.packing for feature in features):
            self.offsets = np.concatenate([[0], np.cumsum(self._row_lengths)])
            self.shape: tuple[int, ...] = (int(self.offsets[-1]),)
            self.axes: tuple[str, ...] = (PACKED_AXIS,)
            return
        self.shape, self.axes = (first.samples,), ("batch",)
        if first.frames is not None:
            self.shape, self.axes = (*self.shape, first.frames), (*self.axes, "time")
        if self._has_steps:
            self.shape, self.axes = (*self.shape, self.length), (*self.axes, steps_axis)

    @cached_property
    def _row_lengths(self) -> np.ndarray:
        each = [np.broadcast_to(f.stored_counts(range(self.rows)), self.rows) for f in self._features]
        return np.sum(each, 0) if self._end_to_end else np.max(each, 0)

    @cached_property
    def length(self) -> int:
        """Of a padded row."""
        if not self._has_steps:
            return 1
        steps = [feature.reader.steps for feature in self._features if feature.reader.steps is not None]
        if len(steps) < len(self._features):
            return int(self._row_lengths.max(initial=0))
        return sum(steps) if self._end_to_end else max(steps)

    def spec(self, name: str, dtype: DType, *last_axis: tuple[str, int]) -> TensorSpec:
        padded_axes = (len(self.shape) - 1,) if self._has_steps else ()
        shape, axes = (*self.shape, *(n for _, n in last_axis)), (*self.axes, *(axis for axis, _ in last_axis))
        return TensorSpec(name, dtype, shape, axes, padded_axes=padded_axes)

    def companions(self, has_padding: bool = False) -> list[TensorSpec]:
        """The mask and the offsets, where they are needed. A merge drops a mask that turns out not to be."""
        if not self._keeps_steps:
            return []
        features, specs = self._features, []
        is_filled_up = self.offsets is None and any(feature.reader.steps is None for feature in features)
        is_needed = has_padding or is_filled_up or any(feature.may_have_padding for feature in features)
        is_needed |= self._merging and features[0].is_one_sample and features[0].has_steps
        if is_needed or (self._merging and features[0].has_steps):
            specs.append(self.spec(OUTPUT_MASK, BOOL)._replace(is_optional=not is_needed))
        if self.offsets is not None:
            specs.append(TensorSpec(OFFSETS, I64, self.offsets.shape, ("boundaries",)))
        return specs

    def step_starts(self, rows: slice, steps: Steps) -> np.ndarray:
        """Of each run of some rows' steps, among all steps of the result."""
        row_starts = np.arange(rows.start, rows.stop) * self.length if self.offsets is None else self.offsets[rows]
        return row_starts[steps.row] + steps.start

    def write(
        self, name: str, rows: slice, steps: Steps, stored: np.ndarray, writer: Writer, fill_gaps: bool = True
    ) -> None:
        """`stored` is (steps, units). With `fill_gaps`, no other real step lies between these."""
        units = stored.shape[1]
        if self.offsets is None and steps.total == steps.rows * self.length:
            writer.write(name, rows.start * self.length * units, stored)
        else:
            writer.write_runs(name, self.step_starts(rows, steps) * units, steps.length, stored, fill_gaps)

    def write_mask(self, companions: Sequence[TensorSpec], rows: slice, steps: Steps, writer: Writer) -> None:
        if any(spec.name == OUTPUT_MASK for spec in companions):
            self.write(OUTPUT_MASK, rows, steps, np.ones((steps.total, 1), bool), writer)

    def columns(self) -> dict[str, np.ndarray]:
        """The tensors that are known before the work."""
        return {} if self.offsets is None else {OFFSETS: self.offsets}
