"""Choosing a job's features, and the tensors that it copies through."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, TypeVar

from fusecli import limits
from fusecli.engine.catalog import Catalog, Entry
from fusecli.engine.feature import Feature, lay_out
from fusecli.engine.mask_names import looks_like_mask, named_masks
from fusecli.engine.options import Selection
from fusecli.errors import InputError
from fusecli.names import listed, shape_text

T = TypeVar("T")
MODEL_OUTPUTS = {"last_hidden_state", "pooler_output", "logits"}


class Kept(NamedTuple):
    name: str
    copies: Sequence[Entry]  # one from each input that holds it


def per_feature(pairs: Sequence[tuple[str | None, T]], catalog: Catalog, flag: str) -> Callable[[Entry], T | None]:
    """Looks up a [FEATURE=]VALUE flag, where a feature's own value wins."""
    values = {catalog.one(feature, flag) if feature else None: value for feature, value in pairs}
    return lambda entry: values.get(entry, values.get(None))


def choose_kept(catalog: Catalog, texts: Sequence[str], flag: str = "--keep") -> list[Kept]:
    kept: dict[str, list[Entry]] = {}
    for name in catalog.split(texts):
        found = catalog.named(name) or catalog.globbed(name)
        if not found:
            raise catalog.unknown(name, flag)
        for entry in found:
            as_name = entry.name if name == entry.name else entry.own_name
            if entry not in kept.setdefault(as_name, []):
                kept[as_name].append(entry)
    return [Kept(name, copies) for name, copies in kept.items()]


def check_kept(kept: Sequence[Kept], rows: int, flag: str = "--keep") -> None:
    for name, copies in kept:
        for entry in copies:
            dtype, shape = entry.tensor.dtype, entry.tensor.shape
            if not dtype.storage:
                raise InputError(f"{flag} can't read {name}, which is of type {dtype.name}", "Save it as numbers.")
            if shape[:1] != (rows,):
                raise InputError(
                    f"{flag} needs a value for each of the {rows} rows, but {entry.name} is {shape_text(shape)}",
                    "Name a tensor whose first axis is the batch.",
                )
            if shape != copies[0].tensor.shape:
                raise InputError(f"{name} has another shape in {entry.name}", f"Keep one alone: {flag} {entry.name}.")


def choose_features(
    catalog: Catalog,
    selection: Selection,
    kept: Sequence[Kept],
    ranks: Collection[int],
    confirms_4d: Callable[[Sequence[int]], bool] = lambda shape: False,
) -> list[Feature]:
    layout_of = per_feature(selection.layouts, catalog, "--layout")
    entries = _named(catalog, selection, kept) if selection.features else _defaults(catalog, selection, kept, ranks)
    features = []
    for entry in entries:
        dtype, shape, layout = entry.tensor.dtype, entry.tensor.shape, layout_of(entry)
        if dtype.kind != "float" or len(shape) < 2:
            raise InputError(
                f"{entry.name} is {dtype.name} {shape_text(shape)}, which can't be a feature",
                "Features have two or more axes, in F64, F32, F16, BF16, F8_E4M3 or F8_E5M2. "
                "Choose others with --features.",
            )
        if len(shape) > 3 and not layout and not confirms_4d(shape):
            stated = ", batch-first for (batch, time, tokens, width)" if 4 in ranks else ""
            raise InputError(
                f"{entry.name} is {shape_text(shape)}, and with {len(shape)} axes its layout can't be guessed",
                f"Give --layout channels-first for CNN maps (batch, channels, ...){stated} or channels-last; "
                "or leave it out with --features.",
            )
        features.append(lay_out(entry, layout))
    if (width := sum(feature.view.units for feature in features)) > limits.WIDTH:
        raise InputError(
            f"the features are {width:,} units wide together, over the limit of {limits.WIDTH:,}",
            "Check --layout, or choose fewer with --features.",
        )
    return features


def _eligible(catalog: Catalog, selection: Selection, kept: Sequence[Kept]) -> list[Entry]:
    """The floating-point tensors that are neither masks nor kept."""
    reserved = {entry for _, copies in kept for entry in copies} | {
        entry for _, entry, _ in named_masks(catalog, selection)
    }
    floats = [
        entry
        for entry in catalog.entries
        if entry.tensor.dtype.kind in ("float", "unsupported") and len(entry.tensor.shape) > 1
    ]
    return [entry for entry in floats if entry not in reserved and not looks_like_mask(entry, floats)]


def _named(catalog: Catalog, selection: Selection, kept: Sequence[Kept]) -> list[Entry]:
    chosen: dict[Entry, None] = {}
    for name in catalog.split(selection.features):
        if catalog.named(name):
            if (entry := catalog.one(name, "--features")) in chosen:
                raise InputError(f"--features names {entry.name} twice", "Name each tensor once.")
            chosen[entry] = None
            continue
        matching = set(catalog.globbed(name))
        if not (found := [entry for entry in _eligible(catalog, selection, kept) if entry in matching]):
            raise catalog.unknown(name, "--features")
        chosen |= dict.fromkeys(found)
    if not chosen:
        raise InputError("--features names nothing", "Give tensor names, separated by commas.")
    return list(chosen)


def _defaults(catalog: Catalog, selection: Selection, kept: Sequence[Kept], ranks: Collection[int]) -> list[Entry]:
    offered = [
        entry
        for entry in _eligible(catalog, selection, kept)
        if catalog.records[entry.origin].get("result", entry.own_name) == entry.own_name
    ]
    # Tensors of more than three axes stay in, so that they are asked about and not silently left out.
    found = [entry for entry in offered if len(entry.tensor.shape) in ranks or len(entry.tensor.shape) > 3]
    if not found and offered:
        return offered[:1]  # the operation says why its rank doesn't fit, and what would
    if not found:
        contents = listed(f"{e.name} {e.tensor.dtype.name} {shape_text(e.tensor.shape)}" for e in catalog.entries)
        raise InputError(
            f"no tensor can be a feature (it holds: {contents})",
            "Features are floating-point tensors of two or more axes.",
        )
    per_input = Counter(entry.origin for entry in found)
    for entry in found:
        if per_input[entry.origin] > 1 and entry.own_name.rpartition(".")[2] in MODEL_OUTPUTS:
            raise InputError(
                f"this is a model's whole output, which holds the same states twice ({listed(e.name for e in found)})",
                f"Choose with --features, as in --features {entry.name}.",
            )
    return found
