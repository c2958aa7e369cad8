"""Every failure that a user can cause: a file, a cause with its values, and a remedy."""

import errno
import os


class FusecliError(Exception):
    exit_status = 1

    def __init__(self, cause: str, hint: str = "", file: str | None = None) -> None:
        super().__init__(cause)
        self.cause, self.hint, self.file = cause, hint, file

    @property
    def problem(self) -> str:
        file = self.file if self.file is None or self.file == self.file.strip() != "" else f"'{self.file}'"
        return f"{file}: {self.cause}" if file else self.cause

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


class blame_file:
    """A context that names `file` in errors that name no other."""

    def __init__(self, file: str) -> None:
        self._file = file

    def __enter__(self) -> None:
        pass

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, InputError | FileError):
            error.file = error.file or self._file


class os_errors_as(blame_file):
    """Also puts the system's errors into our words, as a `failure` of `file`."""

    def __init__(self, file: str, failure: str = "unreadable") -> None:
        self._file, self._failure = file, failure

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if error is None:
            return
        if isinstance(error, OSError) and not isinstance(error, BrokenPipeError):
            hint = _REMEDIES.get(error.errno or 0, "Check the path and its disk.")
            raise FileError(f"{self._failure}: {(error.strerror or str(error)).lower()}", hint, self._file) from error
        super().__exit__(_type, error, _traceback)


def as_fusecli_error(error: Exception, file: str | None = None) -> FusecliError:
    """Any failure as a message. It drops the traceback, which would keep the failed job's arrays alive."""
    if isinstance(error, FusecliError):
        return type(error)(error.cause, error.hint, error.file)
    if isinstance(error, MemoryError):
        return FusecliError(
            "out of memory", "Use fewer --jobs, or save the input as safetensors, which is streamed.", file
        )
    if os.environ.get("FUSECLI_TRACEBACK"):
        raise error
    hint = "This is a bug in fusecli; FUSECLI_TRACEBACK=1 shows where."
    return FusecliError(f"unexpected {type(error).__name__}: {error}", hint, file)
