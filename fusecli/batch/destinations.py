"""Where each job's result goes."""

import os
import sys
from functools import cache

from fusecli.base.errors import FileError, UsageError
from fusecli.batch.discovery import Found
from fusecli.engine.job import Job
from fusecli.files.formats import split_name
from fusecli.files.inputs import STANDARD_STREAM, is_stream


def check_output_name(output: str | None) -> None:
    if output == "":
        raise UsageError("-o is empty", "Give a file or a folder; is a shell variable unset?")
    if output == STANDARD_STREAM and sys.stdout.isatty():
        raise UsageError(
            "-o - would write tensors to the terminal", "Pipe or redirect standard output, or name a file."
        )
    if output and split_name(output)[1] not in (None, "safetensors", "npy") and not os.path.isdir(output):
        raise UsageError(
            f"results can't be written in the format of {output}", "Use a name that ends in .safetensors or .npy."
        )


def is_folder_name(output: str | None) -> bool:
    return output is not None and output != STANDARD_STREAM and (output.endswith(os.sep) or os.path.isdir(output))


def assign_outputs(found: Found, output: str | None, result_name: str, merge: bool) -> list[Job]:
    if merge:
        if output is None or is_folder_name(output):
            raise UsageError("--merge writes one file", "Name it with -o FILE.")
        return [Job(inputs, output, named=True) for inputs in found.groups]
    if not found.batch and not is_folder_name(output):
        (inputs,) = found.groups
        return [Job(inputs, output or f"{inputs[0].stem}.{result_name}.safetensors", named=output is not None)]
    if output is None or is_stream(output) or (split_name(output)[1] and not os.path.isdir(output)):
        raise UsageError(
            "a batch writes one result for each input, so it needs -o FOLDER",
            "For one file, add --merge to stack the results' rows, or --join to read the inputs as one set of tensors.",
        )
    if os.path.exists(output) and not os.path.isdir(output):
        raise FileError("this is a file, but a batch is written to a folder", "Choose another -o.", output)
    return _mirrored(found, output)


def _mirrored(found: Found, output: str) -> list[Job]:
    root = os.path.commonpath([os.path.abspath(folder) for folder in found.folders])
    mirror = cache(lambda folder: os.path.normpath(os.path.join(output, os.path.relpath(folder or ".", root))))
    jobs: dict[str, Job] = {}
    for inputs in found.groups:
        first = inputs[0]
        folder, stem = mirror(os.path.dirname(first.path)), split_name(first.path)[0]
        if first.spool is not None:
            folder, stem = output, first.stem
        job = Job(inputs, os.path.join(folder, f"{stem}.safetensors"))
        if job.output in jobs:
            raise FileError(
                f"two inputs would both be written here: {jobs[job.output].label} and {job.label}",
                "Name each input once, or run those of one stem with different -o folders.",
                job.output,
            )
        jobs[job.output] = job
    return list(jobs.values())
