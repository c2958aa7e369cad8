"""Keeping machine code between runs, since compiling takes up to a tenth of a job that lasts under a second.

A cache that is missing, damaged or can't be written costs only that time.
"""

import os
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

_DIGEST_BYTES = 32


class CachedCode:
    def __init__(self, source: str) -> None:
        """`source` is everything that the code depends on."""
        caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self._path = Path(caches, "fusecli", sha256(source.encode()).hexdigest())

    def load(self) -> bytes | None:
        if not self._path.is_absolute():  # there is no home folder
            return None
        with suppress(OSError), open(self._path, "rb") as file:
            status = os.fstat(file.fileno())
            # It is going to be run, so nobody else may have been able to write it.
            if status.st_uid == os.geteuid() and not status.st_mode & 0o022:
                digest, code = file.read(_DIGEST_BYTES), file.read()
                return code if digest == self._digest(code) else None
        return None

    def save(self, code: bytes) -> None:
        if not self._path.is_absolute():
            return
        with suppress(OSError):
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._path.unlink(missing_ok=True)
            with open(os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(self._digest(code) + code)

    def _digest(self, code: bytes) -> bytes:
        return sha256(self._path.name.encode() + code).digest()
