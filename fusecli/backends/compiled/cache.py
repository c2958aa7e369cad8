"""Keeping machine code between runs, since compiling takes up to a tenth of a job that lasts under a second.

A cache that is missing, damaged or can't be written costs only that time.
"""

import os
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

_DIGEST_BYTES = 32


class Code(NamedTuple):
    parameters: int
    machine_code: bytes


@cache
def _sources() -> bytes:
    """Of all that writes kernels, their constants included. Hashing these is much quicker than writing a kernel."""
    folder = Path(__file__).parent
    return b"".join(path.read_bytes() for path in [folder.with_name("base.py"), *sorted(folder.glob("*.py"))])


class CachedCode:
    def __init__(self, description: str) -> None:
        """`description` is everything that the code depends on, beside this package's sources."""
        caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self._path = Path(caches, "fusecli", sha256(description.encode() + _sources()).hexdigest())

    def load(self) -> Code | None:
        if not self._path.is_absolute():  # there is no home folder
            return None
        with suppress(OSError), open(self._path, "rb") as file:
            status = os.fstat(file.fileno())
            # It is going to be run, so nobody else may have been able to write it.
            if status.st_uid == os.geteuid() and not status.st_mode & 0o022:
                digest, data = file.read(_DIGEST_BYTES), file.read()
                return Code(data[0], data[1:]) if digest == self._digest(data) else None
        return None

    def save(self, code: Code) -> None:
        if not self._path.is_absolute():
            return
        data = bytes([code.parameters]) + code.machine_code
        with suppress(OSError):
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._path.unlink(missing_ok=True)
            with open(os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(self._digest(data) + data)

    def _digest(self, data: bytes) -> bytes:
        return sha256(self._path.name.encode() + data).digest()
