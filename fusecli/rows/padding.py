"""Which steps are real: what masks and lengths mean, and where each row's real steps lie."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, reduce
from typing import Literal

import numpy as np

from fusecli.backends.base import Mask
from fusecli.base.errors import InputError
from fusecli.base.text import listed

MaskKind = Literal["mask", "padding-mask", "lengths"]


def squeezed(shape: Sequence[int], wanted: Sequence[int]) -> tuple[int, ...]:
    """`shape` without axes of 1 that were added for broadcasting, as in (batch, 1, 1, time)."""
    axes = list(shape)
    while len(axes) > len(wanted) and 1 in axes[1:]:
        del axes[len(axes) - 1 - axes[::-1].index(1)]
    return tuple(axes)


def real_from_mask(values: np.ndarray, kind: MaskKind, name: str) -> Mask:
    if values.dtype.kind == "f" and np.isnan(values).any():
        raise InputError(f"the mask {name} holds NaN", "Make the mask again, from zeros and ones.")
    if kind == "padding-mask":
        return values == 0
    if values.dtype.kind in "fi" and values.size and values.min() < 0:
        raise InputError(
            f"{name} holds {values.min():g}, so it is an additive mask, in which zero is real",
            f"Give it as --padding-mask {name}.",
        )
    return values != 0


def real_from_lengths(
    lengths: np.ndarray, name: str, total: int, steps: slice, stride: int = 1, first_row: int = 0
) -> Mask:
    """(rows,) -> (rows, steps), for a feature of `total` steps that took every `stride`th one."""
    counts = lengths.astype("f8")
    if (wrong := ~((counts >= 0) & (counts <= total * stride) & (counts == np.floor(counts)))).any():
        row = int(wrong.argmax())
        raise InputError(
            f"{name} gives row {first_row + row} the length {lengths[row]}, "
            f"not a whole number from 0 to {total * stride}",
            "If the lengths count steps before striding, add --mask-stride N; if the time axis is first, "
            "--layout time-first.",
        )
    return np.arange(steps.start, steps.stop) < np.ceil(counts / stride).astype("i8")[:, None]


def check_one_clock(name: str, scales: Mapping[str, tuple[int, int]]) -> None:
    """Lengths that scales share must count the steps of all. `scales` has each one's steps and stride."""
    steps_by_stride = {stride: steps for steps, stride in scales.values()}
    uneven = any(steps_by_stride[stride] != steps for steps, stride in scales.values())
    # Strided scales must cover about the same time; encoders may gain or lose a step at the end.
    spans = [((steps - 1) * stride, (steps + 1) * stride) for steps, stride in scales.values()]
    if uneven or (spans and max(least for least, _ in spans) >= min(most for _, most in spans)):
        described = listed(
            f"{scale} has {steps} steps" + f" at stride {stride}" * (stride > 1)
            for scale, (steps, stride) in scales.items()
        )
        raise InputError(
            f"the lengths in {name} can't count the steps of every scale: {described}",
            "For a scale made by x[:, ::N] add --mask-stride SCALE=N; or give --lengths SCALE=NAME, or --no-mask.",
        )


def empty_row_error(row: object, lack: str) -> InputError:
    return InputError(
        f"row {row} has no real {lack}", "Check the mask, or add --empty-rows zero to give such rows zeros."
    )


class Padding:
    """The padding of a block of rows. The mask is read span by span, so a row may be of any length."""

    def __init__(self, read: Callable[[slice], Mask], spans: Sequence[slice], skip: int = 0) -> None:
        self._read, self._spans, self._skip = read, spans, skip
        self._only_span = read(spans[0]) if len(spans) == 1 else None
        count = reduce(np.add, (self._unskipped(span).sum(1) for span in spans))
        self.count: np.ndarray = np.maximum(count - skip, 0) if skip else count
        self.empty_row = None if self.count.all() else int(self.count.argmin())  # the first

    @classmethod
    def of(cls, real: Mask, skip: int = 0) -> "Padding":
        return cls(lambda _: real, [slice(0, real.shape[1])], skip)

    @cached_property
    def first(self) -> np.ndarray:
        """Each row's first real step; 0 if it has none."""
        first, to_skip = np.zeros_like(self.count), np.full_like(self.count, self._skip)
        for span in self._spans:
            real = self._unskipped(span)
            position = (real.cumsum(1) > to_skip[:, None] if self._skip else real).argmax(1)
            left = to_skip - real.sum(1)
            first, to_skip = np.where((to_skip >= 0) & (left < 0), span.start + position, first), left
        return first

    @cached_property
    def last(self) -> np.ndarray:
        last = np.zeros_like(self.count)
        for span in self._spans:
            real = self._unskipped(span)
            last = np.where(real.any(1), span.stop - 1 - real[:, ::-1].argmax(1), last)
        return last

    def _unskipped(self, steps: slice) -> Mask:
        return self._read(steps) if self._only_span is None else self._only_span[:, steps]

    def real(self, steps: slice) -> Mask:
        real = self._unskipped(steps)
        if self._skip:
            real = real & (np.arange(steps.start, steps.stop) >= self.first[:, None]) & (self.count > 0)[:, None]
        return real
