"""Every failure that a user can cause: a file, a cause with its values, and a remedy.

A message names an option as the command line does; `fusecli.base.spelling` respells it for Python.
"""

import errno
import os
from collections.abc import Sequence
from typing import NamedTuple

from fusecli.base.text import shell_words


class Choice(NamedTuple):
    """One way out of an error. The hint words it, and `inspect` follows it."""

    flags: Sequence[str]
    condition: str  # what must be true of the file for the flags to be right
    certain: bool = False  # the file leaves little doubt, so `inspect` gives no alternative


def hint_from(ways: Sequence[str], further_hint: str) -> str:
    if not ways:
        return further_hint
    alternatives = ways[0] if len(ways) == 1 else f"{'; '.join(ways[:-1])}; or {ways[-1]}"
    return f"Add {alternatives}. {further_hint}".strip()


class FusecliError(Exception):
    exit_status = 1

    def __init__(self, cause: str, hint: str = "", file: str | None = None, choices: Sequence[Choice] = ()) -> None:
        super().__init__(cause)
        self.cause, self.file, self.choices = cause, file, choices
        self.further_hint = hint  # beyond the choices
        self.hint = hint_from([f"{shell_words(choice.flags)} if {choice.condition}" for choice in choices], hint)

    @property
    def problem(self) -> str:
        if self.file is None:
            return self.cause
        is_hard_to_see = not self.file or self.file != self.file.strip()
        return f"'{self.file}': {self.cause}" if is_hard_to_see else f"{self.file}: {self.cause}"

    def __str__(self) -> str:
        return f"{self.problem}. {self.hint}" if self.hint else self.problem


class UsageError(FusecliError, ValueError):
    """A fault that is visible from the options alone."""

    exit_status = 2


class InputError(FusecliError, ValueError):
    """Tensors or weights that don't fit the request."""


class FileError(FusecliError):
    """A file that can't be read or written."""


class DeviceError(FusecliError):
    """A device that is missing or out of memory."""


_REMEDIES = {
    errno.ENOENT: "Check the path.",
    errno.EACCES: "Check the permissions of the file and its folder.",
    errno.ENOSPC: "Free some space, or choose another disk. Earlier results are intact.",
    errno.EDQUOT: "Free some of your quota, or choose another disk. Earlier results are intact.",
    errno.EFBIG: "Raise the file size limit (ulimit -f), or choose another disk. Earlier results are intact.",
    errno.EMFILE: "Raise the limit on open files (ulimit -n).",
}


def unreadable(file: str, error: OSError, failure: str = "unreadable") -> FileError:
    hint = _REMEDIES.get(error.errno or 0, "Check the path and its disk.")
    return FileError(f"{failure}: {(error.strerror or str(error)).lower()}", hint, file)


class blame_file:
    """A context that names `file` in errors that name no other."""

    def __init__(self, file: str) -> None:
        self._file = file

    def __enter__(self) -> None:
        pass

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if error is not None and isinstance(error, InputError | FileError):
            error.file = error.file or self._file


class os_errors_as(blame_file):
    """Also puts the system's errors into our words, as a `failure` of `file`."""

    def __init__(self, file: str, failure: str = "unreadable") -> None:
        self._file, self._failure = file, failure

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if error is None:
            return
        if isinstance(error, OSError) and not isinstance(error, BrokenPipeError):
            raise unreadable(self._file, error, self._failure) from error
        super().__exit__(_type, error, _traceback)


def as_fusecli_error(error: Exception, file: str | None = None) -> FusecliError:
    """Any failure as a message. It drops the traceback, which would keep the failed job's arrays alive."""
    if isinstance(error, FusecliError):
        return type(error)(error.cause, error.hint, error.file)
    if isinstance(error, MemoryError):
        return FusecliError("out of memory", "Use fewer --jobs or --threads, or give the process more memory.", file)
    if isinstance(error, OSError) and error.errno == errno.EMFILE:  # any import can meet this
        return FusecliError("too many open files", _REMEDIES[errno.EMFILE], file)
    if os.environ.get("FUSECLI_TRACEBACK"):
        raise error
    hint = "This is a bug in fusecli; FUSECLI_TRACEBACK=1 shows where."
    return FusecliError(f"unexpected {type(error).__name__}: {error}", hint, file)
