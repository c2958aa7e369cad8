"""The picture of fuse --plot."""

from itertools import accumulate, pairwise

from fusecli.base.text import printable
from fusecli.files.pictures import save_picture
from fusecli.fusion.attention_stats import AttentionFindings

TITLE = "fusecli attention"
_TICKS = 12


def draw(path: str, findings: AttentionFindings, query: str, untrained: bool) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    assert findings.heat_map is not None
    queries, keys = findings.queries, list(findings.keys.values())
    starts = list(accumulate(keys, initial=0))
    figure = Figure(figsize=(8, 2.6 if queries == 1 else 5), dpi=150, layout="constrained")
    axes = figure.subplots()
    extent = (-0.5, starts[-1] - 0.5, queries - 0.5, -0.5)
    image = axes.imshow(findings.heat_map, aspect="auto", interpolation="nearest", vmin=0, extent=extent)
    figure.colorbar(image, label="mean attention weight")
    for start in starts[1:-1]:
        axes.axvline(start - 0.5, color="white", linewidth=2)

    # Without parse_math=False, dollar signs in a name would be read as a formula.
    top, middles = axes.secondary_xaxis("top"), [(left + right - 1) / 2 for left, right in pairwise(starts)]
    labels = [f"{printable(name)} ({share:.0%})" for name, share in findings.shares.items()]
    top.set_xticks(middles, labels, parse_math=False, rotation=30 if len(keys) > 4 else 0)
    top.tick_params(length=0)

    # Each feature's tokens are numbered from its own 0, and stop short of the next one's.
    first, second = MaxNLocator(_TICKS, integer=True).tick_values(0, max(1, starts[-1] - 1))[:2]
    spacing = int(second - first)
    numbered = [
        (start, token)
        for start, count in zip(starts, keys, strict=False)
        for token in range(0, max(1, count - spacing // 2), spacing)
    ]
    axes.set_xticks([start + token for start, token in numbered], [str(token) for _, token in numbered])
    axes.set_xlabel("key token")
    axes.set_ylabel(f"query token ({printable(query)})", parse_math=False)
    axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if untrained:
        axes.set_title("untrained weights")
    save_picture(figure, path, TITLE)
