"""Files that appear whole or not at all.

A file is written under a temporary name and renamed into place. That name says which process on which machine is
writing, so that a later run can tell what a killed run left from the work of a living one. A lock couldn't: on some
network file systems it doesn't reach other machines.
"""

import itertools
import os
import re
import stat
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial

from fusecli.base.errors import os_errors_as, unreadable
from fusecli.base.signals import if_stopped
from fusecli.files.inputs import STANDARD_STREAM, is_stream_mode

_SCRAP = re.compile(r"\.fusecli-(?:([0-9a-f]{8})-([0-9]{1,9})-)?[0-9a-f]+\.partial")
_ABANDONED_SECONDS = 24 * 3600  # for another machine's files, whose writer can't be asked after
_serial_numbers = itertools.count(int.from_bytes(os.urandom(4)))


class Destination:
    """Where a file is to be written, and what is there now."""

    def __init__(self, path: str) -> None:
        self.path = self.target = path
        self.status = None if path == STANDARD_STREAM else _status(path, follow_links=False)
        if self.status and stat.S_ISLNK(self.status.st_mode):
            self.target, self.status = os.path.realpath(path), _status(path)
        self.is_stream = path == STANDARD_STREAM or bool(self.status and is_stream_mode(self.status.st_mode))

    @property
    def folder(self) -> str:
        folder, slash, _ = self.target.rpartition(os.sep)
        return folder or slash or "."

    def scratch_folder(self) -> str | None:
        """A folder on the disk that the file is for, which has room for it where TMPDIR may not."""
        folder = self.folder
        while not os.path.lexists(folder):
            folder = os.path.dirname(folder) or "."
        return None if self.is_stream else folder


def _status(path: str, follow_links: bool = True) -> os.stat_result | None:
    try:
        return os.stat(path, follow_symlinks=follow_links)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise unreadable(path, error, "can't be written") from error


@contextmanager
def whole_file(to: Destination, last_check: Callable[[], object] | None = None, sync: bool = False) -> Iterator[int]:
    """A descriptor to write to. What it holds is put in place only if the block and `last_check` raise nothing."""
    with os_errors_as(to.path, "can't be written"):
        if to.is_stream:
            yield from _spooled(to.path)
            return
        scrap = scrap_path(to.folder)
        with if_stopped(partial(os.unlink, scrap)):
            try:
                descriptor = _create(scrap, to.status)
                try:
                    yield descriptor
                    if sync:
                        os.fsync(descriptor)
                finally:
                    os.close(descriptor)  # where a network file system reports a full disk
                if last_check:
                    last_check()
                os.replace(scrap, to.target)
            except BaseException:
                with suppress(OSError):
                    os.unlink(scrap)
                raise
        if sync:
            _sync_folder(to.folder)


def _create(path: str, replaced: os.stat_result | None) -> int:
    """With the permissions of the file that it will replace, from the start."""
    flags, mode = os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if replaced else 0o666
    try:
        descriptor = os.open(path, flags, mode)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        descriptor = os.open(path, flags, mode)
    if replaced:
        mode = replaced.st_mode & 0o777
        if os.fstat(descriptor).st_gid != replaced.st_gid:
            try:
                os.fchown(descriptor, -1, replaced.st_gid)
            except OSError:
                mode &= 0o707 | (mode & 0o7) << 3  # another group gets no more than everyone had
        with suppress(OSError):  # some file systems have no permissions
            os.fchmod(descriptor, mode)
    return descriptor


def _sync_folder(folder: str) -> None:
    with suppress(OSError):  # not every file system can
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _spooled(path: str) -> Iterator[int]:
    import shutil
    import tempfile

    with tempfile.TemporaryFile() as spool:
        yield spool.fileno()
        os.lseek(spool.fileno(), 0, os.SEEK_SET)
        is_standard = path == STANDARD_STREAM
        with open(sys.stdout.fileno() if is_standard else path, "wb", closefd=not is_standard) as out:
            shutil.copyfileobj(spool, out, 1 << 20)


def check_writable(to: Destination) -> None:
    """Before long work whose result is written only at the end."""
    if folder := to.scratch_folder():
        with os_errors_as(to.path, "can't be written"):
            os.close(os.open(scrap := scrap_path(folder), os.O_WRONLY | os.O_CREAT | os.O_EXCL))
            os.unlink(scrap)


def scrap_path(folder: str) -> str:
    return f"{folder}/.fusecli-{_machine()}-{os.getpid()}-{next(_serial_numbers):x}.partial"


@cache
def _machine() -> str:
    """The same for processes that can see each other."""
    marks = [os.uname().nodename]
    with suppress(OSError):
        marks.append(os.readlink("/proc/self/ns/pid"))  # containers may share a name
    return f"{zlib.crc32(os.fsencode(' '.join(marks))):08x}"


def _is_running(pid: int) -> bool:
    with suppress(OSError), open(f"/proc/{pid}/stat", "rb") as status:
        return status.read().rpartition(b")")[2].split()[0] != b"Z"  # in a container, nothing may bury an orphan
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True


def sweep(folder: str) -> None:
    """Remove what killed runs left in `folder`."""
    with suppress(OSError):
        for scrap in filter(None, map(_SCRAP.fullmatch, os.listdir(folder))):
            path = os.path.join(folder, scrap[0])
            with suppress(OSError):
                if scrap[1] == _machine():
                    is_abandoned = not _is_running(int(scrap[2]))
                else:
                    is_abandoned = time.time() - os.stat(path).st_mtime > _ABANDONED_SECONDS
                if is_abandoned:
                    os.unlink(path)
