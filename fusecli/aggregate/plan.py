"""Planning `aggregate`."""

from itertools import accumulate
from typing import NamedTuple

from fusecli.aggregate.blocks import AggregationBlocks, Segments
from fusecli.aggregate.modes import POOLINGS
from fusecli.aggregate.recipe import Recipe
from fusecli.aggregate.reducing import choose_reducing
from fusecli.backends.base import Backend
from fusecli.base import limits
from fusecli.base.dtypes import I64
from fusecli.base.errors import Choice, InputError
from fusecli.engine.plan import Description, OutputOptions, Plan, Schedule
from fusecli.engine.step_results import StepLayout
from fusecli.files.provenance import Record
from fusecli.files.writer import TensorSpec
from fusecli.rows.blocks import chunks_of
from fusecli.rows.catalog import Catalog
from fusecli.rows.contents import Contents, read_contents
from fusecli.rows.feature import Feature, real_steps_of
from fusecli.rows.options import Selection
from fusecli.rows.padding import MASK_TILE
from fusecli.rows.selection import Needs


class Aggregation(NamedTuple):
    recipe: Recipe
    names_pooling: bool = True  # the user chose the mode, where otherwise it is the default
    result_name: str = "aggregated"

    def plan(self, catalog: Catalog, selection: Selection, output: OutputOptions) -> "AggregationPlan":
        recipe = self.recipe
        # `concat` sounds like the mode for joining pooled tensors, so it doesn't make them one sample.
        pools = self.names_pooling and all(mode in POOLINGS and mode != "concat" for mode in recipe.modes)
        needs = Needs((recipe.rank,), shared_time_axis=True, pools=pools, refuses_whole_output=True)
        flags = {"--segments": [recipe.segments]} if recipe.segments is not None else None
        return AggregationPlan(
            read_contents(catalog, selection, needs, flags, self._checked), output, recipe, self.result_name
        )

    def _checked(self, features: list[Feature]) -> list[Feature]:
        self.recipe.check_scales([feature.name for feature in features], [feature.shape for feature in features])
        return features


def refuse_uneven_results(contents: Contents) -> None:
    for feature in contents.features:
        if _is_uneven(feature, contents):
            raise InputError(
                f"{feature.name} joins scales whose real steps differ, so pooling it would count their zero padding",
                "Otherwise pool the scales themselves.",
                choices=[Choice(("--no-mask",), "the zeros should count")],
            )


def _is_uneven(feature: Feature, contents: Contents) -> bool:
    return bool(contents.catalog.records[feature.entry.origin].get("uneven_steps")) and not feature.is_unpadded


class AggregationPlan(Plan):
    def __init__(self, contents: Contents, output: OutputOptions, recipe: Recipe, result_name: str) -> None:
        super().__init__(contents, output)
        self.recipe, name = recipe, output.name or result_name
        self.segments = Segments(contents, recipe) if recipe.segments is not None else None
        self.step_layout: StepLayout | None = None
        self.reads_all_steps = recipe.keeps_steps or bool(recipe.totals)
        self.details = {"operation": "aggregate", "options": recipe.record(), "columns": self._columns()}
        widths = recipe.part_widths([feature.width for feature in self.features])
        self.computed = (
            self._step_outputs(name, sum(widths)) if recipe.keeps_steps else self._pooled_outputs(name, widths)
        )
        self.description = Description(_title(recipe), ["scale"] * len(self.features), "time", "units")
        self._schedules: dict[object, Schedule] = {}

    def _pooled_outputs(self, name: str, widths: list[int]) -> list[TensorSpec]:
        modes = len(self.recipe.modes)
        if modes * sum(widths) > limits.POOLED_WIDTH:
            raise InputError(
                f"the result would be {modes * sum(widths):,} units wide, over the limit of {limits.POOLED_WIDTH:,}",
                "Take fewer modes at once.",
            )
        if self.recipe.rank == 3:
            refuse_uneven_results(self.contents)
        rows = len(self.segments.rows) if self.segments else self.features[0].rows
        result = TensorSpec(name, self.dtype, (rows, modes * sum(widths)), ("batch", "units"))
        if self.recipe.combine == "stack":
            result = result._replace(shape=(rows, len(widths), modes * widths[0]), axes=("batch", "scales", "units"))
        if not self.segments:
            return [result]
        self.kept = [column.repeated(self.segments.rows) for column in self.kept]
        self.has_file_id, self.row_numbers = False, "row"
        return [result, *(TensorSpec(name, I64, (rows,), ("batch",)) for name in ("row", "segment"))]

    def _step_outputs(self, name: str, width: int) -> list[TensorSpec]:
        recipe, is_flat = self.recipe, self.recipe.modes == ("flatten",)
        layout = StepLayout(self.features, "time", self.output.merging, not is_flat, recipe.combine == "steps")
        self.step_layout, self.known = layout, layout.columns()
        if is_flat:
            shape, may_fill_up = (layout.rows, layout.length * width), recipe.pad or self.features[0].is_one_sample
            return [TensorSpec(name, self.dtype, shape, ("batch", "units"), padded_axes=(1,) if may_fill_up else ())]
        inherits = any(_is_uneven(feature, self.contents) for feature in self.features)
        self.details["uneven_steps"] = inherits or (recipe.combine == "concat" and self._real_steps_differ())
        has_padding = bool(recipe.skip or recipe.skip_last)
        return [layout.spec(name, self.dtype, ("units", width)), *layout.companions(has_padding)]

    def _real_steps_differ(self) -> bool:
        for rows in chunks_of(self.features, MASK_TILE * 16) if len(self.features) > 1 else ():
            each = real_steps_of(self.features, range(rows.start, rows.stop))
            first, *others = (steps.between(self.recipe.skip, steps.counts - self.recipe.skip_last) for steps in each)
            if not all(first.same_as(other) for other in others):
                return True
        return False

    def _columns(self) -> list[Record]:
        """In `flatten` and `sequence`, these are the columns within each step; when stacked, within each scale."""
        names = [feature.name for feature in self.features]
        widths = self.recipe.part_widths([feature.width for feature in self.features])
        labels: list[Record] = [{"feature": name} for name in names]
        if self.recipe.combine != "concat":
            labels, widths = [{"features": names}], widths[:1]
        parts = [
            (label | {"mode": mode}, n) for mode in self.recipe.modes for label, n in zip(labels, widths, strict=True)
        ]
        stops = accumulate([width for _, width in parts])
        return [
            label | {"start": stop - width, "stop": stop} for (label, width), stop in zip(parts, stops, strict=True)
        ]

    def schedule(self, backend: Backend) -> Schedule:
        reducing = choose_reducing(self, self.recipe, backend)
        if (key := (backend, reducing)) not in self._schedules:  # a plan may serve many files
            blocks = AggregationBlocks(self, self.recipe, self.step_layout, self.segments, reducing, backend)
            self._schedules[key] = blocks.schedule()
        return self._schedules[key]


def _title(recipe: Recipe) -> str:
    words = [f"aggregate: {' + '.join(recipe.modes)}"]
    for name, value in recipe.record().items():
        if value and name != "modes":
            text = ",".join(f"{number:g}" for number in value) if isinstance(value, tuple) else value
            words.append(name.replace("_", "-") + ("" if value is True else f" {text}"))
    return ", ".join(words)
