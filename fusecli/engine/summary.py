"""A plan as plain values, which can cross between processes and be reported."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from fusecli.base.text import counted, listed
from fusecli.engine.plan import Description, Plan
from fusecli.files.writer import TensorSpec
from fusecli.rows.feature import Feature
from fusecli.rows.layouts import lengths_on
from fusecli.rows.padding import NO_STRIDE


class Line(NamedTuple):
    role: str
    name: str
    shape: tuple[int, ...]
    axes: tuple[str, ...]
    dtype: str
    remark: str = ""


class Summary(NamedTuple):
    title: str
    features: tuple[Line, ...]
    masks: tuple[Line, ...]
    outputs: tuple[Line, ...]  # the result first
    left_out: tuple[str, ...]
    notes: tuple[str, ...]


def summarize(plan: Plan) -> Summary:
    description, contents = plan.description, plan.contents
    features = tuple(
        Line(role, f.name, f.entry.tensor.shape, _axis_names(f, description), f.reader.dtype.name, padding_text(f))
        for f, role in zip(plan.features, description.roles, strict=True)
    )
    masks = _mask_lines(plan.features, description)
    used = {line.name for line in masks} | {entry.name for entry in contents.used}
    left_out = tuple(
        e.name for e in contents.catalog.entries if e.name not in used and not contents.catalog.is_column(e)
    )
    outputs = output_lines(plan.outputs, len(plan.computed))
    return Summary(
        description.title, features, masks, outputs, left_out, (*description.notes, *contents.alignment.notes)
    )


def output_lines(specs: Sequence[TensorSpec], computed: int) -> tuple[Line, ...]:
    roles = ["result", *["also"] * (computed - 1), *["kept"] * (len(specs) - computed)]
    return tuple(
        Line(role, spec.name, spec.shape[:1], spec.axes, "TEXT")
        if spec.is_text
        else Line(role, spec.name, spec.shape, spec.axes, spec.dtype.name)
        for role, spec in zip(roles, specs, strict=True)
    )


def _axis_names(feature: Feature, description: Description) -> tuple[str, ...]:
    is_map = feature.axes.count("T") > 1
    names = {"B": "batch", "F": "time", "1": "", "D": "channels" if is_map else description.units}
    steps = iter(("height", "width") if feature.axes.count("T") == 2 and "B" in feature.axes else ())
    return tuple(names[axis] if axis in names else next(steps, description.steps) for axis in feature.axes)


def padding_text(feature: Feature) -> str:
    parts = ["one sample"] if feature.is_one_sample else []
    if feature.packing:
        parts.append(f"packed into {counted(feature.reader.rows, 'row')}")
    for mask in feature.masks:
        if mask.kind == "pad-value":
            parts.append(f"padded where {mask.name} is {mask.pad_value:g}")
        else:
            parts.append(f"masked by {mask.name}" + (f" at stride {mask.stride}" if mask.stride != NO_STRIDE else ""))
    return ", ".join(parts if feature.masks else [*parts, "no mask"])


def _mask_lines(features: Sequence[Feature], description: Description) -> tuple[Line, ...]:
    lines, covered = {}, defaultdict(list)
    for feature in features:
        steps_axes = lengths_on("BFT", feature.axes, _axis_names(feature, description))  # type: ignore[arg-type]
        found = [(m.name, m.kind, m.tensor) for m in feature.masks if m.reader is not feature.reader]
        if feature.packing:
            found.append((feature.packing.entry.name, feature.packing.kind, feature.packing.entry.tensor))
        for name, kind, tensor in found:
            axes = {"lengths": ("batch",), "offsets": ("boundaries",)}.get(kind, tuple(map(str, steps_axes)))
            lines[name] = Line(kind, name, tensor.shape, axes, tensor.dtype.name)
            covered[name].append(feature.name)
    return tuple(
        line if len(covered[name]) == len(features) else line._replace(remark=f"for {listed(covered[name], 6)}")
        for name, line in lines.items()
    )
