"""Which commands fit a file. Candidates are tried by planning them, so the advice is never at odds with a run."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from fusecli.aggregate.plan import Aggregation
from fusecli.aggregate.recipe import MODES, Recipe
from fusecli.base.errors import FusecliError
from fusecli.engine.plan import Operation, Plan
from fusecli.fusion.plan import Fusion
from fusecli.fusion.weights import NewWeights, Weights
from fusecli.rows.catalog import Catalog, Entry
from fusecli.rows.mask_names import has_mask_word
from fusecli.rows.options import OutputOptions, Selection
from fusecli.rows.selection import MODEL_OUTPUTS

_SUGGESTED_HIDDEN = 64


class Reading(NamedTuple):
    """One way to read a file: its flags, and what must be true of the file for them to be right."""

    selection: Selection = Selection()
    conditions: tuple[str, ...] = ()

    @property
    def flags(self) -> list[str]:
        chosen = self.selection
        pairs = [("--features", name) for name in chosen.features] + [("--layout", name) for _, name in chosen.layouts]
        pairs += [(f"--{kind}", text) for kind, text in chosen.masks]
        pairs += [("--mask-stride", f"{name}={stride}") for name, stride in chosen.strides]
        return [word for pair in pairs for word in pair] + ["--no-mask"] * chosen.no_mask


class Suggestion(NamedTuple):
    command: str
    flags: list[str]
    conditions: tuple[str, ...]


class Advice(NamedTuple):
    modes: list[str]
    fusion: list[str]  # the features that could be fused
    suggestions: list[Suggestion]  # more than one if the file doesn't say how to read it
    obstacle: FusecliError | None


def advise(catalog: Catalog, beside: Weights | None) -> Advice:
    """`beside` are the weights that lie beside the file."""
    untrained = Fusion(None, NewWeights(hidden=1, heads=1))  # any width fits the same files, and this one costs nothing
    operations: list[tuple[str, list[str], Operation]] = [("fuse", [], Fusion(beside))] if beside else []
    operations += [("aggregate", ["--mode", mode], Aggregation(Recipe((mode,)))) for mode in ("average", "none")]
    operations += [("fuse", ["--hidden-dim", str(_SUGGESTED_HIDDEN)], untrained)]
    for command, flags, operation in operations:
        for readings in _readings(catalog):
            if fitting := [one for one in readings if isinstance(_try(operation, catalog, one.selection), Plan)]:
                selection = fitting[0].selection
                fusion = _try(operation if command == "fuse" else untrained, catalog, selection)
                return Advice(
                    _fitting_modes(catalog, selection),
                    [feature.name for feature in fusion.features] if isinstance(fusion, Plan) else [],
                    [Suggestion(command, flags + one.flags, one.conditions) for one in fitting],
                    None,
                )
    obstacle = _try(Aggregation(Recipe()), catalog, Selection())
    return Advice([], [], [], obstacle if isinstance(obstacle, FusecliError) else None)


def _try(operation: Operation, catalog: Catalog, selection: Selection) -> Plan | FusecliError:
    try:
        return operation.plan(catalog, selection, OutputOptions())
    except FusecliError as error:
        return error


def _fitting_modes(catalog: Catalog, selection: Selection) -> list[str]:
    def fits(mode: str, pad: bool = False) -> bool:
        return isinstance(_try(Aggregation(Recipe((mode,), pad)), catalog, selection), Plan)

    modes = [mode for mode in MODES if fits(mode)]
    return modes + ["flatten --pad"] * ("flatten" not in modes and fits("flatten", pad=True))


def _readings(catalog: Catalog) -> Iterator[list[Reading]]:
    """Groups of alternatives, those that assume least first."""
    floats = [entry for entry in catalog.entries if entry.tensor.dtype.kind == "float" and len(entry.tensor.shape) > 1]
    sequences = [entry for entry in floats if len(entry.tensor.shape) > 2]
    outputs = sorted(
        (entry for entry in floats if entry.name.rpartition(".")[2] in MODEL_OUTPUTS), key=lambda e: e.name
    )
    choices = [(), *((entry.name,) for entry in [*outputs[:1], *sequences[:1]])]
    layouts: list[dict[str | None, str]] = [
        {None: ""},
        {"channels-first": "it holds (batch, channels, ...)", "channels-last": "it holds (batch, ..., channels)"}
        if any(len(entry.tensor.shape) > 3 for entry in floats)
        else {"time-first": "it holds (time, batch, units)"},
    ]
    for features, paddings, stored in product(choices, _paddings(catalog, sequences), layouts):
        yield [
            Reading(
                padding.selection._replace(features=features, layouts=((None, layout),) if layout else ()),
                (*[condition] * bool(condition), *padding.conditions),
            )
            for (layout, condition), padding in product(stored.items(), paddings)
        ]


def _paddings(catalog: Catalog, sequences: Sequence[Entry]) -> Iterator[list[Reading]]:
    yield [Reading()]
    steps = {entry.name: entry.tensor.shape[1] for entry in sequences if entry.tensor.shape[1]}
    longest = max(steps.values(), default=0)
    if strides := tuple((name, -(-longest // count)) for name, count in steps.items() if count < longest):
        yield [Reading(Selection(strides=strides), ("the shorter scales are x[:, ::N]",))]
    if catalog.named("attention_mask"):
        yield [Reading(Selection(masks=(("mask", "attention_mask"),)), ("attention_mask alone marks the padding",))]
    for entry in [entry for entry in catalog.entries if has_mask_word(entry)][:8]:
        yield [
            Reading(Selection(masks=(("mask", entry.name),)), ("nonzero is real",)),
            Reading(Selection(masks=(("padding-mask", entry.name),)), ("nonzero is padding",)),
        ]
    yield [Reading(Selection(no_mask=True), ("padding should count like real steps",))]
