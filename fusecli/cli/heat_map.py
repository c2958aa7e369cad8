"""The picture of fuse --plot."""

import os
from collections.abc import Collection
from importlib.util import find_spec
from itertools import accumulate, pairwise

from fusecli.base.errors import FileError, FusecliError, InputError, UsageError, os_errors_as
from fusecli.base.text import printable
from fusecli.engine.plan import Findings
from fusecli.files.atomic import whole_file
from fusecli.files.overwrite import FORCE_HINT, FileId, holds_data
from fusecli.fusion.plan import FusionPlan

_TITLE = "fusecli attention"  # in the picture's metadata, by which an earlier plot is known


def check_name(path: str) -> None:
    if not path.lower().endswith((".png", ".svg")):
        raise UsageError(f"--plot can't draw {path}", "Use a name that ends in .png or .svg.")
    if not find_spec("matplotlib"):
        raise FusecliError("--plot needs matplotlib", 'Install the extra: pip install ".[plot]" in fusecli\'s folder.')


def check_target(path: str, plan: FusionPlan, force: bool, protected: Collection[FileId]) -> None:
    if len(plan.features) < 2:
        raise InputError("with one feature there is no attention to draw", "Drop --plot.")
    with os_errors_as(path, "can't be written"):
        if holds_data(path, protected) and not force:
            with open(path, "rb") as file:
                if _TITLE.encode() not in file.read(2048):
                    raise FileError("this file exists, and isn't an earlier plot", FORCE_HINT)


def draw(path: str, plan: FusionPlan, findings: Findings) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    assert findings.heat_map is not None and findings.shares is not None
    queries, *keys = plan.sizes.tokens
    edges = [start - 0.5 for start in accumulate(keys, initial=0)]
    figure = Figure(figsize=(8, 2.6 if queries == 1 else 5), dpi=150, layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(
        findings.heat_map, aspect="auto", interpolation="nearest", vmin=0, extent=(-0.5, edges[-1], queries - 0.5, -0.5)
    )
    figure.colorbar(image, label="mean attention weight")
    for edge in edges[1:-1]:
        axes.axvline(edge, color="white", linewidth=2)
    labels = [f"{printable(name)} ({share:.0%})" for name, share in findings.shares.items()]
    # Without parse_math=False, dollar signs in a name would be read as a formula.
    top = axes.secondary_xaxis("top")
    top.set_xticks(
        [(left + right) / 2 for left, right in pairwise(edges)], labels, parse_math=False, rotation=30 * (len(keys) > 4)
    )
    top.tick_params(length=0)
    axes.set_xlabel("key token")
    axes.set_ylabel(f"query token ({printable(plan.features[plan.query].name)})", parse_math=False)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if plan.weights.untrained:
        axes.set_title("untrained weights")
    # Without a salt and with a date, the same plot would give other bytes each time.
    with (
        rc_context({"svg.hashsalt": _TITLE}),
        whole_file(path) as descriptor,
        open(descriptor, "wb", closefd=False) as file,
    ):
        figure.savefig(file, format=os.path.splitext(path)[1][1:].lower(), metadata={"Title": _TITLE, "Date": None})
