"""fusecli inspect"""

from itertools import zip_longest
from typing import Annotated

import typer

from fusecli.base.errors import as_fusecli_error
from fusecli.base.text import counted, listed, shape_text, size_text
from fusecli.cli.console import Cell, Printer, print_json, show_error
from fusecli.cli.examination import STATISTICS, Facts, examine
from fusecli.cli.options import Json, Threads, option
from fusecli.cli.report import shortened

EXAMPLE = "fusecli inspect features.safetensors --stats"
_LONGEST_METADATA, _MOST_METADATA = 240, 5


def command(
    paths: Annotated[
        list[str], typer.Argument(metavar="INPUT...", help="Files of tensors, folders, or - for standard input.")
    ],
    threads: Threads,
    stats: Annotated[
        bool, option("Contents", "--stats", help="Read each tensor, for its range, mean, deviation and NaNs.")
    ] = False,
    as_json: Json = False,
) -> int:
    """Show what a file or a folder holds, and the command that fits it."""
    status = 0
    for i, path in enumerate(paths):
        try:
            facts = examine(path, stats, threads)
        except Exception as failure:
            show_error(error := as_fusecli_error(failure, path))
            facts, status = {"input": path, "status": "failed", "error": str(error)}, 1
        if as_json:
            print_json(facts)
        elif facts["status"] == "ok":
            _show(Printer(), facts, is_first=not i)
    return status


def _show(to: Printer, facts: Facts, is_first: bool) -> None:
    tensors = facts["tensors"]
    if not is_first:
        to.line()
    contents = counted(len(tensors), "tensor")
    if "files" in facts:
        contents = f"{counted(facts['files'], 'file')} like {facts['example']}"
    to.line(
        (facts["input"], "bold"), (f"  {facts['format']}, {contents}, {size_text(facts['bytes'])}", "dim"), wrap=True
    )
    to.line()
    columns = [name for name in STATISTICS if tensors and name in tensors[0]]
    heading: list[Cell] = [[(text, "dim")] for text in ("tensor", "shape", "dtype", *columns)]
    to.table([heading, *shortened([_row(tensor, columns) for tensor in tensors], name_column=0)])
    to.line()
    lines = [(f"metadata {key}", _abridged(text)) for key, text in list(facts["metadata"].items())[:_MOST_METADATA]]
    lines += [
        ("aggregate modes", ", ".join(facts["modes"])),
        ("can be fused", listed(facts["fusion"], 6) if len(facts["fusion"]) > 1 else ""),
    ]
    for label, text in [*lines, ("no command fits", facts["obstacle"])]:
        if text:
            to.line((f"{label}: ", "blue"), (text, ""), wrap=True)
    if facts["commands"]:
        to.line()
    for line, condition in zip_longest(facts["commands"], facts["conditions"]):
        if condition:
            to.line((f"If {condition}:", ""), wrap=True)
        to.line((line, "bold green"))


def _row(tensor: Facts, columns: list[str]) -> list[Cell]:
    lengths = tensor.get("lengths") or [(length, length) for length in tensor["shape"]]
    shape = shape_text([_range_text(least, most) for least, most in lengths])
    numbers = [[(_number(tensor[name]), "red" if name in ("nan", "inf") and tensor[name] else "")] for name in columns]
    return [[(tensor["name"], "bold")], [(shape, "cyan")], [(tensor["dtype"], "")], *numbers]


def _range_text(least: int | None, most: int | None) -> str:
    if least is None:
        return "varies"
    return str(least) if least == most else f"{least} to {most}"


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return str(value) if isinstance(value, int) else f"{value:.4g}"


def _abridged(text: str) -> str:
    return text if len(text) <= _LONGEST_METADATA else f"{text[:_LONGEST_METADATA]}... (all in --json)"
