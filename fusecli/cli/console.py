"""Printing. Names come from files, so nothing printed is read as markup, and control characters are spelled out."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NoReturn, TextIO

from fusecli.base.errors import FusecliError, os_errors_as
from fusecli.base.text import printable

if TYPE_CHECKING:
    from rich.console import Console

Span = tuple[str, str]  # text, and its style
Cell = Sequence[Span]


def rich_console(stream: TextIO) -> "Console":
    from rich.console import Console

    class PipeAware(Console):
        def on_broken_pipe(self) -> NoReturn:
            raise BrokenPipeError

    return PipeAware(file=stream, highlight=False, markup=False, emoji=False)


def write_line(text: str, stream: TextIO) -> None:
    with os_errors_as("the report", "can't be written"):
        stream.write(f"{text}\n")
        stream.flush()


def print_json(fields: Mapping[str, object], stderr: bool = False) -> None:
    write_line(json.dumps(fields), sys.stderr if stderr else sys.stdout)


class Printer:
    """A terminal gets rich's colours. A pipe or a log gets plain, unwrapped lines, and is spared rich's import."""

    def __init__(self, stderr: bool = False) -> None:
        self._stream = sys.stderr if stderr else sys.stdout
        self._stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
        self._rich = rich_console(self._stream) if self._stream.isatty() or os.environ.get("FORCE_COLOR") else None
        self.has_unicode = self._stream.encoding.lower().startswith("utf")

    def line(self, *spans: Span, wrap: bool = False) -> None:
        """Unless it wraps between words, a long line is left to the terminal, and can be copied in one piece."""
        safe = [(printable(text), style) for text, style in spans]
        if self._rich:
            from rich.text import Text

            self._rich.print(Text.assemble(*safe), soft_wrap=not wrap)
        else:
            write_line("".join(text for text, _ in safe), self._stream)

    def table(self, rows: Sequence[Sequence[Cell]]) -> None:
        """Aligned columns. Those that don't fit go on a further line, so no name is ever cut or split."""
        widths = [max(map(self._width, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            spans: list[Span] = []
            used, gap = 0, 2
            for i, (cell, width) in enumerate(zip(row, widths, strict=True)):
                if self._rich and i > 1 and self._width(cell) and used + gap + width > self._rich.width:
                    self.line(*spans)
                    spans, used, gap = [], 0, min(widths[0], 12) + 6
                if self._width(cell):
                    spans += [(" " * gap, ""), *cell]
                    used, gap = used + gap + self._width(cell), 0
                gap += width - self._width(cell) + 2
            self.line(*spans)

    def _width(self, cell: Cell) -> int:
        text = "".join(printable(text) for text, _ in cell)
        if text.isascii():
            return len(text)
        from rich.cells import cell_len

        return cell_len(text)


def show_error(error: FusecliError) -> None:
    show_problem(error.problem)
    show_hint(error.hint)


def show_problem(problem: str) -> None:
    Printer(stderr=True).line(("error: ", "bold red"), (problem, ""), wrap=True)


def show_hint(hint: str) -> None:
    if hint:
        Printer(stderr=True).line((" hint: ", "cyan"), (hint, ""), wrap=True)
