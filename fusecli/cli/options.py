"""The options that commands share, each declared once. A function here turns a group of them into one value."""

import re
from typing import Annotated, Any, Literal, NamedTuple

import typer

from fusecli.backends.choice import Placement
from fusecli.base import dtypes
from fusecli.base.cores import usable_cores
from fusecli.base.errors import UsageError
from fusecli.batch.destinations import check_output_name
from fusecli.batch.discovery import InputOptions
from fusecli.batch.run import BatchOptions
from fusecli.cli.command import Group
from fusecli.files.writer import is_npy
from fusecli.rows.mask_names import AUTOMATIC
from fusecli.rows.options import LAYOUTS, OutputOptions, Selection
from fusecli.rows.padding import MaskKind

Texts = list[str] | None


def option(panel: str, *names: str, help: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel, **settings)


def _inputs(
    paths: Annotated[
        Texts,
        typer.Argument(
            metavar="INPUT",
            help="Files (safetensors, sharded index, .npy, .npz, .pt), folders, or - for standard input.",
            show_default=False,
        ),
    ] = None,
    files_from: Annotated[
        str | None, option("Inputs", "--files-from", metavar="FILE|-", help="Read input names from a list, one a line.")
    ] = None,
    null: Annotated[
        bool, option("Inputs", "-0", "--null", help="The list's names end in NUL, as from find -print0.")
    ] = False,
    join: Annotated[
        bool, option("Inputs", "--join", help="Read all inputs as one set of tensors; ALIAS=PATH names an input.")
    ] = False,
) -> InputOptions:
    if null and files_from is None:
        raise UsageError("-0 is for --files-from", "Give --files-from FILE, or --files-from - for standard input.")
    return InputOptions(tuple(paths or ()), files_from, null, join)


def _per_feature(texts: Texts, flag: str, pattern: str, expected: str) -> list[tuple[str | None, str]]:
    values: dict[str | None, str] = {}
    for feature, _, value in (text.rpartition("=") for text in texts or ()):
        if not re.fullmatch(pattern, value := value.lower().replace("_", "-")):
            raise UsageError(f"{flag} can't be '{value}'", f"Give [FEATURE=]VALUE, where the value is {expected}.")
        if values.setdefault(feature or None, value) != value:
            raise UsageError(
                f"{flag} is given two values for {feature or 'all features'}", "Write FEATURE=VALUE for each."
            )
    return list(values.items())


def _selection(
    features: Annotated[
        Texts,
        option("Tensors", "--features", metavar="A,B,C", help="The tensors to use, in order. Globs work; repeatable."),
    ] = None,
    layout: Annotated[
        Texts,
        option("Tensors", "--layout", metavar="[FEATURE=]LAYOUT", help=f"How it is stored: {', '.join(LAYOUTS)}."),
    ] = None,
    mask: Annotated[
        Texts, option("Padding", "--mask", metavar="[FEATURE=]NAME", help="A mask in which nonzero is real.")
    ] = None,
    padding_mask: Annotated[
        Texts, option("Padding", "--padding-mask", metavar="[FEATURE=]NAME", help="A mask in which nonzero is padding.")
    ] = None,
    lengths: Annotated[
        Texts, option("Padding", "--lengths", metavar="[FEATURE=]NAME", help="Each row's number of real steps.")
    ] = None,
    mask_stride: Annotated[
        Texts, option("Padding", "--mask-stride", metavar="[FEATURE=]N", help="Take every Nth step of the mask.")
    ] = None,
    no_mask: Annotated[
        bool, option("Padding", "--no-mask", help="There is no padding: ignore the file's masks.")
    ] = False,
    empty_rows: Annotated[
        Literal["error", "zero"], option("Padding", "--empty-rows", help="What a row with nothing real gives.")
    ] = "error",
) -> Selection:
    by_kind: dict[MaskKind, Texts] = {"mask": mask, "padding-mask": padding_mask, "lengths": lengths}
    masks = tuple((kind, text) for kind, texts in by_kind.items() for text in texts or ())
    if no_mask and (masks or mask_stride):
        raise UsageError(
            f"--no-mask contradicts --{masks[0][0] if masks else 'mask-stride'}", "Drop one of the two flags."
        )
    strides = _per_feature(mask_stride, "--mask-stride", "[1-9][0-9]{0,5}", "a whole number from 1 to 999999")
    return Selection(
        features=tuple(features or ()),
        layouts=tuple(_per_feature(layout, "--layout", "|".join(LAYOUTS), f"one of {', '.join(LAYOUTS)}")),
        masks=masks,
        strides=tuple((feature, int(stride)) for feature, stride in strides),
        no_mask=no_mask,
        zero_empty_rows=empty_rows == "zero",
    )


class Reporting(NamedTuple):
    json: bool
    quiet: bool

    @property
    def for_people(self) -> bool:
        return not (self.json or self.quiet)


def _reporting(
    as_json: Annotated[bool, option("Report", "--json", help="Print a line of JSON for each job instead.")] = False,
    quiet: Annotated[bool, option("Report", "-q", "--quiet", help="Print nothing on success.")] = False,
) -> Reporting:
    return Reporting(as_json, quiet)


def _threads(
    threads: Annotated[
        int | None,
        option("Where it runs", "--threads", min=1, metavar="N", help="Threads in all; by default, the usable cores."),
    ] = None,
) -> int:
    return min(threads or usable_cores(), usable_cores())


Inputs = Annotated[InputOptions, Group(_inputs)]
Tensors = Annotated[Selection, Group(_selection)]
Report = Annotated[Reporting, Group(_reporting)]
Threads = Annotated[int, Group(_threads)]
Device = Annotated[
    str,
    option(
        "Where it runs",
        "--device",
        metavar="auto|cpu|cuda[:N]",
        help="auto takes a GPU only for work that repays its start.",
    ),
]
Force = Annotated[
    bool, option("Output", "--force", help="Replace a file that isn't an earlier result. Never an input.")
]


class RunOptions(NamedTuple):
    inputs: InputOptions
    path: str | None
    selection: Selection
    output: OutputOptions
    placement: Placement
    threads: int
    batch: BatchOptions
    reporting: Reporting


def _batch(
    jobs: Annotated[
        int | None,
        option("Batches", "-j", "--jobs", min=1, metavar="N", help="Files at once; by default, the usable cores."),
    ] = None,
    fail_fast: Annotated[bool, option("Batches", "--fail-fast", help="Stop at the first failure.")] = False,
    shard: Annotated[
        str | None, option("Batches", "--shard", metavar="I/N", help="Run every Nth job from I, counted from 0.")
    ] = None,
    merge: Annotated[bool, option("Batches", "--merge", help="Write the batch as one file, in input order.")] = False,
    scheduler: Annotated[
        str | None, option("Batches", "--scheduler", metavar="ADDRESS", help="Run the jobs on a Dask cluster.")
    ] = None,
) -> BatchOptions:
    numbers = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", "0/1" if shard is None else shard)
    if not numbers or int(numbers[1]) >= int(numbers[2]):
        raise UsageError(f"--shard can't be '{shard}'", "Give I/N with I from 0 to N-1, such as 0/4.")
    if scheduler == "":
        raise UsageError("--scheduler is empty", "Give an address such as tcp://HOST:8786; is a shell variable unset?")
    if merge and (shard or scheduler):
        raise UsageError(
            f"--merge can't be used with {'--shard' if shard else '--scheduler'}",
            "Write a folder of results, and merge that.",
        )
    return BatchOptions(jobs, fail_fast, (int(numbers[1]), int(numbers[2])), merge, scheduler)


def _run(
    inputs: Inputs,
    selection: Tensors,
    *,
    keep: Annotated[
        Texts, option("Tensors", "--keep", metavar="A,B", help="Copy these per-row tensors into the result.")
    ] = None,
    path: Annotated[
        str | None,
        option(
            "Output",
            "-o",
            "--output",
            metavar="FILE|FOLDER|-",
            help="A .safetensors or .npy file; a folder for a batch.",
        ),
    ] = None,
    output_name: Annotated[
        str | None, option("Output", "--output-name", metavar="NAME", help="The result tensor's name.")
    ] = None,
    dtype: Annotated[
        Literal["float16", "bfloat16", "float32", "float64"] | None,
        option("Output", "--dtype", metavar="DTYPE", help="float16, bfloat16, float32 or float64."),
    ] = None,
    allow_nonfinite: Annotated[
        bool, option("Output", "--allow-nonfinite", help="Write NaN and infinity instead of failing.")
    ] = False,
    force: Force = False,
    dry_run: Annotated[bool, option("Output", "--dry-run", help="Report the plan and write nothing.")] = False,
    batch: Annotated[BatchOptions, Group(_batch)],
    resume: Annotated[
        bool, option("Batches", "--resume", help="Skip results whose input, options and weights are unchanged.")
    ] = False,
    device: Device = "auto",
    backend: Annotated[
        Literal["auto", "numpy", "torch", "cupy"],
        option("Where it runs", "--backend", metavar="NAME", help="auto, numpy, torch or cupy."),
    ] = "auto",
    threads: Threads,
    reporting: Report,
) -> RunOptions:
    path = "-" if path == "/dev/stdout" else path
    check_output_name(path)
    if resume and batch.merge:
        raise UsageError(
            "--merge can't be used with --resume", "Write a folder of results with --resume, and merge that."
        )
    if (
        path
        and is_npy(path)
        and (flag := "--resume" if resume else "--keep" if keep else dtype == "bfloat16" and "--dtype bfloat16")
    ):
        raise UsageError(f"{flag} needs more than a .npy file can hold", "Write a .safetensors file instead.")
    if output_name in ("", "__metadata__", *AUTOMATIC):
        raise UsageError(f"--output-name can't be '{output_name}'", "Choose another name.")
    output = OutputOptions(
        output_name, dtypes.from_common_name(dtype) if dtype else None, allow_nonfinite, force, dry_run, resume
    )
    selection = selection._replace(keep=tuple(keep or ()))
    return RunOptions(inputs, path, selection, output, Placement(device.lower(), backend), threads, batch, reporting)


Running = Annotated[RunOptions, Group(_run)]
