"""Choosing a job's features, and what their axes mean."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from fusecli.base import limits
from fusecli.base.errors import InputError
from fusecli.base.text import counted, listed, shape_text
from fusecli.files.source import check_tensor_count
from fusecli.files.tensors import RaggedTensor, tensor_of
from fusecli.rows import ambiguities
from fusecli.rows.catalog import Catalog, Entry, PerFeature
from fusecli.rows.feature import Feature
from fusecli.rows.layouts import NAMED_LAYOUTS, axes_of, layout_choice, lengths_on, split_layers, usual_layouts
from fusecli.rows.mask_flags import mask_flags
from fusecli.rows.mask_names import MaskShapes, has_automatic_name, has_mask_word
from fusecli.rows.options import Selection
from fusecli.rows.packing import Packer
from fusecli.rows.padding import NO_STRIDE
from fusecli.rows.readers import GridReader
from fusecli.rows.tensor_rows import stack_rows


class Needs(NamedTuple):
    """What an operation asks of its features."""

    ranks: Collection[int]  # of default features, as they are read
    shared_time_axis: bool  # they are scales of one sequence, so a mask without a feature is for all of them
    pools: bool = False  # a pooling was asked for, so a lone 2-D tensor is one sample's steps
    refuses_whole_output: bool = False
    confirms_4d: Callable[[Sequence[int]], bool] | None = None  # that a shape is (batch, time, tokens, width)


class Chooser:
    def __init__(self, catalog: Catalog, selection: Selection, needs: Needs) -> None:
        self._catalog, self._selection, self._needs = catalog, selection, needs
        self._layouts = PerFeature(selection.layouts, catalog, "--layout")
        self._floats = [entry for entry in catalog.entries if entry.tensor.dtype.kind in ("float", "unsupported")]
        if any("L" in layout for _, layout in selection.layouts):
            self._split_layers()
        self.flags = mask_flags(catalog, selection)
        self.strides = PerFeature(selection.strides, catalog, "--mask-stride")
        self._packer = Packer(catalog, self.flags, selection.no_mask)
        self._laid_out: dict[Entry, Feature | None] = {}
        self.row_tensors: dict[int, list[Entry]] = {}  # for each input, with --row-per-tensor

    def _split_layers(self) -> None:
        for entry in self._floats:
            axes = axes_of(self._layouts.of(entry), entry.tensor.shape)
            is_splittable = entry not in self._catalog.layers and not isinstance(entry.tensor, RaggedTensor)
            if axes and "L" in axes and is_splittable:
                check_tensor_count(entry.tensor.shape[axes.index("L")])
                self._catalog.add_layers(entry, split_layers(entry.tensor, axes))

    def choose(self, reserved: Collection[Entry]) -> list[Feature]:
        """`reserved` tensors, which other flags name, are never default features."""
        selection = self._selection
        eligible = self._eligible(reserved)
        entries = self._named(eligible) if selection.features else self._offered(eligible)
        if selection.row_per_tensor:
            return self._rows_of_tensors(entries)
        entries = self._with_layers(entries)
        if not selection.features:
            entries = self._defaults(entries)
        features = self._as_one_sample(entries) or [self._feature(entry) for entry in entries]
        ambiguities.check(features, eligible, self._catalog, selection, self._needs.refuses_whole_output)
        if not any(feature.has_steps and "B" in feature.axes for feature in features) or selection.masks:
            self._refuse_misfits(features)
        features = _pick_layers(features, selection.layers)
        if (width := sum([feature.width for feature in features])) > limits.WIDTH:
            raise InputError(
                f"the features are {width:,} units wide together, over the limit of {limits.WIDTH:,}",
                "Check --layout, or choose fewer with --features.",
            )
        if self._catalog.layers:
            _share_reads(features)
        return features

    def _eligible(self, reserved: Collection[Entry]) -> list[Entry]:
        """The floating-point tensors that are neither masks nor named by another flag."""
        masks = {flag.mask for flag in self.flags}
        floats = [entry for entry in self._floats if entry not in reserved and entry not in masks]
        floats = [entry for entry in floats if len(entry.tensor.shape) >= self._lowest_rank(entry) or _is_opaque(entry)]
        if suspects := [entry for entry in floats if has_automatic_name(entry.own_name) or has_mask_word(entry)]:
            shapes = MaskShapes(filter(None, map(self._lay_out, self._with_layers(floats))))
            masks = {entry for entry in suspects if has_automatic_name(entry.own_name) or shapes.fitting(entry)}
            return [entry for entry in floats if entry not in masks or self._result_name(entry) == entry.own_name]
        return floats

    def _lowest_rank(self, entry: Entry) -> int:
        are_rows = self._selection.row_per_tensor and (2 in self._needs.ranks or bool(self._selection.features))
        return 1 if are_rows or self._layouts.of(entry) == "D" else 2

    def _result_name(self, entry: Entry) -> str | None:
        return self._catalog.records[entry.origin].get("result")

    def _with_layers(self, entries: Sequence[Entry]) -> list[Entry]:
        layers = self._catalog.layers
        return list(dict.fromkeys(layer for entry in entries for layer in layers.get(entry, [entry])))

    def _named(self, eligible: Sequence[Entry]) -> list[Entry]:
        catalog, may_match = self._catalog, set(eligible)
        chosen: dict[Entry, None] = {}
        for name in catalog.split(self._selection.features):
            if catalog.named(name):
                if (entry := catalog.one(name, "--features")) in chosen:
                    raise InputError(f"--features names {entry.name} twice", "Name each tensor once.")
                chosen[entry] = None
                continue
            if not (matching := catalog.globbed(name)):
                raise catalog.unknown(name, "--features")
            if may_match.isdisjoint(entry.whole for entry in matching):
                raise InputError(
                    f"--features {name} matches only {listed(entry.name for entry in matching)}",
                    "A glob passes over masks, kept tensors, integers and vectors.",
                )
            chosen |= {entry: None for entry in matching if entry.whole in may_match}
        if not chosen:
            raise InputError("--features names nothing", "Give tensor names, separated by commas.")
        return list(chosen)

    def _offered(self, eligible: Sequence[Entry]) -> list[Entry]:
        inputs = self._catalog.inputs
        offered = [e for e in eligible if e.origin < inputs and self._result_name(e) in (None, e.own_name)]
        if not offered:
            raise ambiguities.no_feature_error(self._catalog)
        return offered

    def _defaults(self, offered: Sequence[Entry]) -> list[Entry]:
        """Those of a fitting rank. Others with many axes stay in, so that they are asked about and not left out."""
        found = []
        for entry in offered:
            rank, layout, feature = len(entry.tensor.shape), self._layouts.of(entry) or "", self._lay_out(entry)
            if feature is None:
                is_default = rank > 3 or layout in ("", *NAMED_LAYOUTS) or rank > len(layout)
            else:
                is_default = len(feature.shape) in self._needs.ranks or len(feature.shape) > 3
            if is_default and (feature or rank != 2 or 2 in self._needs.ranks):
                found.append(entry)
        if found:
            return found
        if self._may_be_one_sample(offered) and len(offered) > 1:
            if len({entry.tensor.shape[0] for entry in offered}) == 1:  # they may be packed alike
                self._refuse_misfits([Feature(offered[0], None, "TD")])
            raise ambiguities.several_matrices_error(offered)
        return list(offered[:1])  # the operation says why its rank doesn't fit, and what would

    def _lay_out(self, entry: Entry) -> Feature | None:
        """None if it can't be read, or not as its layout says."""
        if entry not in self._laid_out:
            layout, tensor = self._layouts.of(entry), entry.tensor
            axes = axes_of(layout, entry.whole.tensor.shape)
            is_readable = (
                tensor.dtype.kind == "float" and axes and (axes == "BTD" or not isinstance(tensor, RaggedTensor))
            )
            self._laid_out[entry] = self._packed(entry, layout, axes.replace("L", "")) if axes and is_readable else None
        return self._laid_out[entry]

    def _packed(self, entry: Entry, layout: str | None, axes: str) -> Feature:
        is_unstated = axes == "BD" and layout != "BD"
        if len(self._catalog.entries) + len(self.flags) > 1 and (
            is_unstated or ("B" not in axes and axes.count("T") == 1)
        ):
            steps_axes, stride = axes.replace("B", "T"), self.strides.of(entry) or NO_STRIDE
            (steps,) = lengths_on("T", steps_axes, entry.tensor.shape)
            if packing := self._packer.find(entry, steps, stride, is_unstated and 2 in self._needs.ranks):
                return Feature(entry, layout, steps_axes, packing)
        return Feature(entry, layout, axes)

    def _feature(self, entry: Entry) -> Feature:
        tensor, layout = entry.tensor.typed(), self._layouts.of(entry)
        if self._catalog.is_column(entry) and len(tensor.shape) == 1 and tensor.dtype.kind in ("float", "integer"):
            column = tensor_of(tensor.values().astype("f4")[:, None])
            return Feature(Entry(entry.name, entry.own_name, entry.origin, column), None, "BD")
        feature, rank, confirms = self._lay_out(entry), len(tensor.shape), self._needs.confirms_4d
        if feature and (layout or rank <= 3 or (confirms and confirms(tensor.shape))):
            return feature
        if tensor.dtype.kind != "float" or rank < 2:
            raise ambiguities.not_a_feature_error(entry)
        described = f"{entry.name} is {shape_text(tensor.shape)}"
        cause = (
            f"which --layout {layout} doesn't fit" if layout else f"and with {rank} axes its layout can't be guessed"
        )
        layouts = [*usual_layouts(rank), *(["batch-first"] if rank in self._needs.ranks else [])]
        others_differ = layout or any(len(other.tensor.shape) not in (1, 2, rank) for other in self._floats)
        raise InputError(
            f"{described}, {cause}",
            "Or leave it out with --features.",
            choices=[layout_choice(one, entry.name if others_differ else None) for one in layouts],
        )

    def _may_be_one_sample(self, entries: Sequence[Entry]) -> bool:
        """Whether 2-D tensors without a stated layout are (time, width)."""
        if not self._needs.pools or any(len(entry.tensor.shape) > 2 for entry in self._floats):
            return False
        features = [self._lay_out(entry) for entry in entries]
        return all(
            feature and feature.axes == "BD" and not feature.layout and not self._result_name(feature.entry)
            for feature in features
        )

    def _as_one_sample(self, entries: Sequence[Entry]) -> list[Feature] | None:
        if not self._may_be_one_sample(entries):
            return None
        for entry in entries:
            ambiguities.refuse_possible_batch(entry, self._catalog, self._selection)
        return [Feature(entry, None, "TD") for entry in entries]

    def _refuse_misfits(self, features: Sequence[Feature]) -> None:
        has_batch_of_steps = any(feature.has_steps and "B" in feature.axes for feature in features)
        for feature in features if len(self._catalog.entries) + len(self.flags) > 1 else ():
            is_flat = feature.axes == "BD" and feature.layout != "BD" and not has_batch_of_steps
            if is_flat or (feature.is_one_sample and feature.axes.count("T") == 1):
                steps, stride = feature.mask_shape[0], self.strides.of(feature.entry) or NO_STRIDE
                self._packer.refuse_misfits(feature.entry, steps, stride, feature.is_one_sample, bool(feature.layout))
        packers = {feature.packing.entry for feature in features if feature.packing}
        for flag in self.flags:
            if flag.kind == "offsets" and flag.mask and flag.mask not in packers:
                raise InputError(
                    f"the offsets in {flag.mask.name} cut none of {listed(f.name for f in features)} into rows",
                    "A packed feature is (all rows' steps, width), and its offsets run from 0 to the number of steps.",
                )

    def _rows_of_tensors(self, entries: Sequence[Entry]) -> list[Feature]:
        by_input = defaultdict(list)
        for entry in entries:
            by_input[entry.origin].append(entry)
        self.row_tensors, features = dict(by_input), []
        for origin, rows in by_input.items():
            entry, axes = stack_rows(rows, self._layouts.shared, self._catalog.sources[origin].stem)
            features.append(Feature(entry, self._layouts.shared, axes))
        return _pick_layers(features, self._selection.layers)


def _is_opaque(entry: Entry) -> bool:
    """An array that can't be read, and whose shape isn't known either."""
    return entry.tensor.dtype.kind == "unsupported" and not entry.tensor.shape


def _positions(word: str, count: int) -> range:
    """Those among `count` that an index or a slice picks."""
    if ":" in word:
        return range(count)[slice(*(int(number) if number else None for number in word.split(":")))]
    position = int(word) + count if int(word) < 0 else int(word)
    return range(position, position + 1) if 0 <= position < count else range(0)


def _pick_layers(features: list[Feature], layers: str) -> list[Feature]:
    if not layers:
        return features
    names = listed(feature.name for feature in features)
    picked: list[int] = []
    for word in layers.split(","):
        found = _positions(word, len(features))
        if not found:
            is_lone = len(features) == 1 and features[0].axes == "BTD"
            raise InputError(
                f"--layers {word} picks none of the {counted(len(features), 'feature')} ({names})",
                "They are counted from 0, or back from -1; a tensor's layers are features if its --layout has an L.",
                choices=[layout_choice("LTD"), layout_choice("TLD")] if is_lone else (),
            )
        picked += found
    if len(set(picked)) < len(picked):
        raise InputError(f"--layers {layers} picks a feature twice", "Name each once.")
    first = features[0].entry
    if len(features) == 1 and first.whole is first and len(first.tensor.shape) > 2:
        raise InputError(
            f"--layers picks among features, and {features[0].name} is the only one",
            "Otherwise drop --layers.",
            choices=[layout_choice(layout) for layout in usual_layouts(len(features[0].axes)) if "L" in layout],
        )
    return [features[position] for position in picked]


def _share_reads(features: Sequence[Feature]) -> None:
    """Layers whose units lie side by side, as in TLD, are read as one wide feature."""
    groups: list[list[tuple[Feature, GridReader]]] = []
    for feature, reader in ((f, f.reader) for f in features if isinstance(f.reader, GridReader)):
        if groups and groups[-1][-1][0].entry.whole is feature.entry.whole and _adjoins(groups[-1][-1][1], reader):
            groups[-1].append((feature, reader))
        else:
            groups.append([(feature, reader)])
    for group in (group for group in groups if len(group) > 1):
        first = group[0][1].tensor
        wide = GridReader(first.view((*first.shape[:2], first.shape[2] * len(group)), first.strides))
        for i, (feature, _) in enumerate(group):
            feature.read_with = wide, i * feature.width


def _adjoins(left: GridReader, right: GridReader) -> bool:
    """Whether, within each step, the units of `right` follow those of `left`."""
    units_bytes = left.width * left.tensor.strides[2]
    is_next = right.tensor.store is left.tensor.store and right.tensor.address == left.tensor.address + units_bytes
    return is_next and right.tensor.strides[1] > units_bytes
