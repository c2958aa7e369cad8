"""Stopping on padding that the file shows, and that no flag or automatic name accounts for.

Libraries disagree on what True means and on what a length counts, so such a tensor can be neither used nor ignored.
"""

import re
from collections.abc import Collection, Sequence
from functools import cached_property

import numpy as np

from fusecli.base.errors import Choice, InputError
from fusecli.base.minifloats import decode
from fusecli.base.slicing import cut
from fusecli.base.text import shape_text
from fusecli.files.tensors import RaggedTensor, Tensor
from fusecli.rows.binding import polarity_choices, step_reader
from fusecli.rows.catalog import Catalog, Entry
from fusecli.rows.feature import Feature
from fusecli.rows.mask_names import (
    MaskShapes,
    has_automatic_name,
    has_length_word,
    has_mask_word,
    outline,
    words_of,
)
from fusecli.rows.padding import MASK_TILE, MaskKind

_REPEATS = 3  # of one token at a row's end, which text hardly ever has


def refuse_unknown_masks(
    catalog: Catalog,
    features: Sequence[Feature],
    settled: Collection[Feature],
    accounted_for: Collection[Entry],
    named: Collection[Entry],
) -> None:
    """`settled` are the features whose padding a flag has described, and `named` the tensors that other flags name."""
    exposed = [feature for feature in features if feature not in settled]
    unused = [entry for entry in catalog.entries if entry not in accounted_for and catalog.may_be_mask(entry)]
    if not exposed or not unused:
        return
    # Features of one shape, such as layers, need one look.
    unmasked = {
        (feature.entry.origin, feature.mask_shape, feature.entry.whole if len(features) < 100 else None): feature
        for feature in reversed(exposed)
        if feature.has_steps and not feature.masks and not feature.packing
    }
    suspects = _Suspects(catalog, features, exposed, list(unmasked.values())[::-1])
    for entry in unused:
        suspects.check_name(entry)
    for check in (suspects.check_lengths, suspects.check_zeros_and_ones, suspects.check_token_ids) if unmasked else ():
        for entry in (entry for entry in unused if entry not in named):
            check(entry)


class _Suspects:
    def __init__(
        self, catalog: Catalog, features: Sequence[Feature], exposed: Sequence[Feature], unmasked: Sequence[Feature]
    ) -> None:
        self._catalog, self._exposed, self._unmasked = catalog, exposed, unmasked
        self._chosen = {feature.entry.whole for feature in features}

    @cached_property
    def _shapes(self) -> MaskShapes:
        return MaskShapes(self._exposed)

    def check_name(self, entry: Entry) -> None:
        whole, _, index = entry.own_name.rpartition(".")
        if index.isdigit() and has_automatic_name(whole):
            raise InputError(
                f"{whole} is saved as a list of pieces ({entry.name} and so on), which can't be read as padding",
                "Save it as one tensor; for a list with a mask for each scale, give --mask FEATURE=NAME; "
                "or use --no-mask.",
            )
        if not has_mask_word(entry) or (not entry.tensor.shape and entry.tensor.dtype.kind != "object"):
            return
        fitting = self._shapes.fitting(entry) or [f for f in self._unmasked if _is_longer_mask(entry, f)]
        if not (fitting := self._owners(entry, fitting)):
            return
        feature = fitting[0]
        if len(outline(entry.tensor.shape)) > max(2, len(feature.mask_shape)):  # no flag could use it
            raise self._error(entry, feature, [], f"Otherwise save a mask of {shape_text(feature.mask_shape)} instead.")
        raise self._error(entry, feature, polarity_choices(entry, self._prefix(entry), _likely_kind(entry)))

    def check_lengths(self, entry: Entry) -> None:
        is_unnamed = entry.own_name in self._catalog.sources[entry.origin].unnamed
        if not (is_unnamed or has_length_word(entry)) or entry.tensor.dtype.kind not in ("integer", "float"):
            return
        fitting = [f for f in self._unmasked if outline(entry.tensor.shape) == outline(f.lengths_shape)]
        for feature in self._owners(entry, fitting):
            lengths = entry.tensor.values().ravel()
            stored = feature.reader.all_steps(range(feature.reader.rows)).each_count
            if np.array_equal(lengths, stored):
                continue
            if not is_unnamed or (lengths.min() >= 1 and lengths.max() == stored.max()):
                value = f"{owner.name}={entry.name}" if (owner := self._prefix(entry)) else entry.name
                is_certain = bool(lengths.max() in (1, stored.max()))
                counts = Choice(("--lengths", value), "it counts each row's steps or samples", is_certain)
                raise self._error(entry, feature, [counts])

    def check_zeros_and_ones(self, entry: Entry) -> None:
        if entry.last_name == "token_type_ids" or entry.tensor.dtype.kind not in ("integer", "float"):
            return
        fitting = [f for f in self._unmasked if f.reader.steps != 1 and self._has_mask_shape(entry, f)]
        if (fitting := self._owners(entry, fitting)) and _holds_zeros_and_ones(entry.tensor):
            raise self._error(entry, fitting[0], polarity_choices(entry, self._prefix(entry)))

    def check_token_ids(self, entry: Entry) -> None:
        if not entry.own_name.endswith("input_ids") or entry.tensor.dtype.kind != "integer":
            return
        for feature in self._owners(entry, [f for f in self._unmasked if self._has_mask_shape(entry, f)]):
            if found := _repeated_at_an_end(entry.tensor, feature):
                row, token = found
                raise InputError(
                    f"row {row} of {entry.name} begins or ends with the token {token} again and again, "
                    f"and no mask says what is padding in {feature.name}",
                    choices=[
                        Choice(("--pad-value", f"{entry.name}={token}"), f"{token} is the padding token", certain=True),
                        feature.no_padding_choice(),
                    ],
                )

    def _has_mask_shape(self, entry: Entry, feature: Feature) -> bool:
        is_list = isinstance(entry.tensor, RaggedTensor)
        if entry.origin != feature.entry.origin or (isinstance(feature.entry.tensor, RaggedTensor) and not is_list):
            return False
        return step_reader(feature, entry.tensor) is not None

    def _error(self, entry: Entry, feature: Feature, choices: list[Choice], hint: str = "") -> InputError:
        is_any_masked = len(self._chosen) > len({one.entry.whole for one in self._unmasked})
        none = feature.no_padding_choice() if is_any_masked else Choice(("--no-mask",), "there is no padding")
        if feature.masks:
            mask = feature.masks[0]
            none = Choice((f"--{mask.kind}", mask.name), f"{mask.name} alone marks the padding", certain=True)
            choices = [choice._replace(certain=False) for choice in choices]
        return InputError(
            f"{entry.name} {shape_text(entry.tensor.shape)} may mark padding in {feature.name}, "
            "and its meaning is unknown",
            hint,
            choices=[none, *choices] if feature.masks else [*choices, none],
        )

    def _prefix(self, entry: Entry) -> Entry | None:
        owner = _named_after(entry, self._catalog)
        return owner if owner in self._chosen else None

    def _owners(self, entry: Entry, fitting: list[Feature]) -> list[Feature]:
        owner = _named_after(entry, self._catalog) if fitting else None
        if owner and (owner in self._chosen or has_automatic_name(entry.own_name)):
            return [feature for feature in fitting if feature.entry.whole is owner]
        return fitting


def _named_after(entry: Entry, catalog: Catalog) -> Entry | None:
    """The tensor that `entry` is named after and could be for, as text_pad_mask is for text."""
    for separator in reversed(list(re.finditer(r"[_.]", entry.own_name))):
        found = catalog.beside(entry.origin, entry.own_name[: separator.start()])
        if found and found.tensor.dtype.kind == "float" and len(found.tensor.shape) > len(entry.tensor.shape):
            has_steps = len(found.tensor.shape) > 2 or not has_length_word(entry) or not entry.tensor.shape
            if has_steps and set(entry.tensor.shape) <= {1, *found.tensor.shape}:
                return found
    return None


def _is_longer_mask(entry: Entry, feature: Feature) -> bool:
    """Whether it could mark the samples that an encoder made the feature's steps from."""
    shape, steps = entry.tensor.shape, feature.reader.steps
    is_beside = entry.origin == feature.entry.origin and words_of(entry.own_name)[-1] == "mask"
    return is_beside and len(shape) == 2 and shape[0] == feature.reader.rows and steps is not None and shape[1] > steps


def _likely_kind(entry: Entry) -> MaskKind | None:
    words = words_of(entry.own_name)
    if words[-2:] == ("is", "pad") or words[-3:] == ("key", "padding", "mask"):
        return "padding-mask"
    return "mask" if words[-2:] == ("attention", "mask") else None


def _holds_zeros_and_ones(tensor: Tensor) -> bool:
    zeros = ones = 0
    for values in (decode(read(), tensor.dtype) for read in tensor.pieces(MASK_TILE)):
        more_zeros, more_ones = int(np.count_nonzero(values == 0)), int(np.count_nonzero(values == 1))
        if more_zeros + more_ones < values.size:
            return False
        zeros, ones = zeros + more_zeros, ones + more_ones
    return bool(zeros and ones)


def _repeated_at_an_end(ids: Tensor, feature: Feature) -> tuple[int, int] | None:
    """A row, and the token."""
    reader = step_reader(feature, ids)
    assert reader
    for some in cut(reader.rows, MASK_TILE // max(_REPEATS, int(reader.mean_steps))):
        steps = reader.all_steps(range(some.start, some.stop))
        rows = np.flatnonzero(steps.each_count >= _REPEATS)
        for first in (steps.each_count - _REPEATS, 0):
            stop = np.where(steps.each_count >= _REPEATS, first + _REPEATS, 0)
            outer = reader.read(steps.between(first, stop)).reshape(-1, _REPEATS)
            if (is_repeated := (outer == outer[:, :1]).all(1)).any():
                return some.start + int(rows[is_repeated.argmax()]), int(outer[is_repeated.argmax(), 0])
    return None


def refuse_masks_of_row_tensors(catalog: Catalog, accounted_for: Collection[Entry]) -> None:
    """With --row-per-tensor, the masks that lie beside the tensors can't be applied."""
    for entry in catalog.entries:
        is_mask = has_mask_word(entry) and entry.tensor.dtype.kind in ("integer", "float") and entry.tensor.shape
        if is_mask and entry not in accounted_for and _holds_zeros_and_ones(entry.tensor):
            raise InputError(
                f"{entry.name} may mark padding, but --row-per-tensor reads no masks of single tensors",
                "Otherwise save the tensors without their padding, or as one padded tensor with its mask.",
                choices=[Choice(("--no-mask",), "the tensors hold no padding")],
            )
