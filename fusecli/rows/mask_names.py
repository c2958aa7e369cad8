"""Recognising masks by their names and shapes."""

import re
from collections import defaultdict
from collections.abc import Iterable

from fusecli.rows.catalog import Catalog, Entry
from fusecli.rows.feature import Feature
from fusecli.rows.options import Selection
from fusecli.rows.padding import MaskKind

AUTOMATIC: dict[str, MaskKind] = {"attention_mask": "mask", "lengths": "lengths"}
_AUTOMATIC_ENDS = tuple(separator + name for name in AUTOMATIC for separator in "_.")
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_MASK_WORDS = {"mask", "masks", "pad", "padding"}


def has_automatic_name(name: str) -> bool:
    return name in AUTOMATIC or name.endswith(_AUTOMATIC_ENDS)


def has_mask_word(entry: Entry) -> bool:
    return any(word.lower() in _MASK_WORDS for word in _WORDS.findall(entry.own_name))


def last_word(entry: Entry) -> str:
    return "".join(_WORDS.findall(entry.own_name)[-1:]).lower()


def outline(shape: Iterable[int]) -> tuple[int, ...]:
    """A shape without its order and its axes of 1, in which masks of one meaning differ from library to library."""
    return tuple(sorted(length for length in shape if length != 1))


class MaskShapes:
    """Finds the features that a tensor could be a mask of, by its shape."""

    def __init__(self, features: Iterable[Feature]) -> None:
        self._by_step: dict[tuple[int, ...], list[Feature]] = defaultdict(list)
        self._finer: dict[tuple[int, ...], list[Feature]] = defaultdict(list)  # for each unit, or each pair of steps
        for feature in features:
            for shape in {outline(feature.mask_shape), outline(feature.shape[:-1])}:
                self._by_step[shape].append(feature)
            if len(feature.shape) > 2 and last_word(feature.entry) not in _MASK_WORDS:
                for shape in {outline(feature.entry.tensor.shape), outline((*feature.shape[:-1], feature.shape[-2]))}:
                    self._finer[shape].append(feature)

    def fitting(self, entry: Entry) -> list[Feature]:
        """The finer shapes are also those of features, so they count only for a name that ends like a mask's."""
        shape = outline(entry.tensor.shape)
        found = self._by_step.get(shape) or (last_word(entry) in _MASK_WORDS and self._finer.get(shape)) or []
        return [feature for feature in found if feature.entry is not entry]


def named_masks(catalog: Catalog, selection: Selection) -> list[tuple[Entry | None, Entry, MaskKind]]:
    """Each mask flag's feature (None for a shared mask), tensor and meaning."""
    found: list[tuple[Entry | None, Entry, MaskKind]] = []
    for kind, text in selection.masks:
        if catalog.named(text) or "=" not in text:
            found.append((None, catalog.one(text, f"--{kind}"), kind))
            continue
        splits = [(text[: sign.start()], text[sign.end() :]) for sign in re.finditer("=", text)]
        feature, name = next((split for split in splits if catalog.named(split[0])), splits[0])
        target = catalog.one(feature, f"--{kind}")
        found.append((target, catalog.beside(target.origin, name) or catalog.one(name, f"--{kind}"), kind))
    return found
