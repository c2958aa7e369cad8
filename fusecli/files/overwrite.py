"""Which existing files a run may replace."""

import json
import os
import stat
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

from fusecli.base import limits
from fusecli.base.errors import FileError, FusecliError, os_errors_as
from fusecli.files.atomic import Destination
from fusecli.files.formats import PARQUET, split_name
from fusecli.files.inputs import STANDARD_STREAM, Input, open_input
from fusecli.files.provenance import METADATA_KEY, RESULT_OPERATIONS, Record, from_metadata

FileId = tuple[int, int]
# The writer puts the record first, so even a result that is cut short can be recognised.
_RECORD_START = f'{{"__metadata__":{{"{METADATA_KEY}":'.encode()
FORCE_HINT = "Choose another name, or add --force to replace it."


def file_id(status: os.stat_result) -> FileId:
    """The same for every name of a file."""
    return status.st_dev, status.st_ino


def file_ids(paths: Iterable[str | int]) -> set[FileId]:
    found = set()
    for path in paths:
        with suppress(OSError):
            found.add(file_id(os.stat(path)))
    return found


def holds_data(to: Destination, protected: Collection[FileId]) -> bool:
    """Whether writing there would lose anything. It is an error if that would be one of the run's inputs."""
    # The shell may have opened standard output on an input.
    status = Destination("/dev/stdout").status if to.path == STANDARD_STREAM else to.status
    if status is None:
        return False
    if stat.S_ISDIR(status.st_mode):
        raise FileError("this is a folder, so a file can't be written under its name", "Choose another name.", to.path)
    if stat.S_ISREG(status.st_mode) and file_id(status) in protected:
        cause = "this is an input of the run, and inputs are never overwritten"
        raise FileError(cause, "Choose another output.", to.path)
    return not to.is_stream and status.st_size > 0


def earlier_record(path: str) -> Record | None:
    """The record of an earlier result; an empty one if the file ends inside it; None if the file is something else."""
    if split_name(path)[1] == PARQUET:
        with suppress(FusecliError), open_input(Input(path, "")) as source:
            record = from_metadata(source.metadata)
            return record if record.get("operation") in RESULT_OPERATIONS else None
        return None
    with os_errors_as(path), open(path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if file.read(len(_RECORD_START)) != _RECORD_START or length > limits.HEADER_BYTES:
            return None
        text = file.read(length).decode(errors="replace")
    try:
        record = json.loads(json.JSONDecoder().raw_decode(text)[0])
        return record if record["operation"] in RESULT_OPERATIONS else None
    except (ValueError, TypeError, KeyError, RecursionError):
        return {} if len(_RECORD_START) + len(text) < length else None


def check_replaceable(
    to: Destination, sources: Sequence[Record] | None, force: bool, protected: Collection[FileId]
) -> None:
    """With `sources`, the name was derived from theirs, so only a result of the same sources is replaced."""
    if not holds_data(to, protected) or force:
        return
    earlier = earlier_record(to.path)
    if earlier is None:
        raise FileError("this file exists, and it doesn't record being a result of fusecli", FORCE_HINT, to.path)
    if sources is None or not earlier:
        return
    before, now = (
        [one.get("path") for one in some if "side" not in one] for some in (earlier.get("sources", []), sources)
    )
    if before != now or None in now:
        origin = ", ".join(name or "a pipe" for name in before[:3])
        raise FileError(f"this file holds the result of another input ({origin})", FORCE_HINT, to.path)
