"""Reading a file as the files were read that some weights were trained on."""

from collections.abc import Sequence

from fusecli.files.provenance import Record
from fusecli.rows.catalog import Catalog, Entry
from fusecli.rows.layouts import NAMED_LAYOUTS
from fusecli.rows.options import Selection
from fusecli.rows.padding import NO_STRIDE, Stride


def recorded_layers(reading: Sequence[Record]) -> list[str] | None:
    """The features' numbers, if they were all layers of one tensor."""
    parts = [record["name"].rpartition(".") for record in reading if "L" in record["layout"]]
    are_layers = len(parts) == len(reading) and all(number.isdigit() for _, _, number in parts)
    return [number for _, _, number in parts] if are_layers and len({whole for whole, _, _ in parts}) == 1 else None


def with_recorded(selection: Selection, reading: Sequence[Record], names: Sequence[str], catalog: Catalog) -> Selection:
    """Add the flags that `reading` stands for, unless flags say otherwise. `names` are the features' present ones."""
    layouts, masks, strides = list(selection.layouts), list(selection.masks), list(selection.strides)
    is_alone = len(reading) == 1 or recorded_layers(reading) is not None
    for record, name in zip(reading, names, strict=False):
        entry = _stored_tensor(catalog, name, is_alone=is_alone, rank=record.get("rank"))
        if entry is None or len(entry.tensor.shape) != record.get("rank", len(entry.tensor.shape)):
            continue
        is_default = record["layout"] == NAMED_LAYOUTS[0] and len(entry.tensor.shape) <= 3
        if not is_default and not _is_among([feature for feature, _ in selection.layouts], entry, catalog):
            layouts.append((entry.name, record["layout"]))
        flagged = [
            text.partition("=")[0] if "=" in text and kind != "pad-value" else None for kind, text in selection.masks
        ]
        if selection.no_mask or _is_among(flagged, entry, catalog):
            continue
        for mask in record["masks"]:
            is_own_value = mask["kind"] == "pad-value" and record["name"].startswith(mask["name"])
            tensor = entry.name if is_own_value else mask["name"]
            if not catalog.named(tensor):
                continue
            masks.append((mask["kind"], f"{tensor}={mask['value']}" if "value" in mask else f"{entry.name}={tensor}"))
            stride = Stride(mask["stride"], mask.get("window", 1))
            if stride != NO_STRIDE and not _is_among([feature for feature, _ in selection.strides], entry, catalog):
                strides.append((entry.name, stride))
    return selection._replace(
        layouts=tuple(dict.fromkeys(layouts)), masks=tuple(dict.fromkeys(masks)), strides=tuple(dict.fromkeys(strides))
    )


def _stored_tensor(catalog: Catalog, name: str, is_alone: bool, rank: int | None) -> Entry | None:
    """The one that holds the feature `name`, which may be one of its layers. A lone feature may have any name."""
    found = catalog.named(name) or catalog.named(name.rpartition(".")[0])
    if not found and is_alone:
        floats = (entry for entry in catalog.entries if entry.tensor.dtype.kind == "float")
        found = [entry for entry in floats if len(entry.tensor.shape) == rank and not catalog.is_column(entry)]
    return found[0].whole if len(found) == 1 else None


def _is_among(patterns: Sequence[str | None], entry: Entry, catalog: Catalog) -> bool:
    """Whether any of some flags' FEATURE parts covers `entry`."""
    return any(pattern is None or entry in (catalog.named(pattern) or catalog.globbed(pattern)) for pattern in patterns)
