"""The `aggregate` command that gives the features of probe's best candidate."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from fusecli.aggregate.recipe import Recipe
from fusecli.cli.reading_options import Reading
from fusecli.learning.corpus import Labelling
from fusecli.learning.pooled import AS_IT_IS
from fusecli.learning.probe import Candidate, Probed
from fusecli.rows.feature import Feature
from fusecli.rows.options import Selection


def best_to_aggregate(probed: Probed, recipe: Recipe) -> Candidate:
    """Under some recipes, aggregate takes no feature without steps beside one with. It takes any one alone."""
    has_steps = {feature.name: feature.has_steps for feature in probed.features}

    def is_possible(candidate: Candidate) -> bool:
        is_mixed = len({has_steps[name] for name in candidate.features}) > 1
        return not is_mixed or replace(recipe, modes=(candidate.mode,)).passes_pooled

    return next(filter(is_possible, probed.candidates))


def aggregate_command(
    candidate: Candidate, probed: Probed, reading: Reading, recipe: Recipe, labelling: Labelling, is_batch: bool
) -> list[str]:
    chosen = [feature for feature in probed.features if feature.name in candidate.features]
    selection = _for_features(reading.selection, chosen, probed)
    words = ["fusecli", "aggregate", *reading._replace(selection=selection).words(), "--mode", candidate.mode]
    for flag, count in (("--skip", recipe.skip), ("--skip-last", recipe.skip_last)):
        if count and candidate.mode != AS_IT_IS:
            words += [flag, str(count)]
    # With the split and the groups, so that whatever is trained on the result holds out the same rows.
    for text in _name_lists([name for names in labelling.columns.values() for name in names]):
        words += ["--keep", text]
    return [*words, "--merge", "-o", "best.aggregated.safetensors"] if is_batch else words


def _name_lists(names: Sequence[str]) -> tuple[str, ...]:
    """Values for a flag that splits at commas."""
    return tuple(names) if any("," in name for name in names) else (",".join(names),)


def _for_features(selection: Selection, chosen: Sequence[Feature], probed: Probed) -> Selection:
    features = probed.features
    if len(chosen) == len(features):
        # Unlike probe, aggregate doesn't by default take 2-D tensors beside others, nor count them for --layers.
        are_defaults = not selection.layers and len({feature.has_steps for feature in chosen}) == 1
        if are_defaults or selection.row_per_tensor or not probed.has_same_names:
            return selection
    if selection.row_per_tensor or not probed.has_same_names:
        return selection._replace(layers=",".join(_position(feature, features, selection) for feature in chosen))
    named = selection._replace(features=_name_lists([feature.name for feature in chosen]), layers="")
    return _without_others_masks(named, chosen, features)


def _position(feature: Feature, features: Sequence[Feature], selection: Selection) -> str:
    """Among those that --layers picks from: one for each input, or a lone tensor's layers."""
    if not selection.layers:
        return str(features.index(feature))
    return str(feature.entry.origin) if selection.row_per_tensor else feature.name.rpartition(".")[2]


def _without_others_masks(selection: Selection, chosen: Sequence[Feature], features: Sequence[Feature]) -> Selection:
    def is_for_others(pattern: str | None) -> bool:
        return pattern is not None and _matches(pattern, features) and not _matches(pattern, chosen)

    masks = [(kind, text) for kind, text in selection.masks if "=" not in text or not is_for_others(text.split("=")[0])]
    if len(masks) < len(selection.masks):  # those tensors lie unused now, and would stop the run
        bare = [f.entry.whole.name for f in chosen if f.has_steps and not f.masks and not f.is_unpadded]
        masks += [("mask", f"{name}=none") for name in dict.fromkeys(bare)]
    has_masks = any(feature.masks for feature in chosen)
    strides = tuple(pair for pair in selection.strides if has_masks and not is_for_others(pair[0]))
    return selection._replace(masks=tuple(masks), strides=strides)


def _matches(pattern: str, features: Sequence[Feature]) -> bool:
    entries = [entry for feature in features for entry in (feature.entry, feature.entry.whole)]
    names = [name for entry in entries for name in (entry.name, entry.own_name)]
    return any(name == pattern or fnmatchcase(name, pattern) for name in names)
