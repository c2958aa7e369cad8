"""The `aggregate` command that gives the features of probe's best candidate."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from fusecli.aggregate.recipe import Recipe
from fusecli.cli.reading_options import Reading
from fusecli.learning.pooled import AS_IT_IS
from fusecli.learning.probe import Probed
from fusecli.rows.feature import Feature
from fusecli.rows.options import Selection


def aggregate_command(probed: Probed, reading: Reading, recipe: Recipe, target: str, is_batch: bool) -> list[str]:
    by_name = {feature.name: feature for feature in probed.features}
    for candidate in probed.candidates:  # any one feature can be aggregated, so this ends
        chosen = [by_name[name] for name in candidate.features]
        own = (
            Recipe((AS_IT_IS,))
            if candidate.mode == AS_IT_IS
            else Recipe((candidate.mode,), skip=recipe.skip, skip_last=recipe.skip_last)
        )
        if len({feature.has_steps for feature in chosen}) == 1 or own.passes_pooled:
            break
    selection = _for_features(reading.selection, chosen, probed.features)
    words = ["fusecli", "aggregate", *reading._replace(selection=selection).words(), "--mode", candidate.mode]
    for flag, count in (("--skip", own.skip), ("--skip-last", own.skip_last)):
        words += [flag, str(count)] if count else []
    return [*words, "--keep", target, *(["--merge", "-o", "all.aggregated.safetensors"] if is_batch else [])]


def _for_features(selection: Selection, chosen: Sequence[Feature], features: Sequence[Feature]) -> Selection:
    """A lone tensor may have another name in each file, so its layers are picked by position."""
    is_one_tensor = len({feature.entry.whole for feature in features}) == 1
    if len(features) == 1:
        return selection
    if is_one_tensor and not selection.features:
        return selection._replace(layers=",".join(feature.name.rpartition(".")[2] for feature in chosen))

    def is_for_others(pattern: str | None) -> bool:
        def matches(some: Sequence[Feature]) -> bool:
            entries = [entry for feature in some for entry in (feature.entry, feature.entry.whole)]
            return any(
                name == pattern or fnmatchcase(name, pattern or "") for e in entries for name in (e.name, e.own_name)
            )

        return pattern is not None and matches(features) and not matches(chosen)

    names = [feature.name for feature in chosen]
    masks = tuple(
        (kind, text) for kind, text in selection.masks if "=" not in text or not is_for_others(text.partition("=")[0])
    )
    # The others' masks lie unused now, and would stop the run.
    bare = [
        f for f in chosen if f.has_steps and not f.masks and not f.is_unpadded and len(masks) < len(selection.masks)
    ]
    return selection._replace(
        features=tuple(names) if any("," in name for name in names) else (",".join(names),),
        layers="",
        masks=(*masks, *dict.fromkeys(("mask", f"{feature.entry.whole.name}=none") for feature in bare)),
        strides=tuple(
            pair for pair in selection.strides if not is_for_others(pair[0]) and any(f.masks for f in chosen)
        ),
    )
