"""What `inspect` finds out about a file or a folder."""

import math
import os
from contextlib import ExitStack, suppress
from typing import Any

from fusecli.base.errors import FusecliError, InputError, os_errors_as
from fusecli.base.text import shell_words
from fusecli.batch.discovery import InputOptions, find_inputs
from fusecli.batch.run import survey
from fusecli.cli.advice import Advice, Adviser
from fusecli.engine.job import Job
from fusecli.files.inputs import Input, open_input
from fusecli.files.source import Source
from fusecli.files.statistics import measure
from fusecli.files.tensors import Tensor
from fusecli.fusion.checkpoint import block_prefixes
from fusecli.fusion.model import Checkpoint, Design
from fusecli.fusion.storage import SIDECAR_NAME, load_checkpoint
from fusecli.fusion.weights import fusion_shown_by
from fusecli.rows.catalog import Catalog

STATISTICS = ("min", "max", "mean", "std", "nan", "inf")
_FILES_SEEN = 32  # of a folder
_SETTINGS = {
    "attention": " --features A,B --query A --heads N",
    "mlp": " --features A,B --activation NAME",
    "concat": " --features A,B",
}
Facts = dict[str, Any]


def examine(path: str, stats: bool, threads: int) -> Facts:
    """A folder is described by its first file, and by how the shapes in some others differ."""
    with ExitStack() as stack:
        found = find_inputs(InputOptions((path,)), None, stack)
        inputs = [given for (given,) in found.groups]
        first = inputs[0]
        source = stack.enter_context(open_input(first, checkpoint=first.path.endswith(".ckpt")))
        with os_errors_as(first.path):
            catalog = Catalog([source])
            tensors = [_describe(entry.name, entry.tensor, stats, threads) for entry in catalog.entries]
            facts: Facts = {"input": path, "status": "ok", "format": source.format, "tensors": tensors}
            facts["bytes"] = sum(file.status.st_size for file in source.files)
            varying_axes = None
            if found.batch:
                varying_axes = _add_ranges(tensors, source, inputs[1 :: -(-len(inputs) // _FILES_SEEN)])
                facts |= {"files": len(inputs), "example": first.path}
                facts["bytes"] = sum(survey([Job(group, "") for group in found.groups], once_each=False)[0])
            argument = os.path.join(".", path) if path.startswith("-") and first.spool is None else path
            beside = None if first.spool is not None else _weights_in(path if found.batch else os.path.dirname(path))
            advice, commands = _advice(source, catalog, argument, beside, varying_axes)
            source.check_unchanged()
    return facts | {
        "metadata": dict(sorted(source.metadata.items())),
        "modes": advice.modes,
        "fusion": advice.fusion,
        "obstacle": advice.obstacle and str(advice.obstacle),
        "commands": commands,
        "conditions": [one.condition for one in advice.suggestions],
    }


def _advice(
    source: Source, catalog: Catalog, argument: str, beside: Checkpoint | None, varying_axes: dict[str, set[int]] | None
) -> tuple[Advice, list[str]]:
    if prefixes := [one for one in block_prefixes(source.tensors) if f"{one}projections.0.weight" in source.tensors]:
        fusion = fusion_shown_by(
            [name.removeprefix(prefixes[0]) for name in source.tensors if name.startswith(prefixes[0])]
        )
        settings = "" if catalog.records[0].get("operation") == "weights" else _SETTINGS[fusion]
        return Advice([], [], [], None), [f"fusecli fuse INPUT --weights {shell_words([argument])}{settings}"]
    if any(
        name.endswith(".bias") and f"{name.removesuffix('bias')}weight" in source.tensors for name in source.tensors
    ):
        hint = "A fusion of your own loads with `fusecli import-weights --rename OLD=NEW`."
        return Advice([], [], [], InputError("these are a model's weights, not features", hint)), []
    advice = Adviser(source, beside, varying_axes).advise()
    commands = []
    for one in advice.suggestions:
        merged = ("--merge", "-o", f"all.{'fused' if one.command == 'fuse' else 'aggregated'}.safetensors")
        commands.append(
            shell_words(["fusecli", one.command, argument, *one.flags, *(() if varying_axes is None else merged)])
        )
    return advice, commands


def _describe(name: str, tensor: Tensor, stats: bool, threads: int) -> Facts:
    facts = {
        "name": name,
        "shape": [None if length < 0 else length for length in tensor.shape],
        "dtype": tensor.dtype.name,
    }
    if not stats:
        return facts
    if tensor.dtype.kind not in ("float", "integer"):
        return facts | dict.fromkeys(STATISTICS)
    found = measure(tensor, threads)
    values = (found.minimum, found.maximum, found.mean, found.deviation) if found.finite else (math.nan,) * 4
    return facts | {
        key: x if math.isfinite(x) else None
        for key, x in zip(STATISTICS, (*values, found.nan, found.infinite), strict=True)
    }


def _add_ranges(tensors: list[Facts], first: Source, others: list[Input]) -> dict[str, set[int]]:
    """Give each tensor the smallest and largest shape that was seen, and say which of its axes vary."""
    shapes = {tensor["name"]: [tuple(tensor["shape"])] for tensor in tensors}
    for given in others:
        with suppress(FusecliError), open_input(given) as source:
            for name, other in source.tensors.items():
                seen = shapes.get(first.stem if name == source.stem else name, [()])
                if len(other.shape) == len(seen[0]) and None not in seen[0]:
                    seen.append(other.shape)
    varying_axes = {}
    for tensor in tensors:
        lengths = [set(some) for some in zip(*shapes[tensor["name"]], strict=True)]
        varying_axes[tensor["name"]] = {axis for axis, some in enumerate(lengths) if len(some) > 1}
        tensor["lengths"] = [[min(some), max(some)] for some in lengths]
    return varying_axes


def _weights_in(folder: str) -> Checkpoint | None:
    with suppress(FusecliError):
        checkpoint = load_checkpoint(os.path.join(folder, SIDECAR_NAME))[0]
        checkpoint.check(Design())
        return checkpoint
    return None
