"""How the values in a result were made, so that unlike results aren't stacked, trained on together, or confused."""

from collections.abc import Sequence
from typing import Any

from fusecli.files.provenance import RESULT_OPERATIONS, Record

Recipe = dict[str, Any]
# Options that don't change the values, or that may differ between files that belong together.
_IMMATERIAL = {"features", "keep", "dtype", "empty_rows", "allow_nonfinite", "attention", "query", "pad"}
_IMMATERIAL |= {"on", "no_mask", "row_per_tensor", "missing"}


def recipe_of(record: Record) -> Recipe | None:
    """None for a file that says nothing of how its values were made."""
    options = record.get("options")
    if record.get("operation") not in RESULT_OPERATIONS or not isinstance(options, dict):
        return None
    recipe = {name: value for name, value in options.items() if value and name not in _IMMATERIAL}
    names = [feature["name"] for feature in options.get("features", ())]
    if len(names) > 1:
        recipe["features"] = names
    if weights := record.get("weights"):
        recipe["weights"] = weights["digest"][:19]
        if options.get("query") in names[1:]:
            recipe["query"] = options["query"]
    inputs = record.get("made_from") or [None]
    if recipe == {"modes": ["none"]}:  # a copy, as in a merge of results
        return inputs[0]
    return recipe | {"of": inputs} if any(inputs) else recipe


def first_conflict(ours: Sequence[Recipe | None], theirs: Sequence[Recipe | None]) -> tuple[str, str] | None:
    """Two recipes in words, if those of any one feature differ."""
    for left, right in zip(ours, theirs, strict=False):
        if left and right:
            names = [name for name in {*left, *right} - {"of"} if left.get(name) != right.get(name)]
            if names:
                return _in_words(left, sorted(names)), _in_words(right, sorted(names))
            if found := first_conflict(left.get("of", ()), right.get("of", ())):
                return found
    return None


def _in_words(recipe: Recipe, names: Sequence[str]) -> str:
    words = []
    for name in names:
        value, label = recipe.get(name), "mode" if name == "modes" else name.replace("_", "-")
        text = ",".join(map(str, value)) if isinstance(value, list) else value
        words.append(f"no {label}" if value is None else label if value is True else f"{label} {text}")
    return ", ".join(words)
