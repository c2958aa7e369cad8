"""Stopping on padding that no flag or automatic name accounts for.

Libraries disagree on what True means, so such a tensor can be neither used nor ignored.
"""

import re
from collections.abc import Collection, Sequence

from fusecli.base.errors import InputError
from fusecli.base.text import shape_text
from fusecli.rows.catalog import Catalog, Entry
from fusecli.rows.feature import Feature
from fusecli.rows.mask_names import MaskShapes, has_automatic_name, has_mask_word, last_word, outline


def refuse_unknown_masks(
    catalog: Catalog, features: Sequence[Feature], settled: Collection[str], accounted_for: Collection[Entry]
) -> None:
    """`settled` names the features whose masks a flag gave."""
    exposed = [feature for feature in features if feature.name not in settled]
    unmasked = [feature for feature in exposed if not feature.masks and len(feature.shape) > 2]
    shapes, chosen = MaskShapes(exposed), {feature.entry for feature in features}
    for entry in catalog.entries if exposed else ():
        if entry in accounted_for or not catalog.may_be_mask(entry):
            continue
        whole, _, index = entry.own_name.rpartition(".")
        if index.isdigit() and has_automatic_name(whole):  # from a list in a .pt file
            raise InputError(
                f"{whole} is saved as a list of pieces ({entry.name} and so on), which can't be read as padding",
                "Save it as one tensor; for a list with a mask for each scale, give --mask FEATURE=NAME; "
                "or use --no-mask.",
            )
        if last_word(entry) == "lengths":
            fitting = [feature for feature in unmasked if outline(entry.tensor.shape) == outline(feature.lengths_shape)]
            how = f"--lengths {entry.name}"
        elif has_mask_word(entry):
            fitting = shapes.fitting(entry)
            how = (
                f"--mask {entry.name} if nonzero is real, --padding-mask {entry.name} if nonzero is padding, "
                "--mask OTHER if another tensor marks the padding"
            )
        else:
            continue
        if fitting and (owner := _owner(entry, catalog)) and (owner in chosen or has_automatic_name(entry.own_name)):
            fitting = [feature for feature in fitting if feature.entry == owner]
        if fitting:
            raise InputError(
                f"{entry.name} {shape_text(entry.tensor.shape)} may mark padding in {fitting[0].name}, "
                "and its meaning is unknown",
                f"Give {how}, or --no-mask if there is no padding.",
            )


def _owner(entry: Entry, catalog: Catalog) -> Entry | None:
    """The tensor that `entry` is named after and could be for, as text_pad_mask is for text."""
    for separator in reversed(list(re.finditer(r"[_.]", entry.own_name))):
        found = catalog.beside(entry.origin, entry.own_name[: separator.start()])
        if found and found.tensor.dtype.kind == "float" and len(found.tensor.shape) > len(entry.tensor.shape):
            has_steps = len(found.tensor.shape) > 2 or last_word(entry) != "lengths"
            if has_steps and set(entry.tensor.shape) <= {1, *found.tensor.shape}:
                return found
    return None
