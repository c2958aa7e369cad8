"""Compiling each kernel once in a process, and handing it arrays."""

import ctypes
import math
import os
import threading
from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from fusecli.backends.base import Tokens
from fusecli.backends.compiled.ir import CACHE_LINE_FLOATS, Function
from fusecli.backends.compiled.target import Target


class Kernel(NamedTuple):
    function: Callable[..., None]
    held: tuple[np.ndarray | int, ...] = ()  # keeps alive what `function` has been given

    def given(self, *first_arguments: np.ndarray | int) -> "Kernel":
        return Kernel(partial(self.function, *map(_as_integer, first_arguments)), (*self.held, *first_arguments))

    def run(self, *arguments: np.ndarray | int) -> None:
        """Without the GIL, and without any check of bounds. Arrays must be `carray`s, and not empty."""
        self.function(*map(_as_integer, arguments))


def _as_integer(argument: np.ndarray | int) -> int:
    return _address(argument) if isinstance(argument, np.ndarray) else argument


def _address(array: np.ndarray) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(array.data))  # `array.ctypes.data` is several times slower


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
                _kernels[key] = Kernel(jit.load_function(write, arguments, jit.host()))
    return _kernels[key]


def aligned_floats(*shape: int) -> np.ndarray:
    memory = np.empty(math.prod(shape) + CACHE_LINE_FLOATS, np.float32)
    return np.ndarray(shape, np.float32, memory, -_address(memory) % (CACHE_LINE_FLOATS * memory.itemsize))


def row_starts(tokens: Tokens) -> tuple[np.ndarray, int]:
    """Where each row starts and the last one ends, and the longest row's length. A kernel trusts both."""
    values, counts = tokens
    if counts is None:
        return np.arange(len(values) + 1, dtype=np.int64) * values.shape[1], values.shape[1]
    starts, longest = np.zeros(len(counts) + 1, np.int64), int(counts.max(initial=0))
    counts.cumsum(out=starts[1:])
    if starts[-1] != len(values) or longest > len(values) or counts.min(initial=0) < 0:
        raise ValueError(f"the counts {counts} don't divide {len(values)} tokens into rows")
    return starts, longest
