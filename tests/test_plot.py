"""fuse --plot."""

import os
from pathlib import Path

import numpy as np
import pytest
from conftest import call
from reference import assert_close, fuse, load, random_mask, random_tensors, random_weights, save, weights_flags

Figure = pytest.importorskip("matplotlib.figure").Figure
FEATURES = random_tensors(q=(4, 5, 6), a=(4, 3, 4), b=(4, 7, 5))


@pytest.fixture
def figures(monkeypatch):
    """The figures that a run would save. Rendering them is slow, and left to the tests that read the file."""
    drawn = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: drawn.append(figure))
    return drawn


def plot(path, *flags, features=FEATURES, status=0):
    return call("fuse", save("in.safetensors", features), "--hidden-dim", 8, "--plot", path, *flags, status=status)


def test_the_map_is_the_attention_averaged_over_real_rows(everywhere, figures):
    masks = [random_mask(feature.shape[:2], seed) for seed, feature in enumerate(FEATURES.values())]
    masks[0][0] = True
    weights = random_weights([6, 4, 5], 8)
    save("in", FEATURES | {f"{name}_attention_mask": mask for name, mask in zip(FEATURES, masks, strict=True)})
    call("fuse", "in", *weights_flags(weights, 2, FEATURES, "q"), "--plot", "map.png", *everywhere)
    attention = fuse(list(FEATURES.values()), weights, 2, masks=masks)[1]
    axes, wanted = figures[0].axes[0], attention.sum(0) / masks[0].sum(0)[:, None]
    assert_close(np.asarray(axes.images[0].get_array()), wanted)
    share = attention[..., :3].sum() / attention.sum()
    assert [label.get_text() for label in axes.child_axes[0].get_xticklabels()] == [
        f"a ({share:.0%})",
        f"b ({1 - share:.0%})",
    ]
    assert [line.get_xdata()[0] for line in axes.lines] == [2.5]
    assert "attention" not in load("in.fused.safetensors")


@pytest.mark.parametrize(
    ("shapes", "cells"),
    [
        ([(2, 4), (2, 5), (2, 3, 5)], (1, 4)),
        ([(2, 3, 2, 4), (2, 3, 6, 5)], (2, 6)),
        ([(1, 600, 4), (1, 700, 5)], (512, 512)),
    ],
    ids=["vectors", "time-and-tokens", "long"],
)
def test_features_of_any_rank_and_length(shapes, cells, figures):
    features = random_tensors(**{f"x{i}": shape for i, shape in enumerate(shapes)})
    plot("map.png", "--layout", "batch-first", features=features)
    axes = figures[0].axes[0]
    assert axes.images[0].get_array().shape == cells and axes.get_title() == "untrained weights"


@pytest.mark.parametrize(("path", "start"), [("new/map.png", b"\x89PNG"), ("map.SVG", b"<?xml")])
def test_a_plot_is_written_and_the_same_command_gives_the_same_bytes(path, start):
    features = dict(zip(["$q_$", "[/b]\x1b", r"$\oops$"], FEATURES.values(), strict=True))
    assert not plot(path, features=features).err
    first = Path(path).read_bytes()
    plot(path, features=features)
    assert first.startswith(start) and Path(path).read_bytes() == first


def test_another_picture_needs_force(figures):
    Path("map.png").write_text("a photograph")
    assert "--force" in plot("map.png", status=1).err
    assert sorted(os.listdir()) == ["in.safetensors", "map.png"] and not figures
    plot("map.png", "--force")
    assert figures


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("map.pdf", 2, ".png or .svg"),
        ("map.png --features q", 1, "no attention"),
        ("map.png --resume", 2, "--resume"),
        ("map.png other.safetensors -o out", 2, "single input"),
        ("map.png -o map.png", 2, "format of map.png"),
        ("map.png --query c", 1, "--query"),
        ("map.png --dry-run", 0, ""),
    ],
)
def test_runs_that_draw_nothing(arguments, status, message):
    assert message in plot(*arguments.split(), status=status).err
    assert os.listdir() == ["in.safetensors"]
