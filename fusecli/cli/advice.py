"""Which commands fit a file.

A command is tried by planning it and looking at its first rows. Where that stops, the error's own ways out are tried
in turn, so the advice is never at odds with a run or with its hints.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusecli.aggregate.checks import refuse_empty_rows
from fusecli.aggregate.modes import MODES
from fusecli.aggregate.recipe import Recipe
from fusecli.base.errors import Choice, FusecliError
from fusecli.cli.aggregate import aggregation_of
from fusecli.cli.reading_options import selection_of
from fusecli.engine.plan import Operation, OutputOptions, Plan
from fusecli.files.source import Source
from fusecli.fusion.model import Checkpoint, Design
from fusecli.fusion.plan import Fusion
from fusecli.fusion.shapes import check_shapes
from fusecli.rows.catalog import Catalog
from fusecli.rows.feature import Feature, real_steps_of
from fusecli.rows.layouts import layout_choice
from fusecli.rows.mask_flags import NO_PADDING
from fusecli.rows.zero_padding import refuse_nan_ends, refuse_zero_ends

_MOST_TRIALS, _MOST_SUGGESTIONS = 200, 6
_FEATURES_SEEN, _ROWS_SEEN, _ELEMENTS_SEEN = 8, 1024, 1 << 24
_SWITCHES = ("--no-mask", "--row-per-tensor")
_ONE_VALUE = ("mode", "combine", "layers", "empty_rows")


class Suggestion(NamedTuple):
    command: str
    flags: tuple[str, ...]
    conditions: tuple[str, ...] = ()  # what must be true of the file for the flags to be right
    features: Sequence[Feature] = ()

    def taking(self, choice: Choice) -> "Suggestion":
        flags = self.flags[2:] if "--mode" in choice.flags and self.flags[:1] == ("--mode",) else self.flags
        return Suggestion(self.command, (*flags, *choice.flags), (*self.conditions, choice.condition))

    @property
    def doubts(self) -> tuple[int, bool, int]:
        """Among readings that work, those that use the file's masks and assume least are right."""
        is_masked = [bool(feature.masks or feature.packing) for feature in self.features]
        declared_unpadded = sum(flag.endswith(f"={NO_PADDING}") for flag in self.flags)
        ignored = declared_unpadded if any(is_masked) else sys.maxsize
        return ignored, "--empty-rows" in self.flags, self.flags.count("--mask-stride")

    @property
    def condition(self) -> str:
        return " and ".join(dict.fromkeys(self.conditions))


class Advice(NamedTuple):
    modes: list[str]
    fusion: list[str]  # the features that could be fused
    suggestions: list[Suggestion]  # more than one if the file doesn't say how to read it
    obstacle: FusecliError | None


class Adviser:
    def __init__(
        self, source: Source, beside: Checkpoint | None, varying_axes: dict[str, set[int]] | None = None
    ) -> None:
        """`beside` are the weights that lie beside the file. For a folder, `varying_axes` differ between its files."""
        self._source, self._beside, self._varying_axes = source, beside, varying_axes
        self._trials = 0
        self._obstacle: FusecliError | None = None

    def advise(self) -> Advice:
        for start in self._starts():
            if found := list(self._explore(start)):
                least = min(suggestion.doubts for suggestion in found)
                best = [suggestion for suggestion in found if suggestion.doubts == least][:_MOST_SUGGESTIONS]
                if len(best) == 1 and start.command == "aggregate":
                    best = self._with_alternatives(best[0])
                names, shapes = [f.name for f in best[0].features], [f.shape for f in best[0].features]
                fusion = names if _passes(check_shapes, names, shapes) else []
                return Advice(_fitting_modes(names, shapes), fusion, best, None)
        return Advice([], [], [], self._obstacle)

    def _starts(self) -> Iterator[Suggestion]:
        if self._beside:
            yield Suggestion("fuse", ())
        average = Suggestion("aggregate", ("--mode", "average"))
        if layout := self._layout_with_time_last():
            yield average.taking(layout_choice(layout))
        yield average
        yield Suggestion("aggregate", ("--mode", "none"))

    def _layout_with_time_last(self) -> str | None:
        """A folder's files agree in width, so a last axis that varies is time."""
        floats = {name: tensor for name, tensor in self._source.tensors.items() if tensor.dtype.kind == "float"}
        varying = {name: axes for name, axes in (self._varying_axes or {}).items() if axes and name in floats}
        ranks = {len(floats[name].shape) for name in varying}
        if len(ranks) != 1 or not all(max(ranks) - 1 in axes for axes in varying.values()):
            return None
        return {2: "DT", 3: "channels-first"}.get(max(ranks))

    def _explore(self, suggestion: Suggestion) -> Iterator[Suggestion]:
        self._trials += 1
        try:
            yield suggestion._replace(features=self._try(suggestion).features)
        except FusecliError as error:
            if not self._obstacle or self._obstacle.choices or error.choices:  # else the first dead end stands
                self._obstacle = error
            for choice in sorted(error.choices, key=lambda choice: not choice.certain):
                if self._trials < _MOST_TRIALS and not _contains(suggestion.flags, choice.flags):
                    found = list(self._explore(suggestion.taking(choice)))
                    yield from found
                    if found and choice.certain:
                        break

    def _try(self, suggestion: Suggestion) -> Plan:
        options = _as_options(suggestion.flags)
        recipe = {name: options.pop(name) for name in ("mode", "combine") if name in options}
        operation: Operation = aggregation_of(**recipe)
        if self._beside and suggestion.command == "fuse":
            operation = Fusion(self._beside, Design())
        plan = operation.plan(Catalog([self._source]), selection_of(**options), OutputOptions())
        features, rows = plan.features, _rows_to_look_at(plan.features)
        each = real_steps_of(features, range(rows))
        if suggestion.command == "aggregate" and not plan.contents.selection.zero_empty_rows:
            refuse_empty_rows([feature.name for feature in features], each, Recipe(), int)
        for feature in features[:: max(1, len(features) // _FEATURES_SEEN)]:
            first_rows = np.arange(min(rows, max(1, _ELEMENTS_SEEN // feature.row_elements)))
            refuse_zero_ends(feature, first_rows)
            refuse_nan_ends(feature, first_rows)
        return plan

    def _with_alternatives(self, plain: Suggestion) -> list[Suggestion]:
        """Readings that no error offers, since the default one runs."""
        others = [found for choice in self._other_readings(plain) for found in self._explore(plain.taking(choice))]
        if not others:
            return [plain]
        feature, are_several = plain.features[0], len(plain.features) > 1
        if are_several:
            usual = "they are scales of one sample"
        else:
            usual = layout_choice("TD" if feature.is_one_sample else "batch-first").condition.replace("...", "width")
        plain = plain._replace(conditions=(*plain.conditions, usual))
        return [*others, plain] if are_several or self._varying(feature) == {1} else [plain, *others]

    def _varying(self, feature: Feature) -> set[int]:
        return (self._varying_axes or {}).get(feature.name, set())

    def _other_readings(self, plain: Suggestion) -> Iterator[Choice]:
        feature, features = plain.features[0], plain.features
        is_settled = any(f.masks or f.packing or f.layout or f.reader.steps is None for f in features)
        if is_settled or self._source.metadata.get("fusecli"):
            return
        if len(features) > 2 and feature.samples == 1 and len({f.width for f in features}) == 1:
            yield Choice(("--row-per-tensor",), "each tensor is a sample")
        elif len(features) > 1:
            return
        elif feature.axes == "TD" and self._varying_axes is None:
            yield Choice(("--mode", "none"), "its rows are samples that are pooled already")
        elif feature.axes == "BTD" and feature.samples > 1 and self._source.format not in ("parquet", "arrow"):
            yield from (
                layout_choice(layout) for layout in ("LTD", "TLD") if self._varying(feature) <= {layout.index("T")}
            )


def _rows_to_look_at(features: Sequence[Feature]) -> int:
    """More of them where their real steps can be found without reading the features."""
    are_read = any(mask.kind == "pad-value" or f.reader.steps is None for f in features for mask in f.masks)
    elements = _ELEMENTS_SEEN if are_read else 64 * _ELEMENTS_SEEN
    return min(features[0].rows, _ROWS_SEEN, max(1, elements // max(feature.row_elements for feature in features)))


def _contains(flags: Sequence[str], more: Sequence[str]) -> bool:
    return any(tuple(flags[i : i + len(more)]) == tuple(more) for i in range(len(flags)))


def _as_options(flags: Sequence[str]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    words = iter(flags)
    for flag in words:
        name = flag.removeprefix("--").replace("-", "_")
        if flag in _SWITCHES:
            options[name] = True
        else:
            options[name] = next(words) if name in _ONE_VALUE else [*options.get(name, ()), next(words)]
    return options


def _passes(check: Callable[..., None], *arguments: Any) -> bool:
    try:
        check(*arguments)
    except FusecliError:
        return False
    return True


def _fitting_modes(names: Sequence[str], shapes: Sequence[Sequence[int]]) -> list[str]:
    modes = [mode for mode in MODES if _passes(Recipe((mode,)).check_scales, names, shapes)]
    needs_pad = "flatten" not in modes and _passes(Recipe(("flatten",), pad=True).check_scales, names, shapes)
    return [*modes, "flatten --pad"] if needs_pad else modes
