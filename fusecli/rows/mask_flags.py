"""The tensors that --mask, --padding-mask, --lengths, --offsets and --pad-value name."""

import os
import re
from typing import NamedTuple

from fusecli.files.number_lists import read_number_list
from fusecli.files.tensors import Tensor
from fusecli.rows.catalog import Catalog, Entry
from fusecli.rows.options import Selection
from fusecli.rows.padding import MaskKind

NO_PADDING = "none"


class MaskFlag(NamedTuple):
    kind: MaskKind
    feature: Entry | None  # None if the flag names no feature
    mask: Entry | None  # None for --mask FEATURE=none, and for the value with which a feature itself is padded
    pad_value: float = 0

    def is_for(self, entry: Entry) -> bool:
        return self.feature is entry or self.feature is entry.whole


def mask_flags(catalog: Catalog, selection: Selection) -> list[MaskFlag]:
    flags: list[MaskFlag] = []
    for kind, text in selection.masks:
        flags += _pad_values(catalog, text) if kind == "pad-value" else _masks(catalog, kind, text)
    return flags


def _pad_values(catalog: Catalog, text: str) -> list[MaskFlag]:
    name, _, value = text.rpartition("=")
    if not name:
        return [MaskFlag("pad-value", None, None, float(value))]
    return [
        MaskFlag("pad-value", entry, None, float(value))
        if entry.tensor.dtype.kind == "float"
        else MaskFlag("pad-value", None, entry, float(value))
        for entry in catalog.matching(name, "--pad-value")
    ]


def _masks(catalog: Catalog, kind: MaskKind, text: str) -> list[MaskFlag]:
    if catalog.named(text) or "=" not in text or os.path.isfile(text):
        return [MaskFlag(kind, None, _mask(catalog, kind, text, None))]
    splits = [(text[: sign.start()], text[sign.end() :]) for sign in re.finditer("=", text)]
    pattern, name = next((split for split in splits if catalog.named(split[0])), splits[0])
    features = catalog.matching(pattern, f"--{kind}")
    if not catalog.named(pattern):  # a glob, which may match masks too
        features = [entry for entry in features if entry.tensor.dtype.kind == "float"] or features
    return [MaskFlag(kind, feature, _mask(catalog, kind, name, feature)) for feature in features]


def _mask(catalog: Catalog, kind: MaskKind, name: str, feature: Entry | None) -> Entry | None:
    if feature and (beside := catalog.beside(feature.origin, name)):
        return beside
    if not catalog.named(name):
        if kind == "mask" and name == NO_PADDING:
            return None
        if kind in ("lengths", "offsets") and os.path.isfile(name):
            return Entry(name, name, feature.origin if feature else 0, _list_in_file(catalog, name))
    return catalog.one(name, f"--{kind}")


def _list_in_file(catalog: Catalog, path: str) -> Tensor:
    source = next((source for source in catalog.side_sources if source.path == path), None)
    if source is None:
        catalog.side_sources.append(source := read_number_list(path))
    return source.tensors[path]
