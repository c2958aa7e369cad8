"""Where each job's result goes."""

import os
import sys
from functools import cache

from fusecli.base.errors import FileError, UsageError
from fusecli.batch.discovery import Found, common_parent
from fusecli.engine.job import Job
from fusecli.files.formats import split_name
from fusecli.files.inputs import STANDARD_STREAM, is_stream
from fusecli.files.results import SafetensorsResult, has_data_suffix, result_format


def output_format(output: str | None) -> type[SafetensorsResult]:
    if output == "":
        raise UsageError("-o is empty", "Give a file or a folder; is a shell variable unset?")
    if output == STANDARD_STREAM and sys.stdout.isatty():
        raise UsageError(
            "-o - would write tensors to the terminal", "Pipe or redirect standard output, or name a file."
        )
    return SafetensorsResult if output is None or is_folder_name(output) else result_format(output)


def is_folder_name(output: str | None) -> bool:
    return output is not None and output != STANDARD_STREAM and (output.endswith(os.sep) or os.path.isdir(output))


def assign_outputs(found: Found, output: str | None, result_name: str, merge: bool) -> list[Job]:
    if merge:
        if output is None or is_folder_name(output):
            raise UsageError("--merge writes one file", "Name it with -o FILE.")
        return [Job(inputs, output, True) for inputs in found.groups]
    if not found.batch and not is_folder_name(output):
        (inputs,) = found.groups
        return [Job(inputs, output or _file_name(f"{inputs[0].stem}.{result_name}"), named=output is not None)]
    if output is None or is_stream(output) or (has_data_suffix(output) and not os.path.isdir(output)):
        raise UsageError(
            "a batch writes one result for each input, so it needs -o FOLDER",
            "For one file, add --merge to stack the results' rows, or --join to read the inputs as one set of tensors.",
        )
    if os.path.exists(output) and not os.path.isdir(output):
        raise FileError("this is a file, but a batch is written to a folder", "Choose another -o.", output)
    return _mirrored(found, output)


def _file_name(stem: str) -> str:
    return (stem if stem.isascii() else os.fsdecode(stem.encode(errors="surrogateescape"))) + ".safetensors"


def _mirrored(found: Found, output: str) -> list[Job]:
    root = common_parent(found.folders)
    mirror = cache(lambda folder: os.path.normpath(os.path.join(output, os.path.relpath(folder or ".", root))) + os.sep)
    jobs: list[Job] = []
    by_output: dict[str, Job] = {}
    for inputs in found.groups:
        first = inputs[0]
        stem = first.stem if len(inputs) == 1 or first.spool is not None else split_name(first.path)[0]
        folder = os.path.join(output, "") if first.spool is not None else mirror(os.path.dirname(first.path))
        jobs.append(job := Job(inputs, (folder + _file_name(stem)).removeprefix("./")))
        rival = by_output.setdefault(job.output, job)
        if rival is not job and all(
            os.path.lexists(one.inputs[0].path) or one.inputs[0].spool is not None for one in (job, rival)
        ):
            raise FileError(
                f"two inputs would both be written here: {rival.label} and {job.label}",
                "Name each input once, or run those of one stem with different -o folders.",
                job.output,
            )
    return jobs
