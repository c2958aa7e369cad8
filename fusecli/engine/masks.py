"""Deciding which masks apply to which features."""

from collections.abc import Sequence

from fusecli.engine.catalog import Catalog, Entry
from fusecli.engine.feature import BoundMask, Feature
from fusecli.engine.mask_names import (
    AUTOMATIC,
    has_mask_word,
    mask_shapes,
    named_masks,
    outline,
    owner,
    piece_of_automatic,
)
from fusecli.engine.options import Selection
from fusecli.engine.selection import per_feature
from fusecli.errors import InputError
from fusecli.names import listed, shape_text
from fusecli.ops.padding import MaskKind, check_one_clock


def attach_masks(features: list[Feature], catalog: Catalog, selection: Selection, one_clock: bool) -> list[Feature]:
    """With `one_clock` (scales of one sequence) a shared mask is for every feature; without, for exactly one."""
    if selection.no_mask or (len(catalog.entries) == len(features) and not selection.masks and not selection.strides):
        return features
    choice = _Choice(features, catalog, selection, one_clock)
    choice.add_named()
    unspoken_for = choice.uncovered()
    choice.add_automatic()
    choice.refuse_unknown(unspoken_for)
    choice.refuse_idle_strides()
    return [feature._replace(masks=tuple(choice.masks[feature.name])) for feature in features]


class _Choice:
    """Each stage covers only features that no earlier one has: named before automatic, own before shared."""

    def __init__(self, features: list[Feature], catalog: Catalog, selection: Selection, one_clock: bool) -> None:
        self.masks: dict[str, list[BoundMask]] = {feature.name: [] for feature in features}
        self._features, self._catalog, self._selection, self._one_clock = features, catalog, selection, one_clock
        self._strides = per_feature(selection.strides, catalog, "--mask-stride")
        self._named = named_masks(catalog, selection)
        self._considered = {entry for _, entry, _ in self._named} | {feature.entry for feature in features}

    def uncovered(self) -> list[Feature]:
        return [feature for feature in self._features if not self.masks[feature.name]]

    def add_named(self) -> None:
        by_entry = {feature.entry: feature for feature in self._features}
        for target, entry, kind in self._named:
            if target and target not in by_entry:
                raise InputError(
                    f"--{kind} is given for {target.name}, but the features are {listed(self.masks)}",
                    "Name one of those, or choose it with --features.",
                )
            if target:
                self._add(by_entry[target], entry, kind)
        uncovered = self.uncovered()
        for target, entry, kind in self._named:
            if not target:
                self._share(entry, kind, uncovered, self._features)

    def add_automatic(self) -> None:
        uncovered = {feature.name for feature in self.uncovered()}
        for feature in self._features:
            for name, kind in AUTOMATIC.items():
                for separator in "_.":
                    if entry := self._automatic(feature.entry.origin, feature.entry.own_name + separator + name):
                        self._considered.add(entry)
                        if feature.name in uncovered:
                            self._add(feature, entry, kind)
        remaining = self.uncovered()
        for origin in {feature.entry.origin for feature in self._features}:
            family = [feature for feature in self._features if feature.entry.origin == origin]
            for name, kind in AUTOMATIC.items():
                if entry := self._automatic(origin, name):
                    self._share_automatic(entry, kind, [f for f in remaining if f.entry.origin == origin], family)

    def _automatic(self, origin: int, name: str) -> Entry | None:
        entry = self._catalog.beside(origin, name)
        return entry if entry and self._catalog.may_be_mask(entry) else None

    def _share_automatic(self, entry: Entry, kind: MaskKind, uncovered: list[Feature], family: list[Feature]) -> None:
        self._considered.add(entry)
        fitting = [feature for feature in uncovered if self._bind(feature, entry, kind)]
        meanings = {meaning for _, named, meaning in self._named if named == entry}
        if meanings:  # a flag has said whose it is; other scales of the same shape share it, with the same meaning
            for feature in fitting if self._one_clock else []:
                self._add(feature, entry, min(meanings))
        elif fitting or any(len(feature.shape) > 2 for feature in uncovered):  # pooled features have no steps to mask
            self._share(entry, kind, uncovered, family)

    def _share(self, entry: Entry, kind: MaskKind, uncovered: list[Feature], family: list[Feature]) -> None:
        if self._one_clock:
            for feature in uncovered:
                self._add(feature, entry, kind)
            if kind == "lengths":
                # The longest scale sets the clock that lengths count by, even if it has a mask of its own.
                timed = [*uncovered, max(family, key=lambda feature: feature.view.steps)] if uncovered else []
                check_one_clock(entry.name, {f.name: (f.view.steps, self._stride(f)) for f in timed})
            return
        fitting = [feature for feature in family if self._bind(feature, entry, kind)]
        if not fitting:
            raise _misfit(entry, kind, uncovered or family)
        if not (open_to_it := [feature for feature in fitting if feature in uncovered]):
            return
        if len(fitting) > 1:
            raise InputError(
                f"{entry.name} could be for any of {listed(feature.name for feature in fitting)}",
                f"Say which, as in --{kind} {open_to_it[0].name}={entry.name} (repeatable), or use --no-mask.",
            )
        self._add(fitting[0], entry, kind)

    def _stride(self, feature: Feature) -> int:
        return self._strides(feature.entry) or 1

    def _add(self, feature: Feature, entry: Entry, kind: MaskKind) -> None:
        if not (mask := self._bind(feature, entry, kind)):
            raise _misfit(entry, kind, [feature])
        self.masks[feature.name].append(mask)

    def _bind(self, feature: Feature, entry: Entry, kind: MaskKind) -> BoundMask | None:
        """`entry` as a mask of `feature`, if its shape fits."""
        if entry.tensor.dtype.kind not in ("float", "integer"):
            raise InputError(
                f"{entry.name} is of type {entry.tensor.dtype.name}, which can't be read as padding",
                "Save it as a tensor of numbers, or use --no-mask.",
            )
        stride, view = self._stride(feature), feature.view._replace(tensor=entry.tensor, units=1)
        if kind == "lengths":
            fits = len(feature.shape) > 2 and _squeezed(entry.tensor.shape, _lengths_shape(feature)) == _lengths_shape(
                feature
            )
            return BoundMask(entry, kind, view._replace(steps=1), stride) if fits else None
        wanted = feature.mask_shape
        if feature.layout.startswith("channels") and len(entry.tensor.shape) == 2:
            wanted = feature.shape[:2]  # positions that are flattened already
        shape = _squeezed(entry.tensor.shape, wanted)
        if stride > 1 and len(shape) == len(wanted) == len(feature.shape) - 1 > 1:
            axis = 0 if feature.layout == "time-first" and not view.frames else len(shape) - 1
            view = view._replace(steps=shape[axis])
            shape = (*shape[:axis], -(-shape[axis] // stride), *shape[axis + 1 :])
        elif stride > 1:
            return None
        return BoundMask(entry, kind, view, stride) if shape == wanted else None

    def refuse_unknown(self, unspoken_for: list[Feature]) -> None:
        """Libraries disagree on what True means, so a mask that wasn't asked for is neither used nor ignored."""
        for entry in self._catalog.entries:
            if unspoken_for and (whole := piece_of_automatic(entry)) and entry not in self._considered:
                raise InputError(
                    f"{whole} is saved as a list of pieces ({entry.name} and so on), which can't be read as padding",
                    "Save it as one tensor; for a list with a mask for each scale, give --mask FEATURE=NAME; "
                    "or use --no-mask.",
                )
            is_lengths = entry.own_name.rpartition(".")[2] == "lengths"
            if entry in self._considered or not (
                self._catalog.may_be_mask(entry) and (is_lengths or has_mask_word(entry))
            ):
                continue
            named_after = owner(entry, self._catalog)
            for feature in unspoken_for:
                wanted = (
                    [_lengths_shape(feature)] if is_lengths else mask_shapes(entry, feature.shape, feature.mask_shape)
                )
                if named_after in (None, feature.entry) and outline(entry.tensor.shape) in map(outline, wanted):
                    raise _unknown_meaning(entry, feature, is_lengths)

    def refuse_idle_strides(self) -> None:
        for target, stride in self._selection.strides:
            names = [self._catalog.one(target, "--mask-stride").name] if target else list(self.masks)
            if not any(self.masks.get(name) for name in names):
                raise InputError(
                    f"--mask-stride {stride} is given for {listed(names)}, but no mask applies there",
                    "Name one with --mask or --lengths, or drop the flag.",
                )


def _lengths_shape(feature: Feature) -> tuple[int, ...]:
    return feature.mask_shape[:2] if feature.view.frames else feature.shape[:1]


def _squeezed(shape: Sequence[int], wanted: Sequence[int]) -> tuple[int, ...]:
    """`shape` without axes of 1 that were added for broadcasting, as in (batch, 1, 1, time)."""
    axes = list(shape)
    while len(axes) > len(wanted) and 1 in axes[1:]:
        del axes[len(axes) - 1 - axes[::-1].index(1)]
    return tuple(axes)


def _misfit(entry: Entry, kind: MaskKind, features: Sequence[Feature]) -> InputError:
    needs = listed(
        f"{feature.name} needs {shape_text(_lengths_shape(feature) if kind == 'lengths' else feature.mask_shape)}"
        if len(feature.shape) > 2 or kind != "lengths"
        else f"{feature.name} has no steps"
        for feature in features
    )
    name, shape = features[0].name, entry.tensor.shape
    hint = f"If it is for x and {name} is x[:, ::N], add --mask-stride {name}=N."
    if kind != "lengths" and len(features[0].shape) > 2 and shape == _lengths_shape(features[0]):
        hint = f"If it counts each row's steps, give it as --lengths {entry.name}."
    elif kind == "lengths" and shape == features[0].mask_shape:
        hint = f"If it marks each step, give it as --mask {entry.name} or --padding-mask {entry.name}."
    elif len(shape) == 2 and shape[::-1] == features[0].mask_shape:
        hint = "A mask is stored like its feature, and --layout covers both: save it with its axes swapped."
    return InputError(
        f"the {'lengths' if kind == 'lengths' else 'mask'} {entry.name} is {shape_text(shape)}, but {needs}",
        f"{hint} Otherwise say whose it is with --{kind} FEATURE={entry.name}, or use --no-mask.",
    )


def _unknown_meaning(entry: Entry, feature: Feature, is_lengths: bool) -> InputError:
    how = f"--mask {entry.name} if nonzero is real, --padding-mask {entry.name} if nonzero is padding"
    how += ", --mask OTHER if another tensor marks the padding"
    return InputError(
        f"{entry.name} {shape_text(entry.tensor.shape)} may mark padding in {feature.name}, and its meaning is unknown",
        f"Give {f'--lengths {entry.name}' if is_lengths else how}, or --no-mask if there is no padding.",
    )
