"""Printing. Names come from files, so all text goes through `plain`, and none is read as markup."""

import sys
from typing import TYPE_CHECKING, NoReturn

from fusecli.errors import FusecliError
from fusecli.names import printable

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

_UNWRAPPED = 1 << 16


def plain(text: str, style: str = "") -> "Text":
    from rich.text import Text

    return Text(printable(text), style)


def console(stderr: bool = False) -> "Console":
    """rich is imported only when something is printed with it, which --quiet and --json are spared."""
    from rich.console import Console

    class PipeAware(Console):
        def on_broken_pipe(self) -> NoReturn:
            raise BrokenPipeError

    stream = sys.stderr if stderr else sys.stdout
    stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # In a pipe or a log nothing is wrapped, so that names can be searched for.
    return PipeAware(
        stderr=stderr, highlight=False, markup=False, emoji=False, width=None if stream.isatty() else _UNWRAPPED
    )


def show_error(error: FusecliError, to: "Console | None" = None) -> None:
    to = to or console(stderr=True)
    to.print(plain("error: ", "bold red").append(printable(error.problem), "not bold default"), soft_wrap=True)
    if error.hint:
        to.print(plain(" hint: ", "cyan").append(printable(error.hint), "default"), soft_wrap=True)
