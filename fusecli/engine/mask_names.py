"""Recognising masks by their names and shapes."""

import re
from collections.abc import Iterable, Sequence

from fusecli.engine.catalog import Catalog, Entry
from fusecli.engine.options import Selection
from fusecli.ops.padding import MaskKind

AUTOMATIC: dict[str, MaskKind] = {"attention_mask": "mask", "lengths": "lengths"}
_AUTOMATIC_ENDS = tuple(separator + name for name in AUTOMATIC for separator in "_.")
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_MASK_WORDS = {"mask", "masks", "pad", "padding"}


def has_automatic_name(entry: Entry) -> bool:
    return entry.own_name in AUTOMATIC or entry.own_name.endswith(_AUTOMATIC_ENDS)


def piece_of_automatic(entry: Entry) -> str | None:
    """For lengths.0 and the like, from a list in a .pt file: the list's name."""
    whole, _, index = entry.own_name.rpartition(".")
    return whole if index.isdigit() and has_automatic_name(entry._replace(own_name=whole)) else None


def has_mask_word(entry: Entry) -> bool:
    return any(word.lower() in _MASK_WORDS for word in _WORDS.findall(entry.own_name))


def outline(shape: Iterable[int]) -> tuple[int, ...]:
    """A shape without its order and its axes of 1, in which masks of one meaning differ from library to library."""
    return tuple(sorted(length for length in shape if length != 1))


def mask_shapes(entry: Entry, shape: Sequence[int], plain: Sequence[int]) -> list[Sequence[int]]:
    """The shapes in which `entry` could mask a feature of `shape`, whose ordinary masks are `plain`."""
    if _WORDS.findall(entry.own_name)[-1].lower() in _MASK_WORDS and len(shape) > 2:
        return [plain, shape[:-1], shape, (*shape[:-1], shape[-2])]  # also for each unit, or each pair of steps
    return [plain, shape[:-1]]


def looks_like_mask(entry: Entry, others: Sequence[Entry]) -> bool:
    if has_automatic_name(entry):
        return True
    if not has_mask_word(entry):
        return False
    shapes = (other.tensor.shape for other in others if other is not entry)
    possible = (mask for shape in shapes for mask in mask_shapes(entry, shape, shape[:1] + shape[2:]))
    return outline(entry.tensor.shape) in map(outline, possible)


def owner(entry: Entry, catalog: Catalog) -> Entry | None:
    """The tensor that `entry` is named after, as text_pad_mask is after text."""
    for separator in reversed(list(re.finditer(r"[_.]", entry.own_name))):
        found = catalog.beside(entry.origin, entry.own_name[: separator.start()])
        if found and found.tensor.dtype.kind == "float":
            return found
    return None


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
