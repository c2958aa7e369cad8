"""Which rows are held out.

Neighbouring rows are often near copies: frames, windows, chunks. If they were shuffled, a model would be scored on
rows that it has all but seen. So by default the rows held out are a contiguous run, within each class.
"""

from typing import NamedTuple

import numpy as np

from fusecli.base.errors import InputError
from fusecli.base.slicing import starts_of
from fusecli.base.text import counted
from fusecli.learning.targets import Targets
from fusecli.rows.id_index import shown

KINDS = ("last", "random")  # any other --split names a column
TRAIN, VALIDATION, TEST = range(3)
UNUSED = -1
FOLDS = 5
_PARTS = {b"train": TRAIN, b"training": TRAIN, b"test": TEST}
_PARTS |= dict.fromkeys((b"val", b"valid", b"validation", b"dev"), VALIDATION)


class Trial(NamedTuple):
    """Parts of the rows, by their numbers."""

    training: tuple[int, ...]
    tuning: int | None  # the one among them that a penalty is chosen on
    scored: int


def _fold(scored: int, folds: int) -> Trial:
    """The penalty is chosen on the next fold, if that leaves one to train on."""
    others = tuple((scored + i) % folds for i in range(1, folds))
    return Trial(others, others[0] if len(others) > 1 else None, scored)


def stated_parts(texts: np.ndarray, name: str) -> np.ndarray:
    words, positions = np.unique(texts, return_inverse=True)
    if unknown := [word for word in words.tolist() if word.strip().lower() not in _PARTS]:
        raise InputError(
            f"the split {name} is {shown(unknown[0])} in row {(texts == unknown[0]).argmax()}",
            "Give train, val or test for each row. For numbered folds or subjects, use --groups.",
        )
    return np.array([_PARTS[word.strip().lower()] for word in words.tolist()], "i8")[positions]


class Splitter:
    def __init__(
        self, targets: Targets, kind: str | None, stated: np.ndarray | None, groups: np.ndarray | None, seed: int
    ) -> None:
        rows = len(targets.values)
        self._kind, self._stated, self._seed, self._has_groups = kind, stated, seed, groups is not None
        self._strata = targets.values if targets.classes and kind != "last" else np.zeros(rows, "i8")
        self.groups = np.arange(rows) if groups is None else np.unique(groups, return_inverse=True)[1]
        if stated is not None and TRAIN not in stated:
            raise InputError("the split has no train rows", "Check its column.")
        if stated is not None and groups is not None:
            parts_of_groups = np.unique(self.groups * 3 + stated) // 3
            if (shared := parts_of_groups[1:][np.diff(parts_of_groups) == 0]).size:
                first = shown(groups[self.groups == shared[0]][0])
                raise InputError(
                    f"the split cuts {counted(len(np.unique(shared)), 'group')} in two, first {first}",
                    "Its scores would be too good. Correct the split, or drop one of --split and --groups.",
                )

    def _places(self, rows: np.ndarray) -> np.ndarray:
        """For each of some rows, how far through its class it lies, between 0 and 1. A group's rows lie together."""
        _, firsts, group, sizes = np.unique(
            self.groups[rows], return_index=True, return_inverse=True, return_counts=True
        )
        strata = self._strata[rows[firsts]]
        if (strata[group] != self._strata[rows]).any():  # groups that mix classes can't be shared out class by class
            strata = np.zeros_like(strata)
        ranks = np.random.default_rng(self._seed).permutation(len(sizes)) if self._kind == "random" else firsts
        order = np.lexsort((ranks, strata))
        totals, places = np.bincount(strata, sizes), np.empty(len(sizes))
        before = starts_of(sizes[order]) - starts_of(totals)[strata[order]]
        places[order] = (before + sizes[order] / 2) / totals[strata[order]]
        return places[group]

    def _held_out(self, rows: np.ndarray, share: float) -> np.ndarray:
        """About that share of `rows`; none if they are all one group."""
        places = self._places(rows)
        order = np.lexsort((self.groups[rows], places))
        boundaries = np.flatnonzero(np.diff(self.groups[rows[order]])) + 1
        if not boundaries.size:
            return rows[:0]
        nearest = boundaries[abs(boundaries - len(rows) * (1 - share)).argmin()]
        return rows[order[nearest:]]

    def _needed_held_out(self, rows: np.ndarray, share: float) -> np.ndarray:
        if not (held_out := self._held_out(rows, share)).size:
            raise InputError(
                "the training rows are all one group, so none can be held out", "Give more, or other --groups."
            )
        return held_out

    def for_training(self, validation_share: float) -> np.ndarray:
        """TRAIN, VALIDATION or TEST for each row."""
        parts = np.full(len(self.groups), TRAIN) if self._stated is None else self._stated.copy()
        if VALIDATION not in parts:
            parts[self._needed_held_out(np.flatnonzero(parts == TRAIN), validation_share)] = VALIDATION
        return parts

    def for_probing(self) -> tuple[np.ndarray, list[Trial]]:
        """A part for each row, or UNUSED; and the trials, each of which scores one part."""
        rows, stated = np.arange(len(self.groups)), self._stated
        if stated is None and self._kind != "last":
            folds, parts = np.unique((self._places(rows) * FOLDS).astype(int), return_inverse=True)
            if (count := len(folds)) > 1:
                return parts, [_fold(scored, count) for scored in range(count)]
        if stated is not None and (stated != TRAIN).any():
            scored = rows[stated == (VALIDATION if VALIDATION in stated else TEST)]
        else:
            scored = self._needed_held_out(rows, 1 / FOLDS)
        fitting, scoring, tuning = range(3)
        parts = np.full(len(rows), fitting) if stated is None else np.where(stated == TRAIN, fitting, UNUSED)
        parts[scored] = scoring
        parts[self._held_out(rows[parts == fitting], 1 / FOLDS)] = tuning
        if tuning not in parts:
            return parts, [Trial((fitting,), None, scoring)]
        return parts, [Trial((fitting, tuning), tuning, scoring)]

    @property
    def description(self) -> str:
        how = f"as the column {self._kind} says"
        if self._kind is None:
            how = "contiguous rows of each class" if self._strata.any() else "contiguous rows"
        elif self._kind in KINDS:
            how = "the last rows" if self._kind == "last" else "random rows"
        return f"{how}, in whole groups" if self._has_groups else how
