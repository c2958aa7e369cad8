"""Ending the process on a signal.

The handler tidies up and exits. It doesn't raise: Python drops an exception that lands in a finalizer or in some
imports, and unwinding would wait for every thread's block.
"""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_chores: list[Callable[[], object]] = []


def handle_signals(handler: Callable[[int, object], NoReturn] | signal.Handlers) -> None:
    for number in SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, handler)


def stop(number: int, _frame: object) -> NoReturn:
    handle_signals(signal.SIG_IGN)
    for chore in reversed(_chores):
        with suppress(Exception):
            chore()
    os._exit(128 + number)


class if_stopped:
    """A context in which a signal does `chore` before it ends the process."""

    def __init__(self, chore: Callable[[], object]) -> None:
        self._chore = chore

    def __enter__(self) -> None:
        _chores.append(self._chore)

    def __exit__(self, *_: object) -> None:
        _chores.remove(self._chore)


@contextmanager
def in_any_case(chore: Callable[[], object]) -> Iterator[None]:
    """Like `finally`, and also if a signal ends the process."""
    with if_stopped(chore):
        try:
            yield
        finally:
            chore()
