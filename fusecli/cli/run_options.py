"""The options for results and batches, shared by aggregate and fuse."""

import re
from typing import Annotated, Literal, NamedTuple

from fusecli.backends.choice import Placement
from fusecli.base import dtypes
from fusecli.base.errors import UsageError
from fusecli.batch.destinations import output_format
from fusecli.batch.run import BatchOptions, RunOptions
from fusecli.cli.command import Group
from fusecli.cli.options import Device, Force, Report, Reporting, Texts, Threads, option
from fusecli.cli.reading_options import Read
from fusecli.engine.plan import OutputOptions
from fusecli.files.results import OFFSETS, NpyResult
from fusecli.rows.mask_names import AUTOMATIC


def _batch(
    jobs: Annotated[
        int | None,
        option("Batches", "-j", "--jobs", min=1, metavar="N", help="Files at once; by default, the usable cores."),
    ] = None,
    fail_fast: Annotated[bool, option("Batches", "--fail-fast", help="Stop at the first failure.")] = False,
    shard: Annotated[
        str | None, option("Batches", "--shard", metavar="I/N", help="Run every Nth job from I, counted from 0.")
    ] = None,
    scheduler: Annotated[
        str | None, option("Batches", "--scheduler", metavar="ADDRESS", help="Run the jobs on a Dask cluster.")
    ] = None,
) -> BatchOptions:
    numbers = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", "0/1" if shard is None else shard)
    if not numbers or int(numbers[1]) >= int(numbers[2]):
        raise UsageError(f"--shard can't be '{shard}'", "Give I/N with I from 0 to N-1, such as 0/4.")
    if scheduler == "":
        raise UsageError("--scheduler is empty", "Give an address such as tcp://HOST:8786; is a shell variable unset?")
    return BatchOptions(jobs, fail_fast, (int(numbers[1]), int(numbers[2])), scheduler)


class Running(NamedTuple):
    options: RunOptions
    reporting: Reporting


def _running(
    *,
    reading: Read,
    path: Annotated[
        str | None,
        option(
            "Output",
            "-o",
            "--output",
            metavar="FILE|FOLDER|-",
            help=".safetensors, .npy, .parquet or .csv; or a folder.",
        ),
    ] = None,
    merge: Annotated[bool, option("Output", "--merge", help="Write all inputs' rows as one file, in order.")] = False,
    keep: Annotated[
        Texts, option("Output", "--keep", metavar="A,B", help="Copy these per-row tensors or columns into the result.")
    ] = None,
    dtype: Annotated[
        Literal["float16", "bfloat16", "float32", "float64"] | None,
        option("Output", "--dtype", metavar="DTYPE", help="float16, bfloat16, float32 or float64."),
    ] = None,
    force: Force = False,
    dry_run: Annotated[bool, option("Output", "--dry-run", help="Report the plan and write nothing.")] = False,
    output_name: Annotated[
        str | None, option("Output", "--output-name", metavar="NAME", help="The result tensor's name.")
    ] = None,
    allow_nonfinite: Annotated[
        bool, option("Output", "--allow-nonfinite", help="Write NaN and infinity instead of failing.")
    ] = False,
    resume: Annotated[
        bool, option("Batches", "--resume", help="Skip results whose input, options and weights are unchanged.")
    ] = False,
    batch: Annotated[BatchOptions, Group(_batch)],
    device: Device = "auto",
    backend: Annotated[
        Literal["auto", "numpy", "torch", "cupy"],
        option("Where it runs", "--backend", metavar="NAME", help="auto, numpy, torch or cupy."),
    ] = "auto",
    threads: Threads,
    reporting: Report,
) -> Running:
    path = "-" if path == "/dev/stdout" else path
    format = output_format(path)
    for flag, is_given in (("--resume", resume), ("--shard", batch.shard != (0, 1)), ("--scheduler", batch.scheduler)):
        if merge and is_given:
            raise UsageError(
                f"--merge can't be used with {flag}", f"Write a folder of results with {flag}, and merge that."
            )
    is_npy = format is NpyResult
    beyond = {
        "--resume": resume and not format.can_resume,
        "--keep": keep and is_npy,
        "--dtype bfloat16": dtype == "bfloat16" and is_npy,
    }
    for flag, is_beyond in beyond.items():
        if is_beyond:
            hint = "Write a .safetensors file instead."
            raise UsageError(f"{flag} needs more than a {format.suffix} file can hold", hint)
    if output_name in ("", "__metadata__", OFFSETS, *AUTOMATIC):
        raise UsageError(f"--output-name can't be '{output_name}'", "Choose another name.")
    result_dtype = dtypes.from_common_name(dtype) if dtype else None
    output = OutputOptions(output_name, result_dtype, format, allow_nonfinite, force, dry_run, resume, merge)
    selection, placement = reading.selection._replace(keep=tuple(keep or ())), Placement(device.lower(), backend)
    return Running(
        RunOptions(reading.inputs, path, selection, output, placement, threads, batch, reporting.json), reporting
    )


Runs = Annotated[Running, Group(_running)]
