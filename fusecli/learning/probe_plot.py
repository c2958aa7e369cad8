"""The picture of probe --plot."""

from fusecli.base.text import printable
from fusecli.files.pictures import save_picture
from fusecli.learning.pooled import AS_IT_IS
from fusecli.learning.probe import Probed

TITLE = "fusecli probe"
_MOST_LABELS = 24
_SPREAD = 0.15  # of one feature's points, so that their error bars don't hide each other


def draw(path: str, probed: Probed, target: str) -> None:
    from matplotlib.figure import Figure

    names = [feature.name for feature in probed.features]
    alone = {(one.mode, one.features[0]): one.score for one in probed.candidates if len(one.features) == 1}
    figure = Figure(figsize=(8, 4.5), dpi=150, layout="constrained")
    axes = figure.subplots()
    modes = sorted({mode for mode, _ in alone})
    for number, mode in enumerate(modes):
        shift = _SPREAD * (number - (len(modes) - 1) / 2) / len(modes)
        scores = {i + shift: alone[mode, name] for i, name in enumerate(names) if (mode, name) in alone}
        values, errors = [one.value for one in scores.values()], [one.error for one in scores.values()]
        label = "not pooled" if mode == AS_IT_IS else mode
        axes.errorbar(list(scores), values, errors, marker="o", markersize=4, capsize=2, label=label)
    for together in (one for one in probed.candidates if len(one.features) == len(names) > 1):
        axes.axhline(together.score.value, color="black", linewidth=1, label=f"all features ({together.mode})")
    axes.axhline(probed.baseline, color="grey", linestyle="--", linewidth=1, label="baseline")
    shown = range(0, len(names), -(-len(names) // _MOST_LABELS))
    labels = [printable(probed.label(names[i])) for i in shown]
    rotation, alignment = (40, "right") if sum(map(len, labels)) > 60 else (0, "center")
    axes.set_xticks(shown, labels, parse_math=False, rotation=rotation, ha=alignment)
    axes.set_xlim(-0.5, len(names) - 0.5)
    axes.set_ylabel(f"{probed.measure} ± standard error")
    axes.set_title(f"Predicting {printable(target)} from each feature", parse_math=False)
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside right upper")
    save_picture(figure, path, TITLE)
