"""Opening an input, whatever its format, and whether it is a file or a pipe."""

import os
import shutil
import stat
import sys
from contextlib import ExitStack
from typing import NamedTuple

from fusecli.base.errors import UsageError, os_errors_as
from fusecli.files.formats import identify, split_name
from fusecli.files.safetensors_reader import read_index, read_safetensors
from fusecli.files.source import Source

STANDARD_STREAM = "-"


class Input(NamedTuple):
    path: str
    stem: str
    spool: int | None = None  # the descriptor of a temporary file that holds what came through a pipe


def find_input(path: str, spools: ExitStack, stem: str | None = None) -> Input:
    """The input at `path`. A pipe is read to its end, into a file that lasts as long as `spools`."""
    if not is_stream(path):
        return Input(path, stem or split_name(path)[0])
    import tempfile

    if path == STANDARD_STREAM and sys.stdin.isatty():
        raise UsageError("- means standard input, but that is a terminal", "Pipe a file in, or name one.")
    with os_errors_as(path, "can't be copied to the temporary folder (TMPDIR)"):
        spool = spools.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
        with (
            open(
                sys.stdin.fileno() if path == STANDARD_STREAM else path, "rb", closefd=path != STANDARD_STREAM
            ) as pipe,
            open(spool.fileno(), "wb", closefd=False) as copy,
        ):
            shutil.copyfileobj(pipe, copy, 1 << 20)
    return Input(path, stem or ("stdin" if path == STANDARD_STREAM else split_name(path)[0]), spool.fileno())


def is_stream(path: str) -> bool:
    """Whether `path` is "-", a pipe, a socket or a device such as /dev/null."""
    if path == STANDARD_STREAM:
        return True
    try:
        mode = os.stat(path).st_mode
    except OSError:
        return False
    return stat.S_ISFIFO(mode) or stat.S_ISCHR(mode) or stat.S_ISSOCK(mode)


def open_input(given: Input, checkpoint: bool = False) -> Source:
    """Read the header. The libraries for the rarer formats load only when one is met."""
    source = Source(given.path)
    try:
        with os_errors_as(given.path):
            file = source.open(given.path, given.spool)
            source.format = identify(file)
            if source.format == "safetensors":
                read_safetensors(source, file)
            elif source.format == "index":
                read_index(source, file)
            elif source.format == "torch":
                from fusecli.files.torch_reader import read_torch

                read_torch(source, file, given.stem, checkpoint)
            else:
                from fusecli.files.numpy_reader import read_npy, read_npz

                read_npy(source, file, given.stem) if source.format == "npy" else read_npz(source, file)
    except BaseException:
        source.close()
        raise
    return source
