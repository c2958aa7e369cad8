"""All that a job reads: its features with their masks, and the columns that flags name, with their rows matched."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from fusecli.base.errors import InputError
from fusecli.base.text import listed
from fusecli.files.tensors import Tensor
from fusecli.rows.catalog import Catalog, Entry
from fusecli.rows.feature import Feature, check_no_empty_axis, check_same_rows
from fusecli.rows.ids import ID, Aligner, Alignment
from fusecli.rows.kept import Column, check_copies_agree, named_entries, per_row
from fusecli.rows.mask_names import is_own_mask_name
from fusecli.rows.masks import MaskAssigner
from fusecli.rows.options import Selection
from fusecli.rows.selection import Chooser, Needs
from fusecli.rows.steps import ABSENT
from fusecli.rows.unknown_masks import refuse_masks_of_row_tensors, refuse_unknown_masks

_NAMING_FLAGS = ("--groups", "--split")  # whose columns stay text, as ids do
Arrange = Callable[[list[Feature]], list[Feature]]


class Contents(NamedTuple):
    catalog: Catalog
    selection: Selection
    features: list[Feature]
    alignment: Alignment
    named: Mapping[str, Mapping[str, list[Entry]]]  # by flag, then by name
    used: set[Entry]

    def columns(self, flag: str) -> list[Column]:
        return [self._column(name, copies, flag) for name, copies in self.named[flag].items()]

    def _column(self, name: str, copies: Sequence[Entry], flag: str) -> Column:
        columns = [self.column_of(entry, flag) for entry in copies]
        for other in columns[1:]:
            check_copies_agree(columns[0], other, flag)
        whole = (column for column in columns if column.order is None or ABSENT not in column.order)
        return next(whole, columns[0])._replace(name=name)

    def column_of(self, entry: Entry, flag: str) -> Column:
        alignment, table, tensor = self.alignment, self.selection.table, entry.tensor
        if table and self.catalog.is_column(entry) and entry not in alignment.id_entries and flag not in _NAMING_FLAGS:
            tensor = table.column(tensor, or_text=flag == "--keep")
        is_one_sample = any(feature.is_one_sample and feature.entry.origin == entry.origin for feature in self.features)
        stored_rows = alignment.stored_rows.get(entry.origin, alignment.stored_rows.get(0, alignment.rows))
        tensor = per_row(tensor, entry.name, flag, stored_rows, is_one_sample)
        return Column(entry.name, tensor, alignment.rows, alignment.order_of(entry.origin))

    def kept(self, merging: bool = False) -> list[Column]:
        """Those of --keep, after the rows' ids. A file with a batch of one row is named only among others."""
        kept, ids = self.columns("--keep"), self.alignment.ids
        is_asked_for = ID in self.selection.keep and not self.catalog.named(ID)
        if is_asked_for and not ids:
            raise self.catalog.unknown(ID, "--keep")
        if not ids or ids.name in self.named["--keep"]:
            return kept
        is_one_sample = any(feature.is_one_sample for feature in self.features)
        if ids.of_file and not (is_one_sample or merging or is_asked_for or self.selection.table):
            return kept
        tensor: Tensor = ids.tensor if ids.tensor.shape else ids.tensor.reshape((1,))
        return [Column(ids.name, tensor, self.alignment.rows, self.alignment.order_of(0), not is_asked_for), *kept]


def read_contents(
    catalog: Catalog,
    selection: Selection,
    needs: Needs,
    flags: Mapping[str, Sequence[str]] | None = None,
    arrange: Arrange | None = None,
) -> Contents:
    """Each of `flags` names a tensor that is no feature. `arrange` may check, reorder or thin out the features."""
    keep = [text for text in selection.keep if text != ID or catalog.named(ID)]
    named = {flag: named_entries(catalog, texts, flag) for flag, texts in {"--keep": keep, **(flags or {})}.items()}
    for flag in flags or ():
        if not named[flag] or (len(named[flag]) > 1 and flag in _NAMING_FLAGS):
            raise InputError(f"{flag} matches {listed(named[flag])}", "Name one tensor.")
    reserved = {entry for by_name in named.values() for copies in by_name.values() for entry in copies}
    chooser = Chooser(catalog, selection, needs)
    features = chooser.choose(reserved)
    features = arrange(features) if arrange else features
    for feature in features:
        check_no_empty_axis(feature.name, feature.shape)
    alignment = Aligner(catalog, selection, features, chooser.row_tensors).align()
    _apply(alignment, features)
    is_alone = len({feature.entry.whole for feature in features}) == 1
    if not is_alone and not (needs.shared_time_axis and _are_masked_alike(features, catalog, selection)):
        for feature in features:
            feature.is_alone = False

    used = reserved | {feature.entry.whole for feature in features} | set(alignment.id_entries)
    used |= {entry for rows in chooser.row_tensors.values() for entry in rows}
    if alignment.ids and alignment.ids.entry:
        used.add(alignment.ids.entry)
    if selection.masks or selection.strides or len(catalog.entries) > len(used - reserved):
        masks = MaskAssigner(features, catalog, chooser.flags, chooser.strides, alignment, needs.shared_time_axis)
        masks.add_named()
        if not selection.no_mask:
            masks.add_automatic()
            if chooser.row_tensors and not masks.settled:
                refuse_masks_of_row_tensors(catalog, masks.accounted_for | used)
            refuse_unknown_masks(catalog, features, masks.settled, masks.accounted_for | (used - reserved), reserved)
        masks.refuse_idle_strides()
    for feature in features:
        feature.is_unpadded |= selection.no_mask
    return Contents(catalog, selection, features, alignment, named, used)


def _are_masked_alike(features: Sequence[Feature], catalog: Catalog, selection: Selection) -> bool:
    """As a model's layers are: they have one shape, and nothing singles one of them out."""
    if len({(feature.entry.origin, feature.entry.whole.tensor.shape) for feature in features}) > 1:
        return False
    is_named = any(name for name, _ in (*selection.layouts, *selection.strides))
    is_named |= any("=" in text for _, text in selection.masks)
    return not is_named and not any(is_own_mask_name(entry.own_name) for entry in catalog.entries)


def _apply(alignment: Alignment, features: Sequence[Feature]) -> None:
    by_order: dict[int | None, list[Feature]] = {}
    for feature in features:
        reordered_input = feature.entry.origin if feature.entry.origin in alignment.orders else None
        by_order.setdefault(reordered_input, []).append(feature)
    for family in by_order.values():
        check_same_rows([feature.name for feature in family], [feature.shape for feature in family])
    for feature in features:
        feature.order = alignment.order_of(feature.entry.origin, feature.frames)
        if feature.order is not None:
            feature.samples = alignment.rows
        elif alignment.orders and feature.samples != alignment.rows:
            raise InputError(
                f"{feature.name} has {feature.samples} rows, and its ids {alignment.rows}", "Check --layout."
            )
