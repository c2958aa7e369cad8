"""Signs that tensors are ids, and that rows are about to be paired wrongly."""

import os
from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from fusecli.base.errors import Choice, InputError
from fusecli.rows.catalog import Entry
from fusecli.rows.id_index import shown
from fusecli.rows.mask_names import words_of
from fusecli.rows.options import BY_POSITION

_ROW_WORDS = {"id", "uid", "uuid", "key", "index", "idx", "name", "filename", "path"}
_STEP_WORDS = {"token", "input", "word", "segment", "position", "patch", "tile", "residue", "frame", "step"}
_COMPARED_IDS = 100


class Candidate(NamedTuple):
    """What may be the ids of an input's rows."""

    name: str
    path: str
    origin: int
    texts: np.ndarray
    is_certain: bool


def has_id_name(entry: Entry) -> bool:
    return entry.last_name in ("id", "ids") or entry.last_name.endswith("_id")


def may_name_rows(entry: Entry) -> bool:
    """As sample_ids and filename do, and token_ids doesn't."""
    words = [word.removesuffix("s") for word in words_of(entry.last_name)]
    return bool(words) and words[-1] in _ROW_WORDS and _STEP_WORDS.isdisjoint(words)


def refuse_differing_ids(candidates: Sequence[Candidate]) -> None:
    """Ids of one name must agree. Other tensors show themselves as ids by holding the same values in another order."""
    pairs = [pair for pair in combinations(candidates, 2) if pair[0].origin != pair[1].origin]
    for ours, theirs in sorted(pairs, key=lambda pair: pair[0].name != pair[1].name):
        are_namesakes = ours.name == theirs.name and ours.is_certain
        if np.array_equal(ours.texts, theirs.texts) or not (are_namesakes or _are_shuffled(ours.texts, theirs.texts)):
            continue
        is_as_long = len(ours.texts) == len(theirs.texts)
        where = f"in row {(ours.texts != theirs.texts).argmax()}" if is_as_long else "in number"
        other = theirs.path if ours.name == theirs.name else f"the {theirs.name} of {theirs.path}"
        choices = [
            Choice(("--on", ",".join(dict.fromkeys([ours.name, theirs.name]))), "rows with the same id belong together")
        ]
        if is_as_long:
            choices.append(Choice(("--on", BY_POSITION), "they belong together as they are stored"))
        raise InputError(f"the {ours.name} of {ours.path} and {other} differ {where}", choices=choices)


def _are_shuffled(ours: np.ndarray, theirs: np.ndarray) -> bool:
    """Whether neither repeats a value, and most of the shorter one's are in the other."""
    values = [set(texts.tolist()) for texts in (ours, theirs)]
    are_distinct = len(values[0]) == len(ours) and len(values[1]) == len(theirs)
    return are_distinct and 2 * len(values[0] & values[1]) > min(len(ours), len(theirs))


def other_spelling(lacking: np.ndarray, ids: np.ndarray) -> str | None:
    """An example, if most of the `lacking` are among `ids` but for a folder, an extension, case or leading zeros."""

    def plain(id: bytes) -> bytes:
        return os.path.splitext(os.path.basename(id))[0].strip().lower().lstrip(b"0")

    wanted = {plain(id): id for id in lacking[:_COMPARED_IDS].tolist()}
    found = {wanted[plain(id)]: id for id in ids.tolist() if plain(id) in wanted}
    if 2 * len(found) <= min(len(lacking), _COMPARED_IDS):
        return None
    ours, theirs = min(found.items())
    return f"{shown(theirs)} for {shown(ours)}"
