"""Pairing a file's features with a checkpoint's projections."""

from collections.abc import Sequence

from fusecli.base.errors import InputError
from fusecli.base.text import listed
from fusecli.fusion.model import Checkpoint, Design, Model
from fusecli.fusion.shapes import ORDER_HINT, check_shapes
from fusecli.rows.catalog import Catalog
from fusecli.rows.contents import Contents, read_contents
from fusecli.rows.feature import Feature
from fusecli.rows.options import Selection
from fusecli.rows.recorded import recorded_layers, with_recorded
from fusecli.rows.selection import Needs

RANKS = (2, 3, 4)


def read_features(
    checkpoint: Checkpoint | None, catalog: Catalog, selection: Selection, token_by_token: bool
) -> Contents:
    """In the order that the checkpoint takes them; for new weights, as chosen."""
    saved = checkpoint.saved if checkpoint else None
    widths = checkpoint.weights.widths if checkpoint else ()
    is_named, is_by_position = (
        bool(selection.features or selection.layers),
        bool(selection.layers and not selection.features),
    )
    if saved:
        selection = _as_saved(saved, catalog, selection)

    def confirms_4d(shape: Sequence[int]) -> bool:
        return len(shape) == 4 and shape[-1] in widths and shape[-1] != shape[-2]

    def arrange(features: list[Feature]) -> list[Feature]:
        if checkpoint and not selection.features and not selection.layers:
            features = _order_by_width(features, widths)
        names = [feature.name for feature in features]
        check_shapes(names, [feature.shape for feature in features], token_by_token)
        if saved and is_by_position:
            _refuse_other_layers(saved, features, catalog)
        if saved and is_named:
            check_positions(saved, names, [[entry.name for entry in catalog.named(name)] for name in saved.features])
        return features

    return read_contents(catalog, selection, Needs(RANKS, token_by_token, confirms_4d=confirms_4d), arrange=arrange)


def _as_saved(saved: Model, catalog: Catalog, selection: Selection) -> Selection:
    given = catalog.split(selection.features)
    names = given if len(given) == len(saved.features) and not selection.layers else saved.features
    selection = with_recorded(selection, saved.training.reading or (), names, catalog)
    if selection.features or selection.layers or selection.row_per_tensor:
        return selection
    has_layers = any("L" in layout for _, layout in selection.layouts)
    absent = [
        name
        for name in names
        if not catalog.named(name) and not (has_layers and catalog.named(name.rpartition(".")[0]))
    ]
    if not absent:
        return selection._replace(features=saved.features)
    # A lone tensor may have any name.
    if has_layers and (layers := recorded_layers(saved.training.reading or ())):
        return selection._replace(layers=",".join(layers))
    if len(names) == 1:
        layer = names[0].rpartition(".")[2]
        return selection._replace(layers=layer) if has_layers and layer.isdigit() else selection
    raise InputError(
        f"the weights are for {listed(names)}, and {listed(absent)} isn't among the tensors "
        f"({listed(entry.name for entry in catalog.entries)})",
        "If the tensors were renamed, give --features in the weights' order.",
    )


def _refuse_other_layers(saved: Model, features: Sequence[Feature], catalog: Catalog) -> None:
    """A model's layers have one width, so the wrong ones would run without complaint."""
    names, layers = [feature.name for feature in features], recorded_layers(saved.training.reading or ())
    if layers and all(feature.entry is not feature.entry.whole for feature in features):
        are_others = [name.rpartition(".")[2] for name in names] != layers
    else:
        are_others = all(map(catalog.named, saved.features)) and tuple(names) != saved.features
    if are_others:
        raise InputError(
            f"--layers picks {listed(names)}, but the weights are for {listed(saved.features)}",
            "Drop --layers. If you mean to apply the weights to others, name those with --features.",
        )


def _order_by_width(features: Sequence[Feature], widths: Sequence[int]) -> list[Feature]:
    matches = [[feature for feature in features if feature.width == width] for width in widths]
    if len(set(widths)) == len(widths) and all(len(match) == 1 for match in matches):
        return [match[0] for match in matches]
    present = listed(f"{feature.name} ({feature.width})" for feature in features)
    verdict = "admit several orders" if all(matches) and len(features) >= len(widths) else "don't match"
    raise InputError(
        f"the weights take features of widths {listed(widths)}, and those of {present} {verdict}", ORDER_HINT
    )


def check_positions(saved: Model, names: Sequence[str], recorded: Sequence[Sequence[str]]) -> None:
    """`recorded` has the present names of each feature that the weights record."""
    for position, aliases in enumerate(recorded):
        for given, name in enumerate(names):
            if given != position and list(aliases) == [name]:
                raise InputError(
                    f"--features puts {name} in position {given + 1}, but the weights record {listed(saved.features)}",
                    "Use that order, or drop --features. If the record is wrong, import the checkpoint again.",
                )


def with_query_named(design: Design, contents: Contents) -> Design:
    """A query may be given by another of its names."""
    entries = contents.catalog.named(design.query) if design.query is not None else []
    aliases = [feature.name for feature in contents.features if feature.entry in entries]
    return design._replace(query=aliases[0]) if len(aliases) == 1 else design


def imported(checkpoint: Checkpoint, design: Design, names: Sequence[str]) -> Model:
    """The model, where no file shows the features and only their `names` are known."""
    widths = checkpoint.weights.widths
    if not names and checkpoint.saved:
        names = checkpoint.saved.features
    if len(set(names)) != len(widths) or len(names) != len(widths):
        raise InputError(
            f"the weights take features of widths {listed(widths)}, and the names given are {listed(names)}",
            "Give --features with a different name for each, in that order.",
        )
    if checkpoint.saved:
        check_positions(checkpoint.saved, names, [[name] for name in checkpoint.saved.features])
    return checkpoint.resolve(design, names)
