"""The labelled rows of all inputs, for `probe` and `fit`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from fusecli.base.errors import Choice, FileError, InputError
from fusecli.base.text import counted, shape_text
from fusecli.batch.discovery import Found
from fusecli.batch.merge import SameRecipes
from fusecli.batch.run import survey
from fusecli.engine.job import Job, Opened
from fusecli.engine.plan import recipes_of
from fusecli.files.overwrite import file_id
from fusecli.learning import splits
from fusecli.learning.splits import Splitter, stated_parts
from fusecli.learning.targets import Targets, as_targets, read_targets
from fusecli.rows.catalog import Catalog
from fusecli.rows.contents import Arrange, Contents, read_contents
from fusecli.rows.feature import Feature
from fusecli.rows.id_index import shown
from fusecli.rows.kept import Column
from fusecli.rows.mask_names import words_of
from fusecli.rows.options import Selection
from fusecli.rows.row_counts import RowCounts, total_of
from fusecli.rows.selection import Needs
from fusecli.rows.steps import ABSENT

_GROUP_WORDS = {"episode", "group", "subject", "patient", "speaker"}


class Labelling(NamedTuple):
    target: str
    task: str | None = None
    split: str | None = None
    groups: str | None = None
    seed: int = 0

    @property
    def columns(self) -> dict[str, list[str]]:
        named = {
            "--target": self.target,
            "--split": None if self.split in splits.KINDS else self.split,
            "--groups": self.groups,
        }
        return {flag: [name] for flag, name in named.items() if name is not None}


class Corpus:
    """Labels are held whole; features stay in their files."""

    targets: Targets
    splitter: Splitter
    features: list[Feature]  # the first file's, to describe all by
    has_same_names = True  # in every file, which a lone tensor needn't

    def __init__(
        self, found: Found, selection: Selection, labelling: Labelling, needs: Needs, arrange: Arrange | None = None
    ) -> None:
        self.jobs, self._found = [Job(group, "") for group in found.groups], found
        _, self.files = survey(self.jobs, once_each=True)
        self._selection = found.added_to(selection)
        self._labelling, self._needs, self._arrange = labelling, needs, arrange
        self.recipes = SameRecipes(selection.allow_mixed)
        self.first_rows, self._counts = [0], RowCounts()
        self._stamps: list[object] = []
        self._is_table_row_taken: np.ndarray | None = None

    def read(self, visit: Callable[[Contents], None]) -> None:
        """Open each input in turn, for its labels and for `visit`."""
        labelling, first_form = self._labelling, None
        columns: dict[str, list[np.ndarray]] = {flag: [] for flag in labelling.columns}
        for job in self.jobs:
            with self._opened(job) as contents:
                named = {flag: contents.columns(flag)[0] for flag in columns}
                target = read_targets(contents.columns("--target"), labelling.task)
                form = _form(contents.features, target)
                if first_form is None:
                    first_form, self.features = form, contents.features
                elif form != first_form:
                    cause = f"it holds {form}, but {self.jobs[0].label} holds {first_form}"
                    raise InputError(cause, "Use files with the same features; check --features and --layout.")
                self.has_same_names &= [f.name for f in contents.features] == [f.name for f in self.features]
                if labelling.split is None and labelling.groups is None:
                    _refuse_unused_groups(contents)
                self.recipes.add(recipes_of(contents), job.label)
                columns["--target"].append(target)
                if "--split" in named:
                    columns["--split"].append(stated_parts(named["--split"].texts(), named["--split"].name))
                if "--groups" in named:
                    columns["--groups"].append(_group_ids(named["--groups"]))
                self._refuse_ids_seen_before(contents)
                self._note(contents)
                visit(contents)
        joined = {flag: np.concatenate(parts) for flag, parts in columns.items()}
        self.targets = as_targets(joined["--target"], labelling.target, labelling.task)
        self.splitter = Splitter(
            self.targets, labelling.split, joined.get("--split"), joined.get("--groups"), labelling.seed
        )

    def _refuse_ids_seen_before(self, contents: Contents) -> None:
        """If each shard numbers its rows from 0, all would get the labels of the first."""
        alignment = contents.alignment
        if not alignment.ids or (order := alignment.order_of(contents.catalog.inputs)) is None:
            return
        if self._is_table_row_taken is None:
            self._is_table_row_taken = np.zeros(alignment.counts.table, bool)
        rows = np.flatnonzero(order != ABSENT)
        if (repeated := rows[self._is_table_row_taken[order[rows]]]).size:
            ids = Column(alignment.ids.name, alignment.ids.tensor, alignment.rows, alignment.order_of(0))
            raise InputError(
                f"{ids.name} holds {counted(len(repeated), 'id')} that an earlier input has too, "
                f"first {shown(ids.texts()[repeated[0]])}",
                "Give each row of the run an id of its own, or name other ids with --on.",
            )
        self._is_table_row_taken[order[rows]] = True

    def _note(self, contents: Contents) -> None:
        alignment = contents.alignment
        self.first_rows.append(self.first_rows[-1] + alignment.rows)
        self._counts, self._alignment_notes = total_of((self._counts, alignment.counts)), alignment.notes
        self.files |= contents.catalog.file_ids()
        self._stamps.append(_stamp(contents.catalog))

    @property
    def notes(self) -> list[str]:
        return [*self._found.notes, *(self._alignment_notes if len(self.jobs) == 1 else ()), *self._counts.notes()]

    @contextmanager
    def reopened(self, number: int) -> Iterator[Contents]:
        with self._opened(self.jobs[number], self._stamps[number]) as contents:
            yield contents

    @contextmanager
    def _opened(self, job: Job, stamp: object = None) -> Iterator[Contents]:
        with Opened(job, self._selection) as opened:
            catalog = opened.catalog()
            if stamp and _stamp(catalog) != stamp:
                raise FileError("changed since its labels were read", "Let whatever writes it finish, then run again.")
            contents = read_contents(catalog, self._selection, self._needs, self._labelling.columns, self._arrange)
            targets = [entry for copies in contents.named["--target"].values() for entry in copies]
            if any(feature.entry.whole.name == entry.name for feature in contents.features for entry in targets):
                raise InputError(f"the target {targets[0].name} is also a feature", "Leave it out of --features.")
            yield contents
            catalog.check_unchanged()


def _stamp(catalog: Catalog) -> object:
    statuses = [file.status for source in catalog.sources for file in source.files]
    return [(file_id(status), status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in statuses]


def _group_ids(column: Column) -> np.ndarray:
    if (is_empty := (ids := column.texts()) == b"").any():
        raise InputError(f"the group {column.name} is empty in row {is_empty.argmax()}", "Give every row its group.")
    return ids


def _form(features: list[Feature], target: np.ndarray) -> str:
    """What files must agree in. Their numbers of tokens may differ, and a lone tensor may have any name."""
    is_alone = len({feature.entry.whole for feature in features}) == 1
    described = []
    for feature in features:
        axes = [*feature.shape[1:-2], "tokens"] if feature.has_steps else []
        shape = ["batch", *axes, feature.width]
        described.append(f"{'a feature' if is_alone else feature.name} {shape_text(shape)}")
    kind = {"f": "float", "S": "text"}.get(target.dtype.kind, "integer")
    return f"{', '.join(described)} and {kind} targets {shape_text(['batch', *target.shape[1:]])}"


def _refuse_unused_groups(contents: Contents) -> None:
    ranks = (0, 1) if any(feature.is_one_sample for feature in contents.features) else (1,)
    for entry in contents.catalog.entries:
        is_column = len(entry.tensor.shape) in ranks and entry.tensor.dtype.kind in ("integer", "text")
        if not is_column or entry in contents.used:
            continue
        in_spite = Choice(("--split", "random"), "the rows are independent of each other all the same")
        if entry.last_name.lower() == "split":
            stated = Choice(("--split", entry.name), "it holds train, val and test")
            raise InputError(f"{entry.name} may say which rows are held out", choices=[stated, in_spite])
        if not _GROUP_WORDS.isdisjoint(word.removesuffix("s") for word in words_of(entry.own_name)):
            raise InputError(
                f"{entry.name} suggests that rows come in groups, and a score is too good if a group is on both sides",
                choices=[Choice(("--groups", entry.name), "it says each row's group"), in_spite],
            )
