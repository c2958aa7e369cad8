"""A plan as plain values, which can cross between processes and be reported."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from fusecli.base.text import listed
from fusecli.engine.plan import Plan


class Line(NamedTuple):
    role: str
    name: str
    shape: tuple[int, ...]
    axes: tuple[str, ...]
    dtype: str
    remark: str = ""


class Summary(NamedTuple):
    title: str
    features: list[Line]
    masks: list[Line]
    outputs: list[Line]  # the result first
    left_out: list[str]
    notes: Sequence[str]
    input_bytes: int


def summarize(plan: Plan) -> Summary:
    features = [
        Line(role, one.name, one.entry.tensor.shape, one.stored_axes(*plan.axis_names), one.entry.tensor.dtype.name)
        for one, role in zip(plan.features, plan.roles, strict=True)
    ]
    masks = _mask_lines(plan, features)
    roles = ["result", *["also"] * (len(plan.computed) - 1), *["kept"] * len(plan.kept)]
    outputs = [Line(role, s.name, s.shape, s.axes, s.dtype.name) for role, s in zip(roles, plan.outputs, strict=True)]
    used = {line.name for line in (*features, *masks)} | {entry.name for _, copies in plan.kept for entry in copies}
    left_out = [entry.name for entry in plan.catalog.entries if entry.name not in used]
    return Summary(plan.title, features, masks, outputs, left_out, plan.notes, plan.input_bytes)


def _mask_lines(plan: Plan, features: list[Line]) -> list[Line]:
    lines, covered = {}, defaultdict(list)
    for feature, line in zip(plan.features, features, strict=True):
        units = "channels" if "channels" in line.axes else line.axes[-1]
        for (name, _, _, tensor), kind, _, stride in feature.masks:
            axes = ("batch",) if kind == "lengths" else tuple(axis for axis in line.axes if axis != units)
            lines[name] = Line(kind, name, tensor.shape, axes, tensor.dtype.name)
            covered[name].append(feature.name + f"[::{stride}]" * (stride > 1))
    everything = [feature.name for feature in plan.features]
    return [
        line if covered[name] == everything else line._replace(remark=f"for {listed(covered[name])}")
        for name, line in lines.items()
    ]
