"""The picture of probe --plot."""

from fusecli.base.text import printable
from fusecli.files.pictures import save_picture
from fusecli.learning.probe import Probed

TITLE = "fusecli probe"
_MOST_LABELS = 24


def draw(path: str, probed: Probed) -> None:
    from matplotlib.figure import Figure

    names = [feature.name for feature in probed.features]
    alone = {(one.mode, one.features[0]): one.score for one in probed.candidates if len(one.features) == 1}
    figure = Figure(figsize=(8, 4.5), dpi=150, layout="constrained")
    axes = figure.subplots()
    for mode in sorted({mode for mode, _ in alone}):
        points = [(i, *alone[mode, name][:2]) for i, name in enumerate(names) if (mode, name) in alone]
        positions, values, errors = zip(*points, strict=True)
        axes.errorbar(positions, values, errors, marker="o", markersize=4, capsize=2, label=mode)
    for together in (one for one in probed.candidates if len(one.features) == len(names) > 1):
        axes.axhline(together.score.value, color="black", linewidth=1, label=f"all features ({together.mode})")
    axes.axhline(probed.baseline, color="grey", linestyle="--", linewidth=1, label="baseline")
    shown = range(0, len(names), -(-len(names) // _MOST_LABELS))
    labels = [printable(names[i]) for i in shown]
    is_crowded = sum(map(len, labels)) > 60
    axes.set_xticks(
        shown, labels, parse_math=False, rotation=40 if is_crowded else 0, ha="right" if is_crowded else "center"
    )
    axes.set_ylabel(f"{'balanced accuracy' if probed.classes else 'R squared'} ± standard error")
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside right upper")
    save_picture(figure, path, TITLE)
