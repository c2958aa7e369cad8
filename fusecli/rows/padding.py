"""What masks and lengths mean: from their values to the real steps of rows."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from fusecli.base.dtypes import BF16, F16, F32, DType
from fusecli.base.errors import Choice, InputError, UsageError
from fusecli.base.minifloats import decode, encode
from fusecli.base.slicing import cut, cut_by_cost, indices_of, starts_of
from fusecli.base.text import listed
from fusecli.files.tensors import Tensor
from fusecli.rows.readers import GridReader, RowReader
from fusecli.rows.steps import ABSENT, PerRow, RowIndices, Steps, as_array, leading_steps, marked_steps

MaskKind = Literal["mask", "padding-mask", "lengths", "offsets", "pad-value"]
MASK_TILE = 1 << 19  # mask elements read at once
Convert = Callable[[np.ndarray], np.ndarray]  # from (steps, width) to (steps,)
WIDEST_PLAIN_STRIDE = 99  # a wider one is a convolution's, whose window matters


class Stride(NamedTuple):
    """A feature's step i is made of the `window` samples from sample i * `every` on."""

    every: int = 1
    window: int = 1

    def __str__(self) -> str:
        return f"{self.every}:{self.window}" if self.window > 1 or self.every > WIDEST_PLAIN_STRIDE else str(self.every)

    def steps(self, samples: PerRow) -> PerRow:
        steps = (samples - self.window) // self.every + 1
        return max(0, steps) if isinstance(steps, int) else np.maximum(steps, 0)


NO_STRIDE, WAV2VEC2 = Stride(), Stride(320, 400)


def parse_stride(text: str) -> Stride:
    numbers = re.fullmatch(r"([1-9][0-9]{0,5})(?::([1-9][0-9]{0,5}))?", text)
    if not numbers:
        raise UsageError(f"--mask-stride can't be '{text}'", "Give N, or N:W with a window W, from 1 to 999999.")
    if int(numbers[1]) > WIDEST_PLAIN_STRIDE and not numbers[2]:
        raise UsageError(
            f"--mask-stride {text} is so wide that a convolution's window would change the number of steps",
            f"State it as N:W: '{WAV2VEC2}' for wav2vec2 and HuBERT, or '{text}:1' for every {text}th sample.",
        )
    return Stride(int(numbers[1]), int(numbers[2] or 1))


def stride_choices(name: str | None, samples: int, steps: int) -> list[Choice]:
    """The stride that makes `steps` of `samples`: wav2vec2's if that fits, and else the smallest."""
    smallest = Stride(-(-samples // max(1, steps)))
    for stride, condition in (
        (WAV2VEC2, "the steps are wav2vec2's or HuBERT's frames of those samples"),
        (smallest, f"a step stands for {smallest.every} of those, as in x[:, ::{smallest.every}]"),
    ):
        if samples > steps > 0 and stride.steps(samples) == steps:
            return [Choice(("--mask-stride", f"{name}={stride}" if name else str(stride)), condition, certain=True)]
    return []


def squeezed(shape: Sequence[int], wanted: Sequence[int]) -> tuple[int, ...]:
    """`shape` without axes of 1 that were added for broadcasting, as in (batch, 1, 1, time)."""
    axes = list(shape)
    while len(axes) > len(wanted) and 1 in axes:
        del axes[len(axes) - 1 - axes[::-1].index(1)]
    return tuple(axes)


def are_shares(lengths: np.ndarray) -> bool:
    """SpeechBrain gives lengths as shares of the longest."""
    return lengths.dtype.kind == "f" and bool((lengths <= 1).all())


class BoundMask(NamedTuple):
    """A tensor that says which steps of one feature are real."""

    name: str
    kind: MaskKind
    tensor: Tensor
    reader: RowReader
    stride: Stride = NO_STRIDE
    pad_value: float = 0
    in_shares: bool = False
    order: np.ndarray | None = None  # for each row of the job, the stored one
    is_for_all: bool = False  # so a flag needn't name its feature

    def read(self, rows: RowIndices, convert: Convert) -> tuple[np.ndarray, np.ndarray]:
        """Something for every stored step of some of the job's rows, and each row's number of them."""
        steps = self.reader.all_steps(in_order(rows, self.order))
        if not steps.total:
            return convert(np.ones((0, 1))), steps.each_count
        return self._read_in_tiles(steps, convert), steps.each_count

    def _read_in_tiles(self, steps: Steps, convert: Convert) -> np.ndarray:
        """A feature that is its own mask is as large as ever, so only what `convert` makes of it is held whole."""
        reader, most_steps = self.reader, MASK_TILE // self.reader.width

        def of(some: Steps) -> np.ndarray:
            stored = reader.read(some).reshape(-1, reader.width)
            return convert(stored if self.kind == "pad-value" else decode(stored, reader.dtype))

        if steps.total <= most_steps:
            return of(steps)
        is_time_first = isinstance(reader, GridReader) and reader.is_time_first and isinstance(steps.counts, int)
        if steps.rows == 1 or is_time_first:
            spans = (steps.between(span.start, span.stop) for span in cut(steps.longest, most_steps // steps.rows))
            return np.concatenate([of(some).reshape(steps.rows, -1) for some in spans], 1).ravel()
        parts = map(steps.of_rows, cut_by_cost(steps.rows, steps.counts, most_steps))
        return np.concatenate([self._read_in_tiles(some, convert) for some in parts])

    def real(self, rows: RowIndices, stored: Steps, owner: str) -> np.ndarray:
        """Whether each of `stored`, which are all the stored steps of the feature `owner`, is real."""
        return self.for_each_step(
            rows, stored, owner, self._has_other_values if self.kind == "pad-value" else self._is_real
        )

    def for_each_step(self, rows: RowIndices, stored: Steps, owner: str, convert: Convert) -> np.ndarray:
        values, samples = self.read(rows, convert)
        wanted, present = stored.each_count, as_array(stored.stored_rows) != ABSENT
        if (wrong := (self.stride.steps(samples) != wanted) & present).any():
            row = int(wrong.argmax())
            choices = self._stride_choices(owner, samples[row], wanted[row])
            if samples[row] > wanted[row]:
                choices.append(Choice(("--no-mask",), f"the padding was cut off {owner} already"))
            raise InputError(
                f"row {rows[row]} has {samples[row]} entries in {self.name}, and {wanted[row]} steps in {owner}",
                f"{'Otherwise save' if choices else 'Save'} the two with the same lengths.",
                choices=choices,
            )
        if self.stride == NO_STRIDE and len(values) == stored.total:
            return values
        firsts = indices_of(starts_of(samples), wanted, self.stride.every)
        return values[firsts] & values[firsts + self.stride.window - 1]

    def _has_other_values(self, stored: np.ndarray) -> np.ndarray:
        """Most steps are settled by their first unit, and most of the rest by repeating its bits."""

        def is_other(some: np.ndarray) -> np.ndarray:
            values = decode(some, self.reader.dtype)
            return ~np.isnan(values) if np.isnan(self.pad_value) else values != self.pad_value

        is_real = is_other(stored[:, 0])
        if self.reader.width > 1 and (doubtful := np.flatnonzero(~is_real)).size:
            bits = stored[doubtful].view(f"u{stored.itemsize}")
            if bits.min() != bits.max():
                mixed = doubtful[(bits != bits[:, :1]).any(1)]
                is_real[mixed] = is_other(stored[mixed]).any(1)
        return is_real

    def _is_real(self, values: np.ndarray) -> np.ndarray:
        if values.dtype.kind == "f" and np.isnan(values).any():
            raise InputError(f"the mask {self.name} holds NaN", "Make the mask again, from zeros and ones.")
        if self.kind == "padding-mask":
            return values[:, 0] == 0
        if values.dtype.kind in "fi" and values.size and values.min() < 0:
            raise InputError(
                f"{self.name} holds {values.min():g}, so it is an additive mask",
                choices=[Choice(("--padding-mask", self.name), "zero is real, as in such masks", certain=True)],
            )
        return values[:, 0] != 0

    def counts(self, rows: RowIndices, stored: Steps, owner: str) -> np.ndarray:
        """For lengths: each row's number of real steps."""
        found, present = self.read(rows, lambda values: values[:, 0].astype("f8"))
        lengths, most = np.zeros(len(rows)), stored.each_count
        lengths[present > 0] = found
        lengths[as_array(stored.stored_rows) == ABSENT] = 0
        if self.in_shares:
            lengths = np.rint(lengths * most)
        is_whole = (lengths >= 0) & (lengths < 2**62) & (lengths == np.floor(lengths))
        counts = np.asarray((NO_STRIDE if self.in_shares else self.stride).steps((lengths * is_whole).astype("i8")))
        if (wrong := ~is_whole | (counts > most)).any():
            row = int(wrong.argmax())
            raise InputError(
                f"{self.name} gives row {rows[row]} the length {lengths[row]:.15g}, "
                f"not a whole number from 0 to {most[row] * self.stride.every + self.stride.window - 1}",
                "If the lengths count steps before striding, give their --mask-stride. Check --layout too.",
                choices=self._stride_choices(owner, lengths.max(), most[row]) if is_whole.all() else (),
            )
        return counts

    def _stride_choices(self, owner: str, samples: float, steps: float) -> list[Choice]:
        return stride_choices(None if self.is_for_all else owner, int(samples), int(steps))


def in_order(rows: RowIndices, order: np.ndarray | None) -> RowIndices:
    """The stored rows behind some rows of a job."""
    return rows if order is None else order[as_array(rows)]


def real_steps(rows: RowIndices, stored: Steps, masks: Sequence[BoundMask], owner: str) -> Steps:
    """Those of a feature's `stored` steps that are real in all its masks."""
    steps = stored
    if marks := [mask.real(rows, stored, owner) for mask in masks if mask.kind != "lengths"]:
        real = marks[0] if len(marks) == 1 else np.logical_and.reduce(marks)
        steps = marked_steps(stored.stored_rows, real, stored.each_count)
    for counts in (mask.counts(rows, stored, owner) for mask in masks if mask.kind == "lengths"):
        is_first = steps is stored
        steps = leading_steps(stored.stored_rows, counts) if is_first else steps.between(0, steps.count_before(counts))
    return steps


def as_stored(value: float, dtype: DType) -> float:
    """`value` as a tensor of `dtype` would hold it."""
    with np.errstate(over="ignore"):
        return float(decode(encode(np.array([value]), dtype), dtype)[0]) if dtype in (F32, F16, BF16) else value


def check_shared_time_axis(name: str, scales: Mapping[str, tuple[int, Stride]]) -> None:
    """Lengths that scales share must count the steps of all. `scales` has each one's steps and stride."""
    steps_by_stride = {stride: steps for steps, stride in scales.values()}
    uneven = any(steps_by_stride[stride] != steps for steps, stride in scales.values())
    # Strided scales must cover about the same time; encoders may gain or lose a step at the end.
    spans = [((steps - 1) * every, (steps + 1) * every + window - 1) for steps, (every, window) in scales.values()]
    if uneven or (spans and max(least for least, _ in spans) >= min(most for _, most in spans)):
        described = listed(
            f"{scale} has {steps} steps" + (f" at stride {stride}" if stride != NO_STRIDE else "")
            for scale, (steps, stride) in scales.items()
        )
        longest = max(steps for steps, _ in scales.values())
        unstrided = [(scale, steps) for scale, (steps, stride) in scales.items() if stride == NO_STRIDE]
        raise InputError(
            f"the lengths in {name} can't count the steps of every scale: {described}",
            "A scale made by x[:, ::N] needs its --mask-stride. Otherwise give each scale its own --lengths.",
            choices=[choice for scale, steps in unstrided for choice in stride_choices(scale, longest, steps)][:1],
        )


def empty_row_error(row: object, lack: str) -> InputError:
    zeros = Choice(("--empty-rows", "zero"), "such rows should give zeros")
    return InputError(f"row {row} has no real {lack}", "Otherwise check the mask.", choices=[zeros])
