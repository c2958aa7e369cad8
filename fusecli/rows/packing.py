"""Packed features: all rows' steps in one tensor, which lengths or offsets cut into rows."""

from collections.abc import Iterator, Sequence

import numpy as np

from fusecli.base.errors import Choice, InputError
from fusecli.base.text import shape_text
from fusecli.files.tensors import Tensor
from fusecli.rows.catalog import Catalog, Entry
from fusecli.rows.feature import Packing
from fusecli.rows.mask_flags import MaskFlag
from fusecli.rows.mask_names import AUTOMATIC_OFFSETS, SEPARATORS, has_length_word
from fusecli.rows.padding import NO_STRIDE, MaskKind, Stride

_AUTOMATIC: tuple[tuple[str, MaskKind], ...] = (
    *((name, "offsets") for name in AUTOMATIC_OFFSETS),
    ("lengths", "lengths"),
)


class Packer:
    def __init__(self, catalog: Catalog, flags: Sequence[MaskFlag], no_mask: bool) -> None:
        self._catalog, self._no_mask = catalog, no_mask
        self._flags = [flag for flag in flags if flag.kind in ("lengths", "offsets")]

    def _candidates(self, feature: Entry) -> Iterator[tuple[Entry, MaskKind, bool]]:
        """The tensors that may pack a feature, best first, each with its kind and whether a flag names it."""
        own = [flag for flag in self._flags if flag.is_for(feature)]
        for flag in own or [flag for flag in self._flags if flag.feature is None]:
            if flag.mask:
                yield flag.mask, flag.kind, True
        for prefix in (*(feature.whole.own_name + separator for separator in SEPARATORS), ""):
            for name, kind in _AUTOMATIC:
                entry = self._catalog.beside(feature.origin, prefix + name)
                if entry and self._catalog.may_be_mask(entry):
                    yield entry, kind, False

    def find(self, feature: Entry, steps: int, stride: Stride, may_be_pooled: bool) -> Packing | None:
        """With `may_be_pooled`, the `steps` could be rows too, so lengths that are all 1 say nothing."""
        for entry, kind, _ in self._candidates(feature):
            offsets = _offsets(entry.tensor, kind, stride)
            if offsets is None or offsets[-1] != steps:
                continue
            if kind == "offsets" or not may_be_pooled or len(offsets) != steps + 1:
                return Packing(entry, kind, offsets)
        return None

    def refuse_misfits(self, feature: Entry, steps: int, stride: Stride, is_one_sample: bool, is_stated: bool) -> None:
        """For a feature that nothing packs: stop if something was meant to."""
        for entry, kind, is_named in self._candidates(feature):
            shape = entry.tensor.shape
            if kind == "lengths" and (shape == () or (shape == (1,) and is_stated)):
                continue  # the length of one sample
            if not is_one_sample and shape[:1] == (steps,) and not (is_named and kind == "offsets"):
                continue  # something about each pooled row
            if is_named or not (self._no_mask or len(shape) != 1):
                offsets_from(entry.tensor, entry.name, kind, stride, feature.name, steps)
        if not self._no_mask and not self._flags:
            self._refuse_unnamed(feature, steps, stride)

    def _refuse_unnamed(self, feature: Entry, steps: int, stride: Stride) -> None:
        for entry in self._catalog.entries:
            shape = entry.tensor.shape
            if entry.origin != feature.origin or len(shape) != 1 or not 1 < shape[0] < steps:
                continue
            kind: MaskKind = "lengths" if has_length_word(entry) else "offsets"
            is_possible = entry.tensor.dtype.kind == "integer" and self._catalog.may_be_mask(entry)
            if is_possible and (offsets := _offsets(entry.tensor, kind, stride)) is not None and offsets[-1] == steps:
                raise InputError(
                    f"{entry.name} {shape_text(shape)} would cut {feature.name}'s {steps} steps into rows",
                    choices=[
                        Choice((f"--{kind}", entry.name), f"{feature.name} is packed", certain=True),
                        Choice(("--no-mask",), "that is chance"),
                    ],
                )


def cuts_into_longer_rows(tensor: Tensor, steps: int) -> bool:
    """Whether it holds offsets for so many steps, with fewer rows than steps."""
    if len(tensor.shape) != 1 or tensor.shape[0] > steps:
        return False
    offsets = _offsets(tensor, "offsets", NO_STRIDE)
    return offsets is not None and bool(offsets[-1] == steps)


def _offsets(tensor: Tensor, kind: MaskKind, stride: Stride) -> np.ndarray | None:
    """The boundaries between rows that `tensor` gives, if it gives any."""
    if (numbers := _whole_numbers(tensor)) is None or _first_fault(numbers, kind) is not None:
        return None
    return numbers if kind == "offsets" else np.concatenate([[0], np.cumsum(stride.steps(numbers))])


def _whole_numbers(tensor: Tensor) -> np.ndarray | None:
    tensor = tensor.typed()
    if len(tensor.shape) != 1 or tensor.dtype.kind not in ("integer", "float"):
        return None
    values = tensor.values()
    return values.astype("i8") if ((values == np.floor(values)) & (abs(values.astype("f8")) < 2**40)).all() else None


def _first_fault(numbers: np.ndarray, kind: MaskKind) -> str | None:
    if kind == "offsets" and numbers[:1].tolist() != [0]:
        return "don't start at 0"
    if (wrong := (np.diff(numbers) if kind == "offsets" else numbers) < 0).any():
        return f"give row {wrong.argmax()} a negative length"
    return None


def offsets_from(tensor: Tensor, name: str, kind: MaskKind, stride: Stride, feature: str, steps: int) -> np.ndarray:
    """The boundaries that cut a feature's `steps` into rows; an error if the tensor gives no such."""
    numbers, offsets = _whole_numbers(tensor), _offsets(tensor, kind, stride)
    if numbers is None:
        fault = f"are {tensor.dtype.name} {shape_text(tensor.shape)}, not a list of whole numbers"
    elif offsets is None:
        fault = str(_first_fault(numbers, kind))
    elif offsets[-1] == steps:
        return offsets
    else:
        fault = f"{'end at' if kind == 'offsets' else 'add up to'} {offsets[-1]}"
    raise InputError(
        f"{feature} has {steps} steps to cut into rows, but the {kind} in {name} {fault}",
        "Offsets run from 0 to the number of steps, and lengths add up to it: check that both are from one run. "
        f"If {name} is about something else, give --no-mask and the --layout, TD for one sample.",
    )
