"""A plan as plain values, which can cross between processes and be reported."""

from typing import NamedTuple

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
    notes: list[str]
    input_bytes: int


def summarize(plan: Plan) -> Summary:
    features, masks, covered = [], {}, {}  # type: ignore[var-annotated]
    for feature, role in zip(plan.features, plan.roles, strict=True):
        tensor, axes = feature.entry.tensor, feature.stored_axes(*plan.axis_names)
        features.append(Line(role, feature.name, tensor.shape, axes, tensor.dtype.name))
        for mask in feature.masks:
            tensor = mask.entry.tensor
            mask_axes = (
                ("batch",) if mask.kind == "lengths" else tuple(a for a in axes if a not in ("channels", axes[-1]))
            )
            masks.setdefault(
                mask.entry.name, Line(mask.kind, mask.entry.name, tensor.shape, mask_axes, tensor.dtype.name)
            )
            covered.setdefault(mask.entry.name, []).append(
                feature.name + (f"[::{mask.stride}]" if mask.stride > 1 else "")
            )
    roles = ["result", *["also"] * (len(plan.computed) - 1), *["kept"] * len(plan.kept)]
    used = {line.name for line in features} | masks.keys() | {entry.name for _, copies in plan.kept for entry in copies}
    return Summary(
        plan.title,
        features,
        [line._replace(remark=f"for {', '.join(covered[name])}") for name, line in masks.items()],
        [Line(role, s.name, s.shape, s.axes, s.dtype.name) for role, s in zip(roles, plan.outputs, strict=True)],
        [entry.name for entry in plan.catalog.entries if entry.name not in used],
        plan.notes,
        plan.input_bytes,
    )
