"""fusecli probe."""

import os
import shlex
from pathlib import Path

import numpy as np
import pytest
import reference
from conftest import call, spawn
from reference import assert_close, random_mask, random_tensors
from table_reference import put, read, refusal, report, run

from fusecli.learning import pooled, probe, ridge

MODES = ["last", "first", "average", "max"]


def ridge_outputs(x, y, scored, penalty):
    """By the definition. `penalty` is for each row, on standardised columns."""
    seen, deviation = x[~scored], x[~scored].std(0)
    z = (x - seen.mean(0)) / np.where(deviation > 0, deviation, 1)
    gram = z[~scored].T @ z[~scored] + penalty * len(seen) * np.eye(x.shape[1])
    return z[scored] @ np.linalg.solve(gram, z[~scored].T @ (y[~scored] - y[~scored].mean(0))) + y[~scored].mean(0)


def ridge_score(x, y, penalty, scored=None):
    """Over five contiguous folds, within each class; or on the rows `scored`."""
    has_classes, folds = y.dtype.kind == "i", np.empty(len(y), int)
    for rows in [np.flatnonzero(y == one) for one in set(y)] if has_classes else [np.arange(len(y))]:
        folds[rows] = 5 * np.arange(len(rows)) // len(rows)
    wanted = np.eye(y.max() + 1)[y] if has_classes else y.reshape(len(y), -1)
    outputs = np.zeros(wanted.shape)
    for fold in [folds == i for i in range(5)] if scored is None else [scored]:
        outputs[fold] = ridge_outputs(x.astype("f8"), wanted, fold, penalty)
    outputs, wanted = (values[... if scored is None else scored] for values in (outputs, wanted))
    if has_classes:
        return np.mean([np.mean(outputs[wanted[:, one] == 1].argmax(1) == one) for one in set(y)])
    return np.mean(1 - ((outputs - wanted) ** 2).mean(0) / wanted.var(0))


def problem(task, width, rows=90):
    """Three features in mixed units, of which `c` has no steps and `b` tells most."""
    tensors = random_tensors(a=(rows, 4, width), b=(rows, 4, width), c=(rows, width + 1))
    classes, values = np.arange(rows) % 3, np.random.default_rng(1).standard_normal((rows, 2))
    signal = np.eye(3)[classes] if task == "classes" else np.column_stack([values, values[:, 0]])
    for name, strength in (("b", 0.8), ("c", 0.4)):
        units = np.arange(tensors[name].shape[-1])
        some = (strength * signal[:, units % 3] * (units < 9)).astype("f4")
        tensors[name] += some[:, None] if name == "b" else some
    tensors["b"] = tensors["b"] * np.logspace(-3, 3, width, dtype="f4") + np.float32(5)
    tensors["c"][:, -1] = 7
    y = {"classes": classes, "value": values[:, 0], "columns": values * [1e4, 1] + [0, 1e6]}[task]
    return tensors | {"attention_mask": random_mask((rows, 4)), "y": y}


def features_of(tensors, candidate):
    def pool(x):
        return x if x.ndim == 2 else reference.aggregate([x], candidate["mode"], [tensors.get("attention_mask")])

    return np.hstack([pool(tensors[name]) for name in candidate["features"]])


def probed(tensors, flags=""):
    return report(f"probe {put('in.npz', **tensors)} --target y {flags}")


@pytest.mark.parametrize("task", ["classes", "value", "columns"])
@pytest.mark.parametrize(("width", "rows"), [(5, 90), (150, 90), (90, 195)], ids=["narrow", "wide", "float32"])
def test_under_one_penalty_every_score_is_that_of_the_definition(monkeypatch, task, width, rows):
    monkeypatch.setattr(ridge, "choose_penalty", lambda *_: 0.3)
    tensors = problem(task, width, rows)
    candidates = probed(tensors)["candidates"]
    expected = [ridge_score(features_of(tensors, one), tensors["y"], 0.3) for one in candidates]
    assert [one["score"] for one in candidates] == pytest.approx(expected, abs=2e-4)


def test_the_candidates_are_each_feature_and_mode_then_all_and_all_but_each():
    candidates = probed(problem("classes", 5))["candidates"]
    expected = [(name, mode) for name in "ab" for mode in MODES] + [("c", "none")]
    expected += [(names, "average") for names in ("abc", "ab", "ac", "bc")]
    assert sorted(("".join(one["features"]), one["mode"]) for one in candidates) == sorted(expected)
    scores = [one["score"] for one in candidates]
    assert scores == sorted(scores, reverse=True)
    assert candidates[0]["as_good_as_best"] and not candidates[-1]["as_good_as_best"]


@pytest.mark.parametrize(("count", "combinations"), [(1, 0), (2, 1), (8, 9), (9, 1)])
def test_features_are_left_out_one_by_one_up_to_eight(count, combinations):
    tensors = random_tensors(**{f"x{i}": (20, 2) for i in range(count)}) | {"y": np.arange(20) % 2}
    assert len(probed(tensors)["candidates"]) == count + combinations


@pytest.mark.parametrize(("width", "noise"), [(10, 0.001), (40, 4), (700, 1)])
def test_the_penalty_that_is_chosen_is_nearly_the_best(width, noise):
    x, error = random_tensors(x=(400, width), error=400).values()
    x[:, 1:] += x[:, :1] * (width > 100)
    y = x[:, :10].sum(1) + noise * error
    best = max(ridge_score(x, y, 10.0**exponent) for exponent in (-5, -2, -1, 0, 1))
    assert probed({"x": x, "y": y})["candidates"][0]["score"] == pytest.approx(best, abs=0.05 * (1 - best) + 1e-6)


@pytest.mark.parametrize(("rows", "width", "shift"), [(2000, 900, 0.07), (400, 700, 0.12)], ids=["primal", "dual"])
def test_classes_that_need_a_heavy_penalty_get_it(rows, width, shift):
    """Noise around each class's mean. The penalty of the least squared error is too light to classify it well."""
    noise, means = random_tensors(noise=(rows, width), means=(4, width)).values()
    y = np.arange(rows) % 4
    x = noise + np.float32(shift) * means[y]
    assert probed({"x": x, "y": y})["candidates"][0]["score"] == pytest.approx(ridge_score(x, y, 100), abs=0.015)


@pytest.mark.parametrize(
    ("parts", "flags", "scored"),
    [
        ("train val train test", "--split s", 1),
        ("train test train train", "--split s", 1),
        ("a a a a b", "--split last", 4),
    ],
)
def test_a_stated_split_is_scored_on_its_validation_rows_or_else_its_test_rows(monkeypatch, parts, flags, scored):
    monkeypatch.setattr(ridge, "choose_penalty", lambda *_: 0.3)
    tensors, words = problem("value", 5, 100), parts.split()
    split = np.repeat(words, 100 // len(words))
    is_scored = split == words[scored]
    used = is_scored | (split != "test")
    found = probed(tensors | {"s": split}, f"--features c {flags}")
    x, y = tensors["c"][used], tensors["y"][used]
    assert found["candidates"][0]["score"] == pytest.approx(ridge_score(x, y, 0.3, is_scored[used]), abs=1e-5)
    assert found["baseline"] == pytest.approx(ridge_score(x * 0, y, 1, is_scored[used]), abs=1e-5)


@pytest.mark.parametrize(
    ("width", "shares"), [(1000, [0.5, 0.5]), (20, [0.92, 0.08]), (600, [0.8, 0.1, 0.1]), (300, None)]
)
def test_noise_scores_at_chance_within_its_stated_error(width, shares):
    generator = np.random.default_rng(0)
    y = generator.choice(len(shares), 300, p=shares) if shares else generator.standard_normal(300)
    found = probed(random_tensors(1, x=(300, width)) | {"y": y})
    assert found["baseline"] == pytest.approx(1 / len(shares) if shares else 0, abs=0.02)
    assert all(abs(one["score"] - found["baseline"]) < min(0.1, 3 * one["error"] + 0.02) for one in found["candidates"])


@pytest.mark.parametrize("width", [5, 400])
def test_a_rare_class_counts_as_much_as_a_common_one(width):
    y, (x, shared) = (np.arange(200) % 20 == 0).astype("i8"), random_tensors(x=(200, width), shared=(200, 1)).values()
    x += shared + 3 * y[:, None].astype("f4")
    assert probed({"x": x, "y": y})["candidates"][0]["score"] > 0.8


@pytest.mark.parametrize("width", [20, 400])
def test_a_heavy_penalty_does_not_favour_the_class_that_is_commoner_in_training(monkeypatch, width):
    monkeypatch.setattr(ridge, "choose_penalty", lambda *_: 1e4)
    groups, (x,) = np.arange(130) // 10, random_tensors(x=(130, width)).values()
    y = groups % 2
    x += 3 * y[:, None].astype("f4")
    assert probed({"x": x, "y": y, "g": groups}, "--groups g")["candidates"][0]["score"] > 0.95


def test_one_column_in_large_units_does_not_hide_another():
    x, noise = random_tensors(x=(200, 3), noise=200).values()
    (found,) = probed({"x": x, "y": np.column_stack([1e6 * x[:, 0], noise])})["candidates"]
    assert (found["score"], found["worst_column"]) == pytest.approx((0.5, 0), abs=0.05)


@pytest.mark.parametrize("width", [5, 150])
def test_rows_that_do_not_fit_in_memory_score_the_same(monkeypatch, width):
    tensors = problem("value", width)
    expected = probed(tensors, "--mode average")["candidates"]
    monkeypatch.setattr(pooled, "_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(ridge, "_BLOCK_ELEMENTS", 20 * width)
    found = probed(tensors, "--mode average")["candidates"]
    assert [one["score"] for one in found] == pytest.approx([one["score"] for one in expected], abs=1e-3)


def test_candidates_that_are_too_large_are_folded_and_the_report_says_so(monkeypatch):
    monkeypatch.setattr(probe, "LARGEST_SYSTEM", 50)
    monkeypatch.setattr(probe, "FOLDED_WIDTH", 30)
    tensors = problem("classes", 60)
    tensors["c"] += np.random.default_rng(0).standard_normal((3, 61), "f4")[tensors["y"]]
    found = probed(tensors, "--mode average")
    assert "c" in found["candidates"][0]["features"] and found["candidates"][0]["score"] > 0.9
    assert "folded to 30 columns" in found["notes"][0]


# The command that it ends with

ROWS = 30
Y = np.arange(ROWS) % 2
REAL = random_mask((ROWS, 4)) | (np.arange(4) < 2)
NOISE = random_tensors(1, x=(ROWS, 4, 3), flat=(ROWS, 2))
GOOD = random_tensors(2, x=(ROWS, 4, 3))["x"] + 9 * Y[:, None, None].astype("f4")
LAYERS = np.stack([NOISE["x"], GOOD, -NOISE["x"]])


def pasted(command):
    """The command's result, and the best candidate."""
    found = report(f"{command} --mode average")
    program, *arguments = shlex.split(found["command"])
    assert program == "fusecli"
    return read(call(*arguments, "--json").lines[0]["output"]), found


@pytest.mark.parametrize(
    ("tensors", "flags", "real"),
    [
        ({"h": GOOD, "attention_mask": REAL}, "", REAL),
        ({"a": NOISE["x"], "it's b,c": GOOD, "attention_mask": REAL}, "", REAL),
        ({"h": LAYERS, "valid": REAL}, "--layout LBTD --mask valid", REAL),
        ({"h": LAYERS}, "--layout LBTD --layers -2:", None),
        ({"a": NOISE["x"][None].repeat(2, 0), "h": LAYERS}, "--layout LBTD --layers 2:", None),
        ({"a": NOISE["flat"], "b": GOOD, "c": NOISE["x"]}, "--layers 1", None),
        ({"a": NOISE["x"], "b": GOOD, "m": REAL}, "--mask a=m --mask b=none", None),
        ({"a": NOISE["x"], "b": GOOD, "a_attention_mask": REAL}, "--mask b=none", None),
        ({"a": NOISE["x"], "b": GOOD, "a_attention_mask": REAL}, "", None),
        ({"a": NOISE["x"], "b": GOOD, "m": ~REAL, "n": np.full(ROWS, 3)}, "--padding-mask b=m --lengths a=n", REAL),
        ({"a": NOISE["x"].swapaxes(0, 1), "b": GOOD}, "--layout a=TBD", None),
        ({"h": GOOD}, "--skip 1 --skip-last 1", np.isin(range(4), [1, 2])),
        ({"a": NOISE["x"], "b": GOOD.mean(1), "attention_mask": REAL}, "", None),
        ({"a": NOISE["flat"], "b": GOOD.mean(1)}, "", None),
        ({"a": NOISE["x"], "b": GOOD, "frames": np.repeat(REAL, 2, 1)}, "--mask frames --mask-stride 2", REAL),
        ({"h": GOOD[REAL], "offsets": np.append(0, REAL.sum(1).cumsum())}, "", REAL),
    ],
)
def test_the_command_gives_the_best_candidates_features(tensors, flags, real):
    found, _ = pasted(f"probe {put('in.npz', **tensors, y=Y)} --target y {flags}")
    masks = None if real is None else [np.broadcast_to(real, REAL.shape)]
    assert_close(found["aggregated"], reference.aggregate([GOOD], "average", masks))
    assert found["y"].tolist() == Y.tolist()


def two_halves():
    """The target needs both `b`, which has steps, and `c`, which has none."""
    tensors = random_tensors(a=(100, 2, 20), b=(100, 2, 3), c=(100, 2))
    return tensors | {"y": tensors["b"].sum((1, 2)) + tensors["c"][:, 0] + tensors["c"][:, 1] ** 3 / 4}


def test_the_command_for_several_features():
    tensors = two_halves()
    found, said = pasted(f"probe {put('in.npz', **tensors)} --target y")
    assert said["candidates"][0]["features"] == ["b", "c"]
    assert_close(found["aggregated"], features_of(tensors, said["candidates"][0]))


def test_the_command_keeps_the_split_and_the_groups():
    path = put("in.npz", h=GOOD, y=Y, part=np.repeat(["train", "val"], 15), episode=np.arange(ROWS) // 5)
    found, _ = pasted(f"probe {path} --target y --split part --groups episode")
    assert sorted(found) == ["aggregated", "episode", "part", "y"]


def test_the_report_says_so_if_no_command_gives_the_best():
    said = probed(two_halves(), "--mode average --skip 1")
    assert {"b", "c"} <= set(said["candidates"][0]["features"]) and "--features b " in said["command"]
    assert "the command is for the best that aggregate can give" in said["notes"][-1]


@pytest.mark.parametrize("names", ["same", "own"])
def test_the_command_merges_a_folder_with_its_table(names):
    for row in range(ROWS):
        put(f"bags/s{row}.npz", **{"h" if names == "same" else f"p{row}": LAYERS[:, row]})
    put("t.csv", slide=[f"s{row}" for row in range(1, ROWS)], y=np.array(["cat", "dog"])[Y[1:]])
    found, _ = pasted("probe bags --layout LTD --table t.csv --on slide --missing drop --target y")
    assert_close(found["aggregated"], GOOD.mean(1)[1:])
    assert found["y"][:2] == ["dog", "cat"]


def test_the_command_for_joined_rows_of_tensors():
    for name, x in (("a", NOISE["x"]), ("b", GOOD)):
        put(f"{name}.npz", **{f"p{row}": x[row] for row in range(ROWS)})
    put("t.csv", id=[f"p{row}" for row in range(ROWS)], y=Y)
    found, _ = pasted("probe --join a.npz b.npz --row-per-tensor --table t.csv --target y")
    assert_close(found["aggregated"], GOOD.mean(1))


# The report and the plot


def test_the_report_ranks_the_candidates_and_ends_with_the_command():
    found = probed(problem("classes", 5))
    lines = [" ".join(line.split()) for line in run("probe in.npz --target y").out.splitlines()]
    best = found["candidates"][0]
    assert lines[0].startswith("probe: y 90 rows, 3 classes, 5 folds") and lines[-1] == found["command"]
    assert lines[3].startswith("* ") and f"average {best['score']:.3f} ± {best['error']:.3f}" in lines[3]
    assert "baseline 0.333 always the commonest class" in lines and "a, b: masked by attention_mask" in lines
    assert not any("may be chance" in line for line in lines)
    assert "may be chance" in run("probe in.npz --target y --features a").out


def test_torch_is_not_imported():
    put("in.npz", **problem("classes", 5))
    imports = spawn("probe", "in.npz", "--target", "y", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).err.split()
    assert "numpy" in imports and "torch" not in imports


def test_the_plot_has_a_line_for_each_mode(monkeypatch):
    figures = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, *_, **__: figures.append(figure))
    found = probed({"h": LAYERS, "y": Y}, "--layout LBTD --mode max,first --plot scores.png")
    scores = {(one["mode"], *one["features"]): one["score"] for one in found["candidates"]}
    (axes,) = figures[0].axes
    assert [label.get_text() for label in axes.get_xticklabels()] == ["h.0", "h.1", "h.2"]
    assert {line.get_label(): list(line[0].get_ydata()) for line in axes.containers} == {
        mode: [scores[mode, f"h.{layer}"] for layer in range(3)] for mode in ("max", "first")
    }


def test_a_plot_replaces_only_an_earlier_one():
    command = f"probe {put('in.npz', **{'$h_$': GOOD}, y=Y)} --target y --plot scores.svg"
    run(command), run(command)
    assert Path("scores.svg").read_text().startswith("<?xml")
    Path("scores.svg").write_text("a drawing")
    assert "scores.svg: this file exists" in refusal(command)


@pytest.mark.parametrize(
    ("x", "flags", "status", "message"),
    [
        (GOOD, "--mode sequence", 2, "isn't one"),
        (GOOD, "--plot scores.pdf", 2, ".png or .svg"),
        (GOOD[:, None], "--layout batch-first", 1, "--layout BTTD"),
        (np.where(Y[:, None, None], np.nan, GOOD), "", 1, "row 1"),
        (np.where(Y[:, None], np.inf, GOOD[:, 0]), "", 1, "row 1"),
    ],
)
def test_errors(x, flags, status, message):
    assert message in refusal(f"probe {put('in.npz', x=x, y=Y)} --target y {flags}", status=status)
