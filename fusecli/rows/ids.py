"""Rows' ids, and matching the rows of several inputs and a table by them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fusecli.base.errors import Choice, InputError
from fusecli.base.text import counted, listed, shape_text
from fusecli.files.tensors import Tensor, text_tensor
from fusecli.rows.catalog import Catalog, Entry
from fusecli.rows.feature import Feature
from fusecli.rows.id_index import IdIndex, shown
from fusecli.rows.id_signs import Candidate, has_id_name, may_name_rows, other_spelling, refuse_differing_ids
from fusecli.rows.layouts import layout_choice
from fusecli.rows.options import BY_POSITION, Selection
from fusecli.rows.row_counts import RowCounts
from fusecli.rows.steps import ABSENT
from fusecli.rows.table import Table

ID = "id"


class Ids(NamedTuple):
    name: str
    tensor: Tensor
    entry: Entry | None = None  # None if fusecli made them, of a file's or of tensors' names
    of_file: bool = False


class Alignment(NamedTuple):
    """The job's rows are the first input's, less those that were dropped."""

    rows: int
    stored_rows: Mapping[int, int]  # of each input
    orders: Mapping[int, np.ndarray] = {}  # each row's index in an input, where that isn't its own
    ids: Ids | None = None  # the first input's
    id_entries: Sequence[Entry] = ()
    notes: Sequence[str] = ()
    matched: RowCounts | None = None  # where rows were matched by id

    @property
    def counts(self) -> RowCounts:
        return self.matched or RowCounts(self.rows)

    def order_of(self, origin: int, frames: int | None = None) -> np.ndarray | None:
        order = self.orders.get(origin)
        if order is None or frames is None:
            return order
        return np.where(order[:, None] == ABSENT, ABSENT, order[:, None] * frames + np.arange(frames)).ravel()


def as_texts(tensor: Tensor, name: str) -> np.ndarray:
    """Ids of any type as NumPy's bytes type."""
    if tensor.dtype.kind not in ("text", "integer", "float") or sum(length != 1 for length in tensor.shape) > 1:
        raise InputError(
            f"{name} is {tensor.dtype.name} {shape_text(tensor.shape)}, which can't be ids",
            "Name text or whole numbers, one for each row.",
        )
    values = tensor.values().ravel()
    if values.dtype.kind == "f":
        largest_exact = 2.0 ** (np.finfo(values.dtype).nmant + 1)
        is_whole = (values == np.floor(values)) & (abs(values) <= largest_exact)
        if not is_whole.all():
            cause = f"{name} is {values[is_whole.argmin()]} in row {is_whole.argmin()}, which can't be an id"
            raise InputError(cause, "Save the ids as text or as integers.")
        values = values.astype("i8")
    return values if values.dtype.kind == "S" else values.astype("S")


class Aligner:
    def __init__(
        self,
        catalog: Catalog,
        selection: Selection,
        features: Sequence[Feature],
        row_tensors: Mapping[int, list[Entry]],
    ) -> None:
        self._catalog, self._selection, self._row_tensors = catalog, selection, row_tensors
        self._features = {feature.entry.origin: feature for feature in reversed(features)}
        self._names = [name for name in selection.on if name != BY_POSITION or catalog.named(name)]

    def align(self) -> Alignment:
        catalog = self._catalog
        stored_rows = {origin: feature.samples for origin, feature in self._features.items()}
        if len(catalog.sources) == 1 and not self._names:
            return Alignment(stored_rows[0], stored_rows, ids=self._ids(0))
        joins_by_id = bool(self._names)
        if not joins_by_id and not self._selection.on:
            self._refuse_differing_ids()
        matched = list(range(1, catalog.inputs)) if joins_by_id else []
        if self._selection.table and self._pairs_table_by_position():
            self._check_table_rows(self._selection.table, next(iter(stored_rows.values())))
        elif self._selection.table:
            matched.append(catalog.inputs)
        if not matched and not joins_by_id and not any(source.is_stand_in for source in catalog.sources):
            ids = next(filter(None, map(self._ids, self._features)), None)
            return Alignment(next(iter(stored_rows.values())), stored_rows, ids=ids)
        return self._match(matched, stored_rows)

    def _pairs_table_by_position(self) -> bool:
        """Beside --join, `--on position` may be meant for the inputs alone, so ids win where both sides have them."""
        is_asked_for = bool(self._selection.on) and not self._names
        return is_asked_for and not (self._ids(0) and self._ids(self._catalog.inputs))

    def _check_table_rows(self, table: Table, rows: int) -> None:
        if len(table.file_ids) > 1:
            cause = f"--on position can't share the rows of {table.path} among {len(table.file_ids):,} files"
            raise InputError(cause, "Give the table a column of ids, or merge the files first.")
        for length in {tensor.shape[0] for tensor in table.source.tensors.values() if tensor.shape} - {rows}:
            cause = f"it has {counted(rows, 'row')}, and {table.path} has {counted(length, 'row')}"
            raise InputError(cause, "--on position needs as many in both.")

    def _match(self, origins: Sequence[int], stored_rows: dict[int, int]) -> Alignment:
        catalog, first = self._catalog, self._needed_ids(0)
        wanted = as_texts(first.tensor, first.name)
        if len(wanted) > 1:
            IdIndex(wanted, first.name, catalog.sources[0].path)  # to refuse repeats
        orders, notes, entries = {}, [], [first.entry]
        for origin in origins:
            ids = self._needed_ids(origin)
            if first.of_file and ids.of_file:
                continue  # each file is one sample, whatever it is called
            index = self._index(ids, origin)
            orders[origin], stored_rows[origin] = index.rows_of(wanted), len(index)
            entries.append(ids.entry)
            if (absent := orders[origin] == ABSENT).any() and self._selection.missing == "error":
                raise self._unmatched_error(wanted[absent], first, ids, origin)
            if origin < catalog.inputs and (extra := len(index) - int((~absent).sum())):
                notes.append(f"{counted(extra, 'row')} of {catalog.sources[origin].path} matched none and went unused")
        orders |= {i: np.full(len(wanted), ABSENT) for i, source in enumerate(catalog.sources) if source.is_stand_in}
        is_whole = np.ones(len(wanted), bool)
        for order in orders.values():
            is_whole &= order != ABSENT
        rows = len(wanted)
        if not is_whole.all() and self._selection.missing == "drop":
            orders = {i: orders.get(i, np.arange(rows))[is_whole] for i in range(len(catalog.sources))}
            rows = int(is_whole.sum())
        stored_rows.setdefault(0, len(wanted))
        dropped, lacking = len(wanted) - rows, int((~is_whole).sum())
        in_table = int((orders[catalog.inputs] != ABSENT).sum()) if catalog.inputs in orders else 0
        counts = RowCounts(rows, dropped, lacking - dropped, in_table, stored_rows.get(catalog.inputs, 0))
        return Alignment(rows, stored_rows, orders, first, list(filter(None, entries)), notes, counts)

    def _index(self, ids: Ids, origin: int) -> IdIndex:
        table = self._selection.table
        known = table.indexes if table and origin == self._catalog.inputs else {}
        if ids.tensor not in known:
            known[ids.tensor] = IdIndex(as_texts(ids.tensor, ids.name), ids.name, self._catalog.sources[origin].path)
        return known[ids.tensor]

    def _ids(self, origin: int) -> Ids | None:
        feature, source = self._features.get(origin), self._catalog.sources[origin]
        for named in filter(None, (self._catalog.beside(origin, name) for name in self._names)):
            if feature is None or (named.tensor.shape[:1] or (1,)) == (feature.samples,):
                return Ids(named.own_name, named.tensor, named)
            raise InputError(
                f"--on needs an id for each of the {feature.samples} rows, "
                f"but {named.name} is {shape_text(named.tensor.shape)}",
                "Name a tensor whose first axis is the batch, and check --layout.",
            )
        if rows := self._row_tensors.get(origin):
            return Ids(ID, text_tensor([entry.own_name for entry in rows]))
        entry = self._catalog.beside(origin, ID)
        is_one_sample = feature is not None and feature.is_one_sample
        if entry and not is_one_sample and (feature is None or entry.tensor.shape == (feature.samples,)):
            return Ids(ID, entry.tensor, entry) if entry.tensor.dtype.kind in ("text", "integer") else None
        if feature and feature.samples == 1:
            return Ids(ID, text_tensor([source.id]), of_file=True)
        return None

    def _needed_ids(self, origin: int) -> Ids:
        if ids := self._ids(origin):
            return ids
        beside = [entry for entry in self._catalog.entries if entry.origin == origin and len(entry.tensor.shape) == 1]
        choices = [
            Choice(("--on", ",".join([*self._names, entry.own_name])), f"{entry.own_name} holds its ids")
            for entry in beside
            if has_id_name(entry) or may_name_rows(entry)
        ]
        if (feature := self._features.get(origin)) and feature.axes == "BD" and not feature.layout:
            choices.append(layout_choice("TD"))
        table = self._selection.table
        if feature and feature.axes == "BTD" and not feature.layout and table and len(table.file_ids) > 1:
            choices += [layout_choice("LTD"), layout_choice("TLD")]
        if table and len(table.file_ids) == 1 and not self._selection.on:
            choices.append(Choice(("--on", BY_POSITION), "the table has the same rows in the same order"))
        others = f" (it has {listed(entry.own_name for entry in beside)})" if beside else ""
        raise InputError(
            f"it has no ids named {' or '.join(dict.fromkeys([*self._names, ID]))} to match its rows by{others}",
            "--on takes the names of all inputs' ids, separated by commas.",
            self._catalog.sources[origin].path,
            choices[:4],
        )

    def _unmatched_error(self, lacking: np.ndarray, first: Ids, ids: Ids, origin: int) -> InputError:
        index, table = self._index(ids, origin), self._selection.table
        if first.of_file and table and origin == self._catalog.inputs:
            count, spelling = table.files_lacking(index)
        else:
            count, spelling = len(lacking), other_spelling(lacking, index.ids)
        verb, path = "is" if count == 1 else "are", self._catalog.sources[origin].path
        cause = f"{counted(count, 'id')} of the rows, first {shown(lacking[0])}, {verb} not in {path}"
        if spelling:
            hint = "Ids are compared letter for letter: write them alike on both sides, or name others with --on."
            return InputError(f"{cause}, whose {ids.name} has {spelling}", hint)
        example = f", whose {ids.name} is like {shown(index.ids[0])}" if index else ""
        return InputError(
            cause + example,
            choices=[
                Choice(("--missing", "drop"), "such rows should be left out"),
                Choice(("--missing", "mask"), "what they lack should count as padding"),
            ],
        )

    def _may_be_ids(self, entry: Entry) -> bool:
        """Of an input's rows. Those that fusecli made of a file's name don't count."""
        feature, tensor = self._features.get(entry.origin), entry.tensor
        is_generated = entry.own_name == ID and "id_of_file" in self._catalog.records[entry.origin]
        if is_generated or self._catalog.is_column(entry) or (feature and feature.is_one_sample):
            return False
        is_named_so = tensor.dtype.kind == "integer" and (has_id_name(entry) or may_name_rows(entry))
        return len(tensor.shape) == 1 and (is_named_so or tensor.dtype.kind == "text")

    def _refuse_differing_ids(self) -> None:
        """Rows are about to be paired by their positions."""
        found = [(e.own_name, e.origin, e.tensor, has_id_name(e)) for e in self._catalog.entries if self._may_be_ids(e)]
        for origin, rows in self._row_tensors.items():
            found.append((ID, origin, text_tensor([entry.own_name for entry in rows]), True))
        if len({origin for _, origin, _, _ in found}) > 1:
            refuse_differing_ids(
                [
                    Candidate(name, self._catalog.sources[origin].path, origin, as_texts(tensor, name), is_certain)
                    for name, origin, tensor, is_certain in sorted(found, key=lambda one: one[1])
                ]
            )
