"""Files that appear whole or not at all.

A file is written under a temporary name, locked, and renamed into place. The lock dies with its process, which
is how a later run tells the scraps of a killed run from the work of a living one.
"""

import fcntl
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from fusecli.base.errors import os_errors_as
from fusecli.base.signals import if_stopped
from fusecli.files.inputs import STANDARD_STREAM, is_stream

_SCRAP = re.compile(r"\.fusecli-[0-9a-f]{16}\.partial")


@contextmanager
def whole_file(path: str, last_check: Callable[[], None] = lambda: None) -> Iterator[int]:
    """A descriptor to write to. What it holds reaches `path` only if the block and `last_check` raise nothing."""
    with os_errors_as(path, "can't be written"), _spooled(path) if is_stream(path) else _renamed(path) as descriptor:
        yield descriptor
        last_check()


@contextmanager
def _renamed(path: str) -> Iterator[int]:
    target = _behind_link(path)
    if (folder := os.path.dirname(target)) and not os.path.isdir(folder):
        os.makedirs(folder, exist_ok=True)
    scrap = os.path.join(folder, f".fusecli-{os.urandom(8).hex()}.partial")
    with if_stopped(partial(os.unlink, scrap)):
        descriptor = _create_locked(scrap)
        try:
            yield descriptor
            # Network file systems report a full disk when a descriptor closes; the lock must outlive that.
            os.close(os.dup(descriptor))
            os.replace(scrap, target)
        except BaseException:
            with suppress(OSError):
                os.unlink(scrap)
            raise
        finally:
            os.close(descriptor)


def _behind_link(path: str) -> str:
    return os.path.realpath(path) if os.path.islink(path) else path


def _create_locked(path: str) -> int:
    while True:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        with suppress(OSError):  # a file system without locks, where no run can sweep either
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        if os.fstat(descriptor).st_nlink:  # else another run swept it before the lock was taken
            return descriptor
        os.close(descriptor)


@contextmanager
def _spooled(path: str) -> Iterator[int]:
    import tempfile

    with tempfile.TemporaryFile() as spool:
        yield spool.fileno()
        with open(
            sys.stdout.fileno() if path == STANDARD_STREAM else path, "wb", closefd=path != STANDARD_STREAM
        ) as out:
            shutil.copyfileobj(spool, out, 1 << 20)


def folder_of(path: str) -> str:
    """Where the temporary file for `path` is made."""
    return os.path.dirname(_behind_link(path)) or "."


def sweep(folder: str) -> None:
    """Remove what killed runs left in `folder`."""
    with suppress(OSError):
        for name in filter(_SCRAP.fullmatch, os.listdir(folder)):
            path = os.path.join(folder, name)
            with suppress(OSError), open(path, "r+b") as scrap:
                fcntl.flock(scrap, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.path.samestat(os.fstat(scrap.fileno()), os.stat(path)):  # else its run has made it anew
                    os.unlink(path)
