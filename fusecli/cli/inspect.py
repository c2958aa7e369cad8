"""fusecli inspect"""

import math
import os
import shlex
from contextlib import ExitStack, suppress
from itertools import zip_longest
from typing import Annotated, Any

import typer

from fusecli.base.errors import FusecliError, as_fusecli_error, os_errors_as
from fusecli.base.text import counted, listed, shape_text, size_text
from fusecli.cli.advice import Advice, advise
from fusecli.cli.console import Printer, print_json, show_error
from fusecli.cli.options import Threads, option
from fusecli.files.inputs import Input, find_input, open_input
from fusecli.files.statistics import measure
from fusecli.files.tensors import Tensor
from fusecli.fusion.pairing import with_heads
from fusecli.fusion.storage import SIDECAR_NAME, load_weights
from fusecli.fusion.weights import Weights
from fusecli.rows.catalog import Catalog

EXAMPLE = "fusecli inspect features.safetensors --stats"
_STATISTICS = ("min", "max", "mean", "std", "nan", "inf")
_LONGEST_METADATA = 400
Facts = dict[str, Any]


def command(
    paths: Annotated[list[str], typer.Argument(metavar="FILE", help="Files of tensors, or - for standard input.")],
    threads: Threads,
    stats: Annotated[
        bool, option("Report", "--stats", help="Read each tensor, for its range, mean, deviation and NaNs.")
    ] = False,
    as_json: Annotated[bool, option("Report", "--json", help="Print a line of JSON for each file instead.")] = False,
) -> int:
    """Show a file's tensors and metadata, and the command that fits it."""
    status = 0
    for i, path in enumerate(paths):
        try:
            with ExitStack() as spools:
                facts = _examine(find_input(path, spools), stats, threads)
        except Exception as failure:
            show_error(error := as_fusecli_error(failure, path))
            facts, status = {"input": path, "status": "failed", "error": str(error)}, 1
        if as_json:
            print_json(facts)
        elif facts["status"] == "ok":
            _show(facts, first=not i)
    return status


def _examine(given: Input, stats: bool, threads: int) -> Facts:
    with open_input(given, checkpoint=given.path.endswith(".ckpt")) as source, os_errors_as(given.path):
        catalog = Catalog([source], [given.stem])
        tensors = [
            {
                "name": name,
                "shape": tensor.shape,
                "dtype": tensor.dtype.name,
                **(_statistics(tensor, threads) if stats else {}),
            }
            for name, _, _, tensor in catalog.entries
        ]
        source.check_unchanged()
        path = _quoted(
            os.path.join(".", given.path) if given.path.startswith("-") and given.spool is None else given.path
        )
        if any(name.endswith("attention.in_proj_weight") for name in source.tensors):
            recorded = catalog.records[0].get("operation") == "weights"
            settings = "" if recorded else " --features A,B --query A --heads N"
            advice, commands = Advice([], [], [], None), [f"fusecli fuse INPUT --weights {path}{settings}"]
        else:
            advice = advise(catalog, _weights_beside(given))
            commands = [
                " ".join(["fusecli", name, path, *map(_quoted, flags)]) for name, flags, _ in advice.suggestions
            ]
        return {
            "input": given.path,
            "status": "ok",
            "format": source.format,
            "bytes": sum(file.status.st_size for file in source.files),
            "tensors": tensors,
            "metadata": dict(sorted(source.metadata.items())),
            "modes": advice.modes,
            "fusion": advice.fusion,
            "obstacle": advice.obstacle and str(advice.obstacle),
            "commands": commands,
            "conditions": [" and ".join(one.conditions) for one in advice.suggestions],
        }


def _weights_beside(given: Input) -> Weights | None:
    with suppress(FusecliError):
        if given.spool is None:
            return with_heads(load_weights(os.path.join(os.path.dirname(given.path), SIDECAR_NAME))[0], None)
    return None


def _statistics(tensor: Tensor, threads: int) -> Facts:
    if tensor.dtype.kind not in ("float", "integer"):
        return dict.fromkeys(_STATISTICS)
    found = measure(tensor, threads)
    values = (found.minimum, found.maximum, found.mean, found.deviation) if found.finite else (math.nan,) * 4
    return {
        name: value if math.isfinite(value) else None
        for name, value in zip(_STATISTICS, (*values, found.nan, found.infinite), strict=True)
    }


def _quoted(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    escaped = (chr(byte) if bytes([byte]).isalnum() else f"\\x{byte:02x}" for byte in os.fsencode(word))
    return f"$'{''.join(escaped)}'"


def _show(facts: Facts, first: bool) -> None:
    to, tensors = Printer(), facts["tensors"]
    if not first:
        to.line()
    about = f"  {facts['format']}, {counted(len(tensors), 'tensor')}, {size_text(facts['bytes'])}"
    to.line((facts["input"], "bold"), (about, "dim"), wrap=True)
    to.line()
    columns = [name for name in _STATISTICS if tensors and name in tensors[0]]
    rows = [[(heading, "dim") for heading in ("tensor", "shape", "dtype", *columns)]]
    for tensor in tensors:
        numbers = [
            (_number(tensor[name]), "red" if name in ("nan", "inf") and tensor[name] else "") for name in columns
        ]
        rows.append([(tensor["name"], "bold"), (shape_text(tensor["shape"]), "cyan"), (tensor["dtype"], ""), *numbers])
    to.table([[[span] for span in row] for row in rows])
    to.line()
    lines = [
        (
            f"metadata {key}",
            text if len(text) <= _LONGEST_METADATA else f"{text[:_LONGEST_METADATA]}... (all in --json)",
        )
        for key, text in facts["metadata"].items()
    ]
    lines += [
        ("aggregate modes", ", ".join(facts["modes"])),
        ("can be fused", facts["fusion"] and listed(facts["fusion"])),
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


def _number(value: float | None) -> str:
    return "-" if value is None else str(value) if isinstance(value, int) else f"{value:.4g}"
