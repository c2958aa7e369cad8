"""Pairing a file's features with fusion weights: their order, the query, and the heads."""

from collections.abc import Sequence
from dataclasses import replace

from fusecli.base.errors import InputError
from fusecli.base.text import listed
from fusecli.fusion.formula import ORDER_HINT, check_heads, check_shapes
from fusecli.fusion.weights import Weights
from fusecli.rows.catalog import Catalog, suggestion
from fusecli.rows.feature import Feature
from fusecli.rows.kept import Kept
from fusecli.rows.options import Selection
from fusecli.rows.selection import choose_features

RANKS = (2, 3, 4)


def features_for(
    weights: Weights | None, catalog: Catalog, selection: Selection, kept: Sequence[Kept]
) -> list[Feature]:
    """The features in the order that `weights` take them; for new weights, as chosen."""
    named = bool(selection.features)
    if weights and weights.features and not named:
        if absent := [name for name in weights.features if not catalog.named(name)]:
            raise InputError(
                f"the weights are for {listed(weights.features)}, and {listed(absent)} isn't among the tensors "
                f"({listed(entry.name for entry in catalog.entries)})",
                "If the tensors were renamed, give --features in the weights' order.",
            )
        selection = selection._replace(features=weights.features)

    def confirms_4d(shape: Sequence[int]) -> bool:
        return weights is not None and len(shape) == 4 and shape[-1] in weights.widths and shape[-1] != shape[-2]

    features = choose_features(catalog, selection, kept, RANKS, confirms_4d)
    if weights and not selection.features:
        features = _order_by_width(features, weights.widths)
    names = [feature.name for feature in features]
    check_shapes(names, [feature.shape for feature in features])
    if weights and named:
        check_positions(
            weights, names, [[entry.name for entry in catalog.named(name)] for name in weights.features or ()]
        )
    return features


def _order_by_width(features: Sequence[Feature], widths: Sequence[int]) -> list[Feature]:
    matches = [[feature for feature in features if feature.view.units == width] for width in widths]
    if len(set(widths)) == len(widths) and all(len(match) == 1 for match in matches):
        return [match[0] for match in matches]
    present = listed(f"{feature.name} ({feature.view.units})" for feature in features)
    verdict = "admit several orders" if all(matches) and len(features) >= len(widths) else "don't match"
    raise InputError(
        f"the weights take features of widths {listed(widths)}, and those of {present} {verdict}",
        ORDER_HINT,
    )


def check_positions(weights: Weights, names: Sequence[str], recorded: Sequence[Sequence[str]]) -> None:
    """`recorded` has the present names of each feature that the weights record."""
    for position, aliases in enumerate(recorded):
        for given, name in enumerate(names):
            if given != position and list(aliases) == [name]:
                raise InputError(
                    f"--features puts {name} in position {given + 1}, "
                    f"but the weights record {listed(weights.features or ())}",
                    "Use that order, or drop --features.",
                )


def with_heads(weights: Weights, heads: int | None) -> Weights:
    if heads and weights.heads and heads != weights.heads:
        raise InputError(
            f"--heads {heads} contradicts the {weights.heads} heads that the weights record", "Drop --heads."
        )
    heads = heads or weights.heads
    if heads is None and len(weights.widths) > 1:
        raise InputError(
            "the weights don't record their number of heads, and a wrong one would run without complaint",
            "Give --heads as in training; `fusecli import-weights` records it for good.",
        )
    if heads is not None:
        check_heads(weights.hidden, heads)
    return replace(weights, heads=heads)


def query_position(query: str | None, names: Sequence[str], recorded: int | None) -> int:
    if query is None and recorded is None and len(names) > 1:
        raise InputError(
            "the weights don't record which feature is the query, and a wrong one would run without complaint",
            f"Give --query with one of {listed(names)}.",
        )
    if query is None:
        return recorded or 0
    if query not in names:
        raise InputError(f"--query names {query}, but the features are {listed(names)}", suggestion(query, names))
    return names.index(query)


def query_among(query: str | None, features: Sequence[Feature], catalog: Catalog, recorded: int | None) -> int:
    """Like `query_position`, for a query that may go by another of its names."""
    aliases = [feature.name for feature in features if query is not None and feature.entry in catalog.named(query)]
    return query_position(aliases[0] if len(aliases) == 1 else query, [feature.name for feature in features], recorded)
