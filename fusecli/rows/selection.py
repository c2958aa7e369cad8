"""Choosing a job's features."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

from fusecli.base import limits
from fusecli.base.errors import InputError
from fusecli.base.text import listed, shape_text
from fusecli.rows.catalog import Catalog, Entry
from fusecli.rows.feature import Feature, lay_out
from fusecli.rows.kept import Kept
from fusecli.rows.mask_names import MaskShapes, has_automatic_name, has_mask_word, named_masks
from fusecli.rows.options import Selection

T = TypeVar("T")
MODEL_OUTPUTS = {"last_hidden_state", "pooler_output", "logits"}


def per_feature(pairs: Sequence[tuple[str | None, T]], catalog: Catalog, flag: str) -> Callable[[Entry], T | None]:
    """Looks up a [FEATURE=]VALUE flag, where a feature's own value wins."""
    values = {catalog.one(feature, flag) if feature else None: value for feature, value in pairs}
    return lambda entry: values.get(entry, values.get(None))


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
    reserved = {entry for _, copies in kept for entry in copies}
    reserved |= {entry for _, entry, _ in named_masks(catalog, selection)}
    floats = [e for e in catalog.entries if e.tensor.dtype.kind in ("float", "unsupported") and len(e.tensor.shape) > 1]
    if suspects := [entry for entry in floats if has_automatic_name(entry.own_name) or has_mask_word(entry)]:
        layout_of = per_feature(selection.layouts, catalog, "--layout")
        shapes = MaskShapes(lay_out(entry, layout_of(entry)) for entry in floats)
        masks = [entry for entry in suspects if has_automatic_name(entry.own_name) or shapes.fitting(entry)]
        reserved |= {entry for entry in masks if catalog.records[entry.origin].get("result") != entry.own_name}
    return [entry for entry in floats if entry not in reserved]


def _named(catalog: Catalog, selection: Selection, kept: Sequence[Kept]) -> list[Entry]:
    chosen: dict[Entry, None] = {}
    eligible: set[Entry] = set()
    for name in catalog.split(selection.features):
        if catalog.named(name):
            if (entry := catalog.one(name, "--features")) in chosen:
                raise InputError(f"--features names {entry.name} twice", "Name each tensor once.")
            chosen[entry] = None
            continue
        if not (matching := catalog.globbed(name)):
            raise catalog.unknown(name, "--features")
        eligible = eligible or set(_eligible(catalog, selection, kept))
        if eligible.isdisjoint(matching):
            raise InputError(
                f"--features {name} matches only {listed(entry.name for entry in matching)}",
                "A glob passes over masks, kept tensors, and those that aren't floating-point with two or more axes.",
            )
        chosen |= {entry: None for entry in matching if entry in eligible}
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
