"""Compiling each kernel once in a process, and handing it arrays."""

import os
import threading
from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from fusecli.backends.compiled.ir import CACHE_LINE_FLOATS, Function
from fusecli.backends.compiled.target import Target


class Kernel(NamedTuple):
    function: Callable[..., None]
    held: tuple[np.ndarray | int, ...] = ()  # keeps alive what `function` has been given

    def given(self, *first_arguments: np.ndarray | int) -> "Kernel":
        return Kernel(partial(self.function, *map(_as_integer, first_arguments)), (*self.held, *first_arguments))

    def run(self, *arguments: np.ndarray | int) -> None:
        """Without the GIL, and without any check of bounds."""
        self.function(*map(_as_integer, arguments))


def _as_integer(argument: np.ndarray | int) -> int:
    return argument.ctypes.data if isinstance(argument, np.ndarray) else argument


_kernels: dict[Hashable, Kernel] = {}
_compiling = threading.Lock()
# A child forked in mid-compile would inherit this lock, and LLVM's, with no thread to release them.
os.register_at_fork(before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release)


@cache
def host() -> Target | None:
    """None where llvmlite can't be loaded, or a process may not run code that it made."""
    with _compiling:
        try:
            from fusecli.backends.compiled import jit

            return jit.host()
        except (ImportError, OSError):
            return None


def compiled(write: Callable[..., Function], *arguments: Hashable) -> Kernel:
    """The kernel that `write(*arguments)` gives."""
    if (key := (write, *arguments)) not in _kernels:
        from fusecli.backends.compiled import jit

        with _compiling:
            if key not in _kernels:
                _kernels[key] = Kernel(jit.compile_function(write(*arguments), jit.host()))
    return _kernels[key]


def aligned_floats(count: int) -> np.ndarray:
    memory = np.empty(count + CACHE_LINE_FLOATS, np.float32)
    skipped = -memory.ctypes.data // memory.itemsize % CACHE_LINE_FLOATS
    return memory[skipped : skipped + count]


def checked_starts(counts: np.ndarray, tokens: int) -> np.ndarray:
    starts = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=starts[1:])
    if starts[-1] != tokens or (counts < 0).any() or (counts > tokens).any():
        raise ValueError(f"the counts {counts} don't divide {tokens} tokens into rows")
    return starts
