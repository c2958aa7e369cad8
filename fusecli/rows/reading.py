"""How features were read, as results and trained weights record it."""

from collections.abc import Sequence

from fusecli.base.errors import InputError
from fusecli.files.provenance import Record
from fusecli.rows.catalog import Catalog
from fusecli.rows.feature import Feature
from fusecli.rows.options import Selection
from fusecli.rows.selection import per_feature


def describe_reading(feature: Feature) -> Record:
    masks = [{"name": mask.entry.name, "kind": mask.kind, "stride": mask.stride} for mask in feature.masks]
    return {"name": feature.name, "layout": feature.layout, "masks": masks}


def check_reading(
    trained: Sequence[Record], features: Sequence[Feature], catalog: Catalog, selection: Selection
) -> None:
    """This file may be stored otherwise than the training files, so their flags are asked for and not assumed."""
    layout_of = per_feature(selection.layouts, catalog, "--layout")
    named = {text.rpartition("=")[2] for _, text in selection.masks}
    for before, feature in zip(trained, features, strict=False):
        if before["layout"] != "batch-first" and not layout_of(feature.entry):
            raise InputError(
                f"the weights were trained on files read with --layout {feature.name}={before['layout']}",
                "Give the same if this file is stored like them, and otherwise --layout batch-first.",
            )
        now = describe_reading(feature)["masks"]
        if selection.no_mask or any(named & {mask.entry.name, mask.entry.own_name} for mask in feature.masks):
            continue
        for mask in before["masks"]:
            if mask not in now and catalog.named(mask["name"]) and mask["name"] not in named:
                stride = f" --mask-stride {feature.name}={mask['stride']}" * (mask["stride"] > 1)
                raise InputError(
                    f"the weights were trained with --{mask['kind']} {feature.name}={mask['name']}{stride}, "
                    f"and this file holds {mask['name']} too",
                    "Give the same flag, another for this file's padding, or --no-mask if there is none.",
                )
