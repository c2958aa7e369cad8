"""Deciding which masks apply to which features."""

from collections.abc import Sequence

from fusecli.base.errors import InputError
from fusecli.base.text import listed, shape_text
from fusecli.rows.catalog import Catalog, Entry
from fusecli.rows.feature import BoundMask, Feature, lay_out
from fusecli.rows.mask_names import AUTOMATIC, named_masks
from fusecli.rows.options import Selection
from fusecli.rows.padding import MaskKind, check_one_clock, squeezed
from fusecli.rows.selection import per_feature
from fusecli.rows.unknown_masks import refuse_unknown_masks


def attach_masks(features: list[Feature], catalog: Catalog, selection: Selection, one_clock: bool) -> list[Feature]:
    """With `one_clock` (scales of one sequence) a shared mask is for every feature; without, for exactly one."""
    if selection.no_mask or (len(catalog.entries) == len(features) and not selection.masks and not selection.strides):
        return features
    choice = _Choice(features, catalog, selection, one_clock)
    choice.add_named()
    settled = {name for name, masks in choice.masks.items() if masks}
    choice.add_automatic()
    masked = [feature._replace(masks=tuple(choice.masks[feature.name])) for feature in features]
    refuse_unknown_masks(catalog, masked, settled, choice.accounted_for)
    choice.refuse_idle_strides()
    return masked


class _Choice:
    """Each stage covers only features that no earlier one has: named before automatic, own before shared."""

    def __init__(self, features: list[Feature], catalog: Catalog, selection: Selection, one_clock: bool) -> None:
        self.masks: dict[str, list[BoundMask]] = {feature.name: [] for feature in features}
        self._features, self._catalog, self._selection, self._one_clock = features, catalog, selection, one_clock
        self._strides = per_feature(selection.strides, catalog, "--mask-stride")
        self._named = named_masks(catalog, selection)
        self.accounted_for = {entry for _, entry, _ in self._named} | {feature.entry for feature in features}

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
                        self.accounted_for.add(entry)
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
        self.accounted_for.add(entry)
        fitting = [feature for feature in uncovered if self._bind(feature, entry, kind)]
        meanings = {meaning for _, named, meaning in self._named if named == entry}
        if meanings:  # a flag has said whose it is; other scales of the same shape share it, with the same meaning
            for feature in fitting if self._one_clock else []:
                self._add(feature, entry, min(meanings))
        elif fitting or any(len(feature.shape) > 2 for feature in uncovered):  # pooled features have no steps to mask
            others = self._passed_over(family) if self._one_clock and kind == "lengths" else []
            self._share(entry, kind, uncovered, [*family, *others])

    def _passed_over(self, family: list[Feature]) -> list[Feature]:
        """The input's other scales, whose steps its lengths may be counting."""
        like = family[0]
        others = (e for e in self._catalog.entries if e.origin == like.entry.origin and e not in self.accounted_for)
        scales = (
            lay_out(e, like.layout) for e in others if e.tensor.dtype.kind == "float" and len(e.tensor.shape) == 3
        )
        return [scale for scale in scales if scale.shape[0] == like.shape[0]]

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
        return (_bind_lengths if kind == "lengths" else _bind_mask)(feature, entry, kind, self._stride(feature))

    def refuse_idle_strides(self) -> None:
        for target, stride in self._selection.strides:
            names = [self._catalog.one(target, "--mask-stride").name] if target else list(self.masks)
            if not any(self.masks.get(name) for name in names):
                raise InputError(
                    f"--mask-stride {stride} is given for {listed(names)}, but no mask applies there",
                    "Name one with --mask or --lengths, or drop the flag.",
                )


def _bind_lengths(feature: Feature, entry: Entry, kind: MaskKind, stride: int) -> BoundMask | None:
    if len(feature.shape) < 3 or squeezed(entry.tensor.shape, feature.lengths_shape) != feature.lengths_shape:
        return None
    return BoundMask(entry, kind, feature.view._replace(tensor=entry.tensor, steps=1, units=1), stride)


def _bind_mask(feature: Feature, entry: Entry, kind: MaskKind, stride: int) -> BoundMask | None:
    view, wanted = feature.view._replace(tensor=entry.tensor, units=1), feature.mask_shape
    if feature.layout.startswith("channels") and len(entry.tensor.shape) == 2:
        wanted = feature.shape[:2]  # positions that are flattened already
    shape = squeezed(entry.tensor.shape, wanted)
    if stride > 1:
        if not len(shape) == len(wanted) == len(feature.shape) - 1 > 1:  # a stride needs one axis of steps
            return None
        axis = 0 if feature.layout == "time-first" and not view.frames else len(shape) - 1
        view = view._replace(steps=shape[axis])
        shape = (*shape[:axis], -(-shape[axis] // stride), *shape[axis + 1 :])
    return BoundMask(entry, kind, view, stride) if shape == wanted else None


def _misfit(entry: Entry, kind: MaskKind, features: Sequence[Feature]) -> InputError:
    needs = listed(
        f"{feature.name} needs {shape_text(feature.lengths_shape if kind == 'lengths' else feature.mask_shape)}"
        if len(feature.shape) > 2 or kind != "lengths"
        else f"{feature.name} has no steps"
        for feature in features
    )
    name, shape = features[0].name, entry.tensor.shape
    hint = f"If it is for x and {name} is x[:, ::N], add --mask-stride {name}=N."
    if kind != "lengths" and len(features[0].shape) > 2 and shape == features[0].lengths_shape:
        hint = f"If it counts each row's steps, give it as --lengths {entry.name}."
    elif kind == "lengths" and shape == features[0].mask_shape:
        hint = f"If it marks each step, give it as --mask {entry.name} or --padding-mask {entry.name}."
    elif len(shape) == 2 and shape[::-1] == features[0].mask_shape:
        hint = "A mask is stored like its feature, and --layout covers both: save it with its axes swapped."
    return InputError(
        f"the {'lengths' if kind == 'lengths' else 'mask'} {entry.name} is {shape_text(shape)}, but {needs}",
        f"{hint} Otherwise say whose it is with --{kind} FEATURE={entry.name}, or use --no-mask.",
    )
