"""A process that does all the work on tensors.

A child's peak memory starts from its parent's, so the runner itself must never load torch or an input.
"""

from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from pkgutil import resolve_name
from typing import Any


def in_helper(function: str, *arguments: Any) -> Any:
    """Call `function`, named as module:name, in the helper."""
    try:
        return _pool().submit(_call, function, *arguments).result()
    except BrokenExecutor:
        _pool.cache_clear()  # the next call starts another
        raise


@cache
def _pool() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, get_context("spawn"))


def _call(function: str, *arguments: Any) -> Any:
    return resolve_name(function)(*arguments)
