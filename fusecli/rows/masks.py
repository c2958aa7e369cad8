"""Deciding which masks apply to which features.

A feature takes the masks that flags give it by name, or else those that flags give without a name. Beside them it
takes its automatic ones: those with its name in front, or else the plain `attention_mask` and `lengths`.
"""

from collections.abc import Sequence

from fusecli.base.errors import Choice, InputError
from fusecli.base.text import listed
from fusecli.rows.binding import bind, misfit_error
from fusecli.rows.catalog import Catalog, Entry, PerFeature
from fusecli.rows.feature import Feature
from fusecli.rows.ids import Alignment
from fusecli.rows.layouts import axes_of, lengths_on
from fusecli.rows.mask_flags import MaskFlag
from fusecli.rows.mask_names import AUTOMATIC, SEPARATORS
from fusecli.rows.padding import NO_STRIDE, BoundMask, MaskKind, Stride, as_stored, check_shared_time_axis


class MaskAssigner:
    """With `shared_time_axis` (scales of one sequence) a shared mask is for every feature; without, for exactly one."""

    def __init__(
        self,
        features: Sequence[Feature],
        catalog: Catalog,
        flags: Sequence[MaskFlag],
        strides: PerFeature[Stride],
        alignment: Alignment,
        shared_time_axis: bool,
    ) -> None:
        self._features, self._catalog, self._strides, self._alignment = features, catalog, strides, alignment
        self._flags, self._shared_time_axis = [flag for flag in flags if flag.kind != "offsets"], shared_time_axis
        self._packers = {feature.packing.entry for feature in features if feature.packing}
        self.accounted_for = {flag.mask for flag in flags if flag.mask} | self._packers
        self.accounted_for |= {feature.entry.whole for feature in features}
        self.settled: set[Feature] = set()  # those whose padding a flag has described

    def add_named(self) -> None:
        for flag in (flag for flag in self._flags if flag.feature):
            owners = [feature for feature in self._features if flag.is_for(feature.entry)]
            if not owners and sum(other.mask is flag.mask and other.kind == flag.kind for other in self._flags) == 1:
                raise InputError(
                    f"--{flag.kind} is given for {flag.feature and flag.feature.name}, "
                    f"but the features are {listed(feature.name for feature in self._features)}",
                    "Name one of those, or choose it with --features.",
                )
            for feature in owners:
                self._add_flag(feature, flag)
        others = [feature for feature in self._features if feature not in self.settled]
        for flag in (flag for flag in self._flags if not flag.feature and flag.mask not in self._packers):
            takers = self._takers(flag.mask, flag.kind, others, self._features, others) if flag.mask else others
            for feature in takers:
                self._add_flag(feature, flag)

    def _add_flag(self, feature: Feature, flag: MaskFlag) -> None:
        self.settled.add(feature)
        if flag.mask:
            self._add(feature, flag.mask, flag.kind, flag.pad_value)
        elif flag.kind == "pad-value":
            value, entry = as_stored(flag.pad_value, feature.reader.dtype), feature.entry
            own = BoundMask(entry.whole.name, flag.kind, entry.tensor, feature.reader, pad_value=value)
            feature.masks.append(own._replace(order=feature.order))
        else:
            feature.is_unpadded = True

    def add_automatic(self) -> None:
        remaining = [feature for feature in self._features if not feature.is_unpadded and not self._add_own(feature)]
        for origin in dict.fromkeys(feature.entry.origin for feature in self._features):
            family = [
                feature for feature in self._features if feature.entry.origin == origin and not feature.is_unpadded
            ]
            for name, kind in AUTOMATIC.items():
                if (entry := self._automatic(origin, name)) and entry not in self._packers:
                    self._add_shared(entry, kind, [f for f in remaining if f.entry.origin == origin], family)

    def _add_own(self, feature: Feature) -> bool:
        """Whether it has automatic masks with its name in front."""
        has_own = False
        for name, kind in AUTOMATIC.items():
            for separator in SEPARATORS:
                if entry := self._automatic(feature.entry.origin, feature.entry.whole.own_name + separator + name):
                    has_own = True
                    if not self._named_as(entry) and (feature not in self.settled or self._bind(feature, entry, kind)):
                        self._add(feature, entry, kind)
        return has_own

    def _automatic(self, origin: int, name: str) -> Entry | None:
        entry = self._catalog.beside(origin, name)
        if not entry or not self._catalog.may_be_mask(entry):
            return None
        self.accounted_for.add(entry)
        return entry

    def _named_as(self, entry: Entry) -> list[MaskKind]:
        return [flag.kind for flag in self._flags if flag.mask is entry]

    def _add_shared(self, entry: Entry, kind: MaskKind, open_to_it: list[Feature], family: list[Feature]) -> None:
        meanings = self._named_as(entry)
        kind = min(meanings, default=kind)
        if not open_to_it or (meanings and not self._shared_time_axis):
            return  # a flag has said whose it is
        fitting = [feature for feature in open_to_it if self._bind(feature, entry, kind)]
        # Pooled features have no steps to mask, and a flag has described the padding of the settled ones.
        in_need = [feature for feature in open_to_it if feature.has_steps and feature not in self.settled]
        if meanings:
            takers = fitting
        elif fitting or in_need:
            takers = self._takers(entry, kind, open_to_it, family, in_need)
        else:
            takers = []
        for feature in takers:
            self._add(feature, entry, kind)

    def _takers(
        self, entry: Entry, kind: MaskKind, open_to_it: list[Feature], family: Sequence[Feature], in_need: list[Feature]
    ) -> list[Feature]:
        """Which features a mask without a feature's name is for."""
        if self._shared_time_axis:
            has_steps = any(feature.has_steps for feature in open_to_it)
            needy = {feature for feature in in_need if feature.has_steps or not has_steps}
            takers = [f for f in open_to_it if f in needy or (f.has_steps == has_steps and self._bind(f, entry, kind))]
            if kind == "lengths":
                self._check_lengths(entry, [feature for feature in takers if feature in needy], family)
            return takers
        fitting = [feature for feature in family if self._bind(feature, entry, kind)]
        if not fitting:
            raise misfit_error(entry, kind, in_need or open_to_it or family)
        takers = [feature for feature in fitting if feature in open_to_it]
        if takers and len({feature.entry.whole for feature in fitting}) > 1:
            raise _whose_error(entry, kind, fitting, takers)
        return takers

    def _check_lengths(self, entry: Entry, takers: Sequence[Feature], family: Sequence[Feature]) -> None:
        """The longest scale sets the time that lengths count in, even if it has its own mask or isn't chosen."""
        scales = {f.entry.whole.name: (f.reader.steps, self._stride(f.entry)) for f in takers if f.reader.steps}
        if not scales or (mask := self._bind(takers[0], entry, "lengths")) is None or mask.in_shares:
            return
        others = {feature.entry.whole: feature.reader.steps for feature in family if feature.reader.steps}
        if not self._named_as(entry):
            others |= self._passed_over(takers[0])
        longest = max(others, key=others.__getitem__)
        check_shared_time_axis(entry.name, scales | {longest.name: (others[longest], self._stride(longest))})

    def _passed_over(self, like: Feature) -> dict[Entry, int]:
        """The steps of the input's other scales."""
        found = {}
        for entry in self._catalog.entries:
            shape, is_other = entry.tensor.shape, entry.origin == like.entry.origin and entry not in self.accounted_for
            is_scale = is_other and entry.tensor.dtype.kind == "float" and len(shape) == 3
            axes = axes_of(like.layout, shape) if is_scale else None
            if axes and lengths_on("B", axes, shape) == (like.reader.rows,):
                found[entry] = max(lengths_on("T", axes, shape), default=0)
        return found

    def _stride(self, entry: Entry) -> Stride:
        return self._strides.of(entry) or NO_STRIDE

    def _bind(self, feature: Feature, entry: Entry, kind: MaskKind) -> BoundMask | None:
        is_elsewhere = entry.origin != feature.entry.origin and bool(self._alignment.orders)
        rows = self._alignment.stored_rows.get(entry.origin) if is_elsewhere else None
        mask = bind(feature, entry, kind, self._stride(feature.entry), rows)
        return mask and mask._replace(order=self._alignment.order_of(entry.origin, feature.frames))

    def _add(self, feature: Feature, entry: Entry, kind: MaskKind, pad_value: float = 0) -> None:
        is_packing = feature.packing and feature.packing.entry is entry
        if is_packing or any(mask.tensor is entry.tensor and kind != "pad-value" for mask in feature.masks):
            return
        if not (mask := self._bind(feature, entry, kind)):
            raise misfit_error(entry, kind, [feature])
        feature.masks.append(mask._replace(pad_value=pad_value, is_for_all=feature.is_alone))

    def refuse_idle_strides(self) -> None:
        strided = [feature for feature in self._features if feature.masks or feature.packing]
        used = {self._stride(feature.entry) for feature in strided}
        for stride in {self._strides.shared, *self._strides.own.values()} - {None}:
            if stride not in used and not (strided and stride == self._strides.shared):
                names = [entry.name for entry, own in self._strides.own.items() if own == stride]
                raise InputError(
                    f"--mask-stride {stride} is given for {listed(names or [f.name for f in self._features])}, "
                    "but no mask applies there",
                    "Name one with --mask or --lengths, or drop the flag.",
                )


def _whose_error(entry: Entry, kind: MaskKind, fitting: Sequence[Feature], takers: Sequence[Feature]) -> InputError:
    names = list(dict.fromkeys(feature.entry.whole.name for feature in takers))
    if kind == "pad-value":
        choices = [Choice(("--mask", f"{name}=none"), f"{name} has no padding") for name in names]
    else:
        choices = [Choice((f"--{kind}", f"{name}={entry.name}"), f"it is for {name}") for name in names[:4]]
        if len(names) > 1:
            flags = [word for name in names for word in (f"--{kind}", f"{name}={entry.name}")]
            choices.append(Choice(flags if len(names) <= 4 else (f"--{kind}", f"*={entry.name}"), "it is for each"))
    return InputError(
        f"{entry.name} could be for any of {listed(feature.name for feature in fitting)}",
        "--no-mask leaves it unused.",
        choices=choices,
    )
