"""Recognising masks by their names and shapes."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache

from fusecli.files.tensors import RAGGED
from fusecli.rows.catalog import Entry
from fusecli.rows.feature import Feature
from fusecli.rows.padding import MaskKind

AUTOMATIC: dict[str, MaskKind] = {"attention_mask": "mask", "lengths": "lengths"}
AUTOMATIC_OFFSETS = ("offsets", "cu_seqlens")
SEPARATORS = "_."  # between a feature's name and an automatic one
_AUTOMATIC_ENDS = tuple(separator + name for name in AUTOMATIC for separator in SEPARATORS)
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_MASK_WORDS = {"mask", "masks", "pad", "padding"}
_LENGTH_WORDS = {"len", "lens", "length", "lengths", "seqlen", "seqlens"}


@lru_cache(maxsize=4096)
def words_of(name: str) -> tuple[str, ...]:
    return tuple(word.lower() for word in _WORDS.findall(name))


def has_automatic_name(name: str) -> bool:
    return name in AUTOMATIC or is_own_mask_name(name)


def is_own_mask_name(name: str) -> bool:
    """An automatic name with a feature's in front."""
    return name.endswith(_AUTOMATIC_ENDS)


def has_mask_word(entry: Entry) -> bool:
    return not _MASK_WORDS.isdisjoint(words_of(entry.own_name))


def has_length_word(entry: Entry) -> bool:
    return not _LENGTH_WORDS.isdisjoint(words_of(entry.own_name))


def ends_in_mask_word(entry: Entry) -> bool:
    return not _MASK_WORDS.isdisjoint(words_of(entry.own_name)[-1:])


def outline(shape: Iterable[int]) -> tuple[int, ...]:
    """A shape without its order and its axes of 1, in which masks of one meaning differ from library to library."""
    return tuple(sorted(length for length in shape if length != 1))


class MaskShapes:
    """Finds the features that a tensor could be a mask of, by its shape."""

    def __init__(self, features: Iterable[Feature]) -> None:
        self._by_step: dict[tuple[int, ...], list[Feature]] = defaultdict(list)
        self._finer: dict[tuple[int, ...], list[Feature]] = defaultdict(list)  # for each unit, or each pair of steps
        for feature in features:
            as_list_column = (feature.reader.rows, RAGGED) if feature.has_steps else feature.mask_shape
            flattened = feature.mask_shape if feature.packing else (feature.reader.rows, *feature.shape[-2:-1])
            for shape in set(map(outline, (feature.mask_shape, as_list_column, flattened[: 1 + feature.has_steps]))):
                self._by_step[shape].append(feature)
            if feature.has_steps and not ends_in_mask_word(feature.entry):
                for shape in {outline(feature.entry.tensor.shape), outline((*feature.shape[:-1], feature.shape[-2]))}:
                    self._finer[shape].append(feature)

    def fitting(self, entry: Entry) -> list[Feature]:
        """The finer shapes are also those of features, so they count only for a name that ends like a mask's."""
        shape = outline(entry.tensor.shape)
        found = self._by_step.get(shape, [])
        if not found and ends_in_mask_word(entry):
            found = self._finer.get(shape, [])
        return [feature for feature in found if feature.entry is not entry]
