"""Stopping on files whose tensors could be read in several ways, each of which would give plausible numbers."""

import os
from collections import Counter
from collections.abc import Sequence

from fusecli.base.errors import Choice, InputError
from fusecli.base.text import listed, shape_text
from fusecli.files.source import Source
from fusecli.rows.catalog import Catalog, Entry
from fusecli.rows.feature import Feature
from fusecli.rows.id_signs import may_name_rows
from fusecli.rows.layouts import layout_choice
from fusecli.rows.mask_names import AUTOMATIC_OFFSETS
from fusecli.rows.options import Selection
from fusecli.rows.packing import cuts_into_longer_rows

MODEL_OUTPUTS = ("last_hidden_state", "pooler_output", "logits")
_ROW_LABELS = {"label", "labels", "sample_ids", "y", "target", "targets"}
_LISTS_OF_LENGTHS = (".len", ".lengths")
_TABLES = ("parquet", "arrow")
_WIDEST_USUAL = 1 << 15  # a longer first axis counts rows or steps
_MOST_CHOICES = 6
_NOT_POOLED = Choice(("--mode", "none"), "its rows are samples that are pooled already")


def check(
    features: Sequence[Feature], floats: Sequence[Entry], catalog: Catalog, selection: Selection, pools: bool
) -> None:
    """`floats` are all the tensors that could have been features."""
    for feature in features:
        if feature.axes == "BTD" and not feature.layout:
            _refuse_tokens_first(feature, catalog)
            _refuse_packed_layers(feature, catalog)
    if selection.features or len(floats) == 1:
        return
    _refuse_model_outputs(features)
    if not selection.layouts:
        _refuse_nested_lists(features, catalog)
        if pools:
            _refuse_states_beside_pooled(features, floats, catalog)


def _refuse_tokens_first(feature: Feature, catalog: Catalog) -> None:
    for name in ("token_ids", "input_ids"):
        ids = catalog.beside(feature.entry.origin, name)
        if ids and ids.tensor.shape == feature.entry.tensor.shape[:1] and catalog.may_be_mask(ids):
            raise InputError(
                f"{feature.name} is {shape_text(feature.entry.tensor.shape)}, and {ids.name} has a token for each "
                "entry of its first axis",
                choices=[layout_choice("TLD", certain=True), layout_choice("batch-first")],
            )


def _refuse_packed_layers(feature: Feature, catalog: Catalog) -> None:
    shape = feature.entry.tensor.shape
    for name in AUTOMATIC_OFFSETS:
        offsets = catalog.beside(feature.entry.origin, name)
        if offsets and catalog.may_be_mask(offsets) and cuts_into_longer_rows(offsets.tensor, shape[0]):
            raise InputError(
                f"{feature.name} is {shape_text(shape)}, and {offsets.name} would cut its first axis into rows",
                choices=[
                    Choice(("--layout", "TLD"), "it is (all rows' steps, layers or heads, width)", certain=True),
                    layout_choice("batch-first"),
                ],
            )


def _features_choice(name: str) -> Choice:
    return Choice(("--features", name), f"you want {name}")


def _refuse_model_outputs(features: Sequence[Feature]) -> None:
    stored = list(dict.fromkeys(feature.entry.whole for feature in features))
    per_input = Counter(entry.origin for entry in stored)
    if outputs := [entry for entry in stored if per_input[entry.origin] > 1 and entry.last_name in MODEL_OUTPUTS]:
        others = [entry.name for entry in stored if entry not in outputs]
        stacks = dict.fromkeys(
            f"{name.rpartition('.')[0]}.*" if name[-1].isdigit() and "." in name else name for name in others
        )
        raise InputError(
            f"this is a model's whole output, which holds the same states twice ({listed(e.name for e in stored)})",
            choices=[_features_choice(name) for name in [outputs[0].name, *stacks][:_MOST_CHOICES]],
        )


def _refuse_nested_lists(features: Sequence[Feature], catalog: Catalog) -> None:
    nested = [f.name for f in features if f.entry.own_name in catalog.sources[f.entry.origin].in_nested_lists]
    if nested:
        *outer, _, last = nested[-1].split(".")
        prefix = "".join(f"{name}." for name in outer)
        raise InputError(
            f"its tensors are in a list of lists ({listed(nested, 4)}), whose two levels may mean anything",
            "Choose others with --features.",
            choices=[
                Choice(
                    ("--features", f"{prefix}*.{last}", "--combine", "steps"),
                    "they are the steps and the layers that generate() returns, and you want the last layer",
                )
            ],
        )


def _refuse_states_beside_pooled(features: Sequence[Feature], floats: Sequence[Entry], catalog: Catalog) -> None:
    sequences = [feature for feature in features if feature.has_steps]
    widths: Counter[tuple[int, ...]] = Counter(
        (feature.entry.origin, feature.samples, feature.width) for feature in sequences
    )
    chosen = {feature.entry.whole for feature in sequences}
    for entry in (entry for entry in floats if entry not in chosen):
        if widths[(entry.origin, *entry.tensor.shape)] > 1 and not catalog.records[entry.origin]:
            raise InputError(
                f"{listed(f.name for f in sequences)} lie beside {entry.name} {shape_text(entry.tensor.shape)}, "
                "as in a model's whole output, which holds the same states in several forms",
                "For several, separate the names with commas.",
                choices=[_features_choice(feature.name) for feature in sequences[:_MOST_CHOICES]],
            )


def refuse_possible_batch(entry: Entry, catalog: Catalog, selection: Selection) -> None:
    """A 2-D tensor is about to be pooled as one sample."""
    source, rows = catalog.sources[entry.origin], entry.tensor.shape[0]
    described = f"{entry.name} is {shape_text(entry.tensor.shape)}"
    beside = (other for other in catalog.entries if other.origin == entry.origin and other is not entry)
    labels = [other.name for other in beside if other.tensor.shape[:1] == (rows,) and _labels_rows(other)]
    if labels or source.format in _TABLES:
        sign = f"{labels[0]} has an entry for each of its rows" if labels else "those are the rows of a table"
        raise InputError(f"{described}, and {sign}", choices=[_NOT_POOLED, layout_choice("TD")])
    if not selection.masks and (path := lengths_beside(source)):
        packed = Choice(("--lengths", path), "it holds all rows' steps, end to end", certain=True)
        raise InputError(f"{described}, and {path} lies beside it", choices=[packed, layout_choice("TD")])


def _labels_rows(entry: Entry) -> bool:
    """Tools keep many kinds of *_ids for each token, so those don't count."""
    return entry.last_name in _ROW_LABELS or (may_name_rows(entry) and not entry.last_name.endswith("_ids"))


def lengths_beside(source: Source) -> str | None:
    """The path of the list that fairseq writes beside a packed .npy file."""
    if source.format == "npy":
        for end in _LISTS_OF_LENGTHS:
            if os.access(path := source.path.removesuffix(".npy") + end, os.F_OK):
                return path
    return None


def several_matrices_error(entries: Sequence[Entry]) -> InputError:
    lengths, widths = (set(along) for along in zip(*(entry.tensor.shape for entry in entries), strict=True))
    rows = Choice(("--row-per-tensor",), "each is a sample", certain=len(lengths) > 2)
    layers = Choice(("--layout", "TD"), "they are layers or scales of one sample")
    if len(lengths) > 1:
        choices = [rows] if len(widths) == 1 else []
        if len(entries) <= _MOST_CHOICES:
            choices += [_features_choice(entry.name) for entry in entries]
    elif len(widths) == 1:
        choices = [rows, layers, _NOT_POOLED]
    else:
        choices = [_NOT_POOLED, layers]
        if len(widths) > 2 and max(lengths) <= _WIDEST_USUAL:
            choices.append(Choice(("--row-per-tensor", "--layout", "DT"), "each is a sample of (width, time)"))
    described = listed((f"{entry.name} {shape_text(entry.tensor.shape)}" for entry in entries), _MOST_CHOICES)
    hint = "--features chooses among them"
    if not any("--row-per-tensor" in choice.flags for choice in choices):
        hint += ", and --row-per-tensor takes each of one width as a sample"
    return InputError(f"several tensors could be (time, width): {described}", f"{hint}.", choices=choices)


def no_feature_error(catalog: Catalog) -> InputError:
    contents = listed(f"{e.name} {e.tensor.dtype.name} {shape_text(e.tensor.shape)}" for e in catalog.entries)
    vectors = [
        entry for entry in catalog.entries if entry.tensor.dtype.kind == "float" and len(entry.tensor.shape) == 1
    ]
    choices = []
    if len(vectors) > 1 and len({entry.tensor.shape for entry in vectors}) == 1:
        choices = [Choice(("--row-per-tensor", "--mode", "none"), "each vector is a sample that is pooled already")]
    elif vectors:
        choices = [Choice(("--layout", "D", "--mode", "none"), "the file is one sample that is pooled already")]
    return InputError(
        f"no tensor can be a feature (it holds: {contents})",
        "Features are floating-point tensors, by default of two or more axes.",
        choices=choices,
    )


def not_a_feature_error(entry: Entry) -> InputError:
    dtype, shape = entry.tensor.dtype, shape_text(entry.tensor.shape)
    if dtype.name == "void16":
        return InputError(
            f"{entry.name} {shape} holds two-byte voids, which is how NumPy saves bfloat16, without saying so",
            "Save it with safetensors or torch.save, or as x.astype('float32').",
        )
    return InputError(
        f"{entry.name} is {dtype.name} {shape}, which can't be a feature",
        "Features are floating-point: F64, F32, F16, BF16, F8_E4M3 or F8_E5M2. They have two or more axes, "
        "unless --layout D says that a vector is one sample. Choose others with --features.",
    )
