"""The options that say what to read and how, shared by aggregate, fuse, probe and fit."""

import re
from collections.abc import Callable
from typing import Annotated, Literal, NamedTuple

import typer

from fusecli.base.errors import UsageError
from fusecli.batch.discovery import InputOptions
from fusecli.cli.command import Group
from fusecli.cli.options import Texts, option, split_names
from fusecli.rows.layouts import NAMED_LAYOUTS, parse_layout
from fusecli.rows.options import Selection
from fusecli.rows.padding import MaskKind, parse_stride

_LAYER = r"\s*(-?\d{1,9}|(-?\d{1,9})?:(-?\d{1,9})?(:-?[1-9]\d{0,8})?)\s*"
_IDS = "Ids and tables"


def _per_feature[T](texts: Texts, flag: str, parse: Callable[[str], T]) -> tuple[tuple[str | None, T], ...]:
    values: dict[str | None, T] = {}
    for feature, _, text in (text.rpartition("=") for text in texts or ()):
        if values.setdefault(feature or None, parse(text)) != parse(text):
            raise UsageError(
                f"{flag} is given two values for {feature or 'all features'}", "Write FEATURE=VALUE for each."
            )
    return tuple(values.items())


def _layout(text: str) -> str:
    if layout := parse_layout(text):
        return layout
    raise UsageError(
        f"--layout can't be '{text}'",
        "Give a letter for each stored axis (B rows, T steps, D width, L layers), as in TD or LBTD; "
        f"or one of {', '.join(NAMED_LAYOUTS)}.",
    )


def _check_pad_value(text: str) -> None:
    try:
        float(text.rpartition("=")[2])
    except ValueError:
        raise UsageError(
            f"--pad-value can't be '{text}'", "Give [TENSOR=]NUMBER, as in 0, nan or input_ids=1."
        ) from None


def selection_of(
    features: Annotated[
        Texts, option("Tensors", "--features", metavar="A,B,C", help="The tensors to use, in order. Globs work.")
    ] = None,
    layout: Annotated[
        Texts,
        option(
            "Tensors",
            "--layout",
            metavar="[FEATURE=]AXES",
            help="The stored axes, as in TD or LBTD: B rows, T steps, D width, L layers.",
        ),
    ] = None,
    layers: Annotated[
        str | None, option("Tensors", "--layers", metavar="0,-1|-4:", help="Pick among the features by position.")
    ] = None,
    row_per_tensor: Annotated[
        bool, option("Tensors", "--row-per-tensor", help="Each (time, width) tensor is one sample.")
    ] = False,
    mask: Annotated[
        Texts, option("Padding", "--mask", metavar="[FEATURE=]NAME", help="A mask in which nonzero is real; or none.")
    ] = None,
    padding_mask: Annotated[
        Texts, option("Padding", "--padding-mask", metavar="[FEATURE=]NAME", help="A mask in which nonzero is padding.")
    ] = None,
    lengths: Annotated[
        Texts, option("Padding", "--lengths", metavar="[FEATURE=]NAME", help="Each row's number of real steps.")
    ] = None,
    offsets: Annotated[
        Texts,
        option("Padding", "--offsets", metavar="[FEATURE=]NAME", help="Where the rows of a packed feature begin."),
    ] = None,
    pad_value: Annotated[
        Texts, option("Padding", "--pad-value", metavar="[TENSOR=]V", help="Steps or token ids that are V are padding.")
    ] = None,
    mask_stride: Annotated[
        Texts,
        option(
            "Padding", "--mask-stride", metavar="[FEATURE=]N[:W]", help="A step covers W samples of the mask, every N."
        ),
    ] = None,
    no_mask: Annotated[bool, option("Padding", "--no-mask", help="Use no mask that a flag doesn't name.")] = False,
    empty_rows: Annotated[
        Literal["error", "zero"],
        option("Padding", "--empty-rows", metavar="error|zero", help="What a row with nothing real gives."),
    ] = "error",
) -> Selection:
    by_kind: dict[MaskKind, Texts] = {"mask": mask, "padding-mask": padding_mask, "lengths": lengths}
    by_kind |= {"offsets": offsets, "pad-value": pad_value}
    for text in pad_value or ():
        _check_pad_value(text)
    if layers is not None and not all(re.fullmatch(_LAYER, word) for word in layers.split(",")):
        raise UsageError(f"--layers can't be '{layers}'", "Give positions or slices as in Python, such as 0,-1 or -4:.")
    return Selection(
        features=tuple(features or ()),
        layers="".join((layers or "").split()),
        layouts=_per_feature(layout, "--layout", _layout),
        row_per_tensor=row_per_tensor,
        masks=tuple((kind, text) for kind, texts in by_kind.items() for text in texts or ()),
        strides=_per_feature(mask_stride, "--mask-stride", parse_stride),
        no_mask=no_mask,
        zero_empty_rows=empty_rows == "zero",
    )


class Reading(NamedTuple):
    inputs: InputOptions
    selection: Selection

    def words(self) -> list[str]:
        """The arguments that gave it."""
        inputs, selection = self.inputs, self.selection
        pairs = [("--files-from", inputs.files_from), ("--table", inputs.table), ("--on", ",".join(selection.on))]
        pairs += [("--missing", selection.missing.replace("error", "")), ("--layers", selection.layers)]
        pairs += [("--features", text) for text in selection.features]
        pairs += [(f"--{kind}", text) for kind, text in selection.masks]
        for flag, values in (("--layout", selection.layouts), ("--mask-stride", selection.strides)):
            pairs += [(flag, f"{feature}={value}" if feature else str(value)) for feature, value in values]
        pairs.append(("--empty-rows", "zero" if selection.zero_empty_rows else None))
        switches = {"-0": inputs.null, "--join": inputs.join, "--row-per-tensor": selection.row_per_tensor}
        switches |= {"--no-mask": selection.no_mask, "--allow-mixed": selection.allow_mixed}
        paths = [f"./{path}" if path.startswith("-") and path != "-" else path for path in inputs.paths]
        flags = [word for flag, value in pairs if value for word in (flag, value)]
        return [*paths, *(flag for flag, is_on in switches.items() if is_on), *flags]


def _reading(
    selection: Annotated[Selection, Group(selection_of)],
    paths: Annotated[
        Texts,
        typer.Argument(
            metavar="INPUT",
            help="Files (safetensors, .npy, .npz, .pt, .pkl, HDF5, Parquet, Arrow), folders, or - for standard input.",
            show_default=False,
        ),
    ] = None,
    table: Annotated[
        str | None,
        option(_IDS, "--table", metavar="FILE", help="A CSV, TSV or Parquet table whose columns join the rows."),
    ] = None,
    on: Annotated[
        Texts, option(_IDS, "--on", metavar="NAME[,NAME]", help="The ids that match rows, for --table and --join.")
    ] = None,
    missing: Annotated[
        Literal["error", "drop", "mask"],
        option(_IDS, "--missing", metavar="error|drop|mask", help="What becomes of a row without its partner."),
    ] = "error",
    join: Annotated[
        bool, option("Inputs", "--join", help="Read all inputs as one set of tensors; ALIAS=PATH names an input.")
    ] = False,
    files_from: Annotated[
        str | None, option("Inputs", "--files-from", metavar="FILE|-", help="Read input names from a list, one a line.")
    ] = None,
    null: Annotated[
        bool, option("Inputs", "-0", "--null", help="The list's names end in NUL, as from find -print0.")
    ] = False,
    allow_mixed: Annotated[
        bool, option("Inputs", "--allow-mixed", help="Accept results that fusecli made in different ways.")
    ] = False,
) -> Reading:
    if null and files_from is None:
        raise UsageError("-0 is for --files-from", "Give --files-from FILE, or --files-from - for standard input.")
    if (on or missing != "error") and not join and table is None:
        raise UsageError(
            f"{'--on' if on else '--missing'} is for matching rows", "Add --table FILE or --join, or drop it."
        )
    inputs = InputOptions(tuple(paths or ()), files_from, null, join, table, missing)
    return Reading(inputs, selection._replace(on=split_names(on), missing=missing, allow_mixed=allow_mixed))


Read = Annotated[Reading, Group(_reading)]
