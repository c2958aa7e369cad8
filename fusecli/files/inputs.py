"""Opening an input, whatever its format, and whether it is a file or a pipe."""

import os
import stat
import sys
from contextlib import ExitStack
from typing import NamedTuple

from fusecli.base.errors import UsageError, os_errors_as
from fusecli.files.formats import identify, reader_of, split_name
from fusecli.files.source import Source

STANDARD_STREAM = "-"


class Input(NamedTuple):
    path: str
    stem: str
    spool: int | None = None  # the descriptor of a temporary file that holds what came through a pipe
    id: str = ""  # of a file that is one sample, where that isn't its stem
    is_stand_in: bool = False  # for a file of its folder that is missing


def find_input(path: str, spools: ExitStack, stem: str | None = None) -> Input:
    """The input at `path`. A pipe is read to its end, into a file that lasts as long as `spools`."""
    if not is_stream(path):
        return Input(path, stem or split_name(path)[0])
    import shutil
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
        return is_stream_mode(os.stat(path).st_mode)
    except OSError:
        return False


def is_stream_mode(mode: int) -> bool:
    return stat.S_ISFIFO(mode) or stat.S_ISCHR(mode) or stat.S_ISSOCK(mode)


def open_input(given: Input, checkpoint: bool = False) -> Source:
    """Read the header."""
    source = Source(given.path, given.stem, checkpoint)
    source.id, source.is_stand_in = given.id or given.stem, given.is_stand_in
    try:
        with os_errors_as(given.path):
            file = source.open(given.path, given.spool)
            format = identify(file)
            source.format = format.name
            reader_of(format)(source, file)
    except BaseException:
        source.close()
        raise
    return source
