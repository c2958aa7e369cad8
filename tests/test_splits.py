"""Splits, targets, standardising and scores, which probe and fit share."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import random_tensors
from table_reference import put, refusal, report, result

from fusecli.learning.splits import TRAIN, Splitter
from fusecli.learning.standardising import standardiser_of
from fusecli.learning.targets import Targets

FIT = "fit --hidden-dim 8 --heads 2 --epochs 1 -o w.safetensors --force --threads 1"
COMMANDS = ["probe", pytest.param(FIT, id="fit")]
X = random_tensors(x=(40, 3))["x"]
Y = np.arange(40) % 2
VALUES = X[:, 0] + np.arange(40) / 10
SPLIT = np.array(["train", "val", "train", "test"]).repeat(10)


def on(command, **tensors):
    return f"{command} {put('in.npz', **{'x': X, 'y': Y} | tensors)} --target y"


def r_squared(predicted, actual):
    return 1 - ((predicted - actual) ** 2).mean(0) / actual.var(0)


# Which rows are held out


@pytest.mark.parametrize(
    ("flags", "validation", "test"),
    [
        ("", range(34, 40), []),
        ("--split last --validation 0.5", range(20, 40), []),
        ("--groups group", [35, 36, 37, 38, 39], []),
        ("--split split", range(10, 20), range(30, 40)),
        ("--split spelled", range(10, 20), range(30, 40)),
        ("--split no_test", range(10, 20), []),
        ("--split no_val", range(25, 30), range(30, 40)),
    ],
)
def test_fit_scores_the_rows_of_the_split_beside_the_training_rows_mean(flags, validation, test):
    columns = {"split": SPLIT, "no_test": np.where(SPLIT == "test", "train", SPLIT), "group": np.arange(40) // 5}
    columns["no_val"] = np.where(SPLIT == "val", "train", SPLIT)
    columns["spelled"] = np.array(["Train", "VALID", "validation", "dev", " train", "TEST"]).repeat(
        [10, 3, 3, 4, 10, 10]
    )
    y = np.column_stack([1e4 * VALUES, X[:, 1]])
    found = report(f"{on(FIT, y=y, **columns if flags else {})} {flags}")
    predicted = result("fuse in.npz --weights w.safetensors")["prediction"]
    mean = np.delete(y, [*validation, *test], 0).mean(0)
    assert ("test" in found) == bool(test)
    for part, rows in (("validation", validation), ("test", test))[: 1 + bool(test)]:
        each = r_squared(predicted[rows], y[rows])
        expected = {"rows": len(rows), "r2": each.mean(), "worst_r2": each.min()}
        expected |= {"baseline": r_squared(mean, y[rows]).mean(), "loss": ((predicted - y)[rows] ** 2).mean()}
        assert found[part] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("flags", "held_out"), [("", [*range(24, 30), 38, 39]), ("--split last", range(32, 40))])
def test_the_end_of_each_class_is_held_out_and_the_baseline_is_the_commonest(flags, held_out):
    y = (np.arange(40) >= 30).astype("i8")
    found = report(f"{on(FIT, y=y)} --validation 0.2 {flags}")["validation"]
    logits = result("fuse in.npz --weights w.safetensors")["logits"][held_out].astype("f8")
    losses = np.log(np.exp(logits).sum(1)) - logits[range(8), y[held_out]]
    accuracy, baseline = np.mean(logits.argmax(1) == y[held_out]), np.mean(y[held_out] == 0)
    assert found == pytest.approx({"rows": 8, "loss": losses.mean(), "accuracy": accuracy, "baseline": baseline}, 1e-5)


@given(
    st.lists(st.tuples(st.integers(0, 7), st.integers(0, 2)), min_size=2, max_size=60).filter(
        lambda x: len(dict(x)) > 1
    ),
    st.sampled_from([None, "last", "random"]),
    st.booleans(),
)
def test_no_group_is_ever_on_both_sides(rows, kind, one_class_each):
    groups, classes = np.array(rows).T
    splitter = Splitter(Targets(groups % 3 if one_class_each else classes, 3), kind, None, groups, seed=0)
    is_training = splitter.for_training(0.15) == TRAIN
    assert set(groups[is_training]).isdisjoint(groups[~is_training]) and 0 < is_training.sum() < len(rows)
    parts, trials = splitter.for_probing()
    assert all(len(set(parts[groups == group])) == 1 for group in groups)
    assert all(trial.scored not in trial.training and {trial.scored, *trial.training} == set(parts) for trial in trials)


def test_a_random_split_follows_its_seed():
    scores = [report(f"{on('probe', y=VALUES)} --split random --seed {seed}")["candidates"] for seed in (1, 1, 2)]
    assert scores[0] == scores[1] != scores[2]


def episodes(shuffled):
    """Each has ten nearly equal frames, and a label that nothing predicts."""
    generator = np.random.default_rng(5)
    episode = generator.permutation(800) // 10 if shuffled else np.arange(800) // 10
    frames = generator.standard_normal((80, 100), "f4")[episode] + 0.01 * generator.standard_normal((800, 100), "f4")
    return {"x": frames, "y": generator.permutation(80)[episode] % 2} | ({"episode": episode} if shuffled else {})


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(("shuffled", "flags"), [(False, ""), (True, "--groups episode")])
def test_near_copies_leak_only_if_they_are_shuffled_apart(command, shuffled, flags):
    def score(flags):
        found = report(f"{on(command.replace('--epochs 1', '--epochs 4 --learning-rate 0.03'), **tensors)} {flags}")
        return found["validation"]["accuracy"] if "validation" in found else found["candidates"][0]["score"]

    tensors = episodes(shuffled)
    assert score(flags) < 0.8 and score("--split random") > 0.95


def test_the_standard_error_counts_groups_and_not_their_rows():
    tensors = episodes(shuffled=True)
    tensors["split"] = np.where(tensors["episode"] < 40, "train", "val")
    (found,) = report(f"{on('probe', **tensors)} --split split --groups episode")["candidates"]
    assert found["error"] == pytest.approx(0.5 / np.sqrt(40), rel=0.25)


# The stops


@pytest.mark.parametrize("command", ["probe", FIT], ids=["probe", "fit"])
@pytest.mark.parametrize(
    ("tensors", "flags", "message"),
    [
        ({"split": SPLIT}, "", "--split split"),
        ({"episode_index": Y}, "", "--groups episode_index"),
        ({"PatientID": SPLIT}, "", "--groups PatientID"),
        ({"meta.speakers": Y}, "", "--groups meta.speakers"),
        ({"split": np.arange(40) % 5}, "--split split", "the split split is '0' in row 0"),
        ({"split": np.where(np.arange(40) == 7, "", SPLIT)}, "--split split", "is '' in row 7"),
        ({"split": ["val"] * 40}, "--split split", "no train rows"),
        ({"split": SPLIT, "g": np.arange(40) // 4}, "--split split --groups g", "cuts 2 groups in two, first '2'"),
        ({"g": Y * 0}, "--groups g", "all one group"),
        ({"g": ["a", ""] * 20}, "--groups g", "empty in row 1"),
        ({}, "--split folds", "--split names folds"),
        ({"y": np.arange(40) % 9}, "", "9 classes for 40 rows"),
        ({"y": Y * 0}, "", "the same in every row"),
        ({"y": np.ones(40)}, "", "the same in every row"),
        ({"y": SPLIT}, "--task regress", "text"),
        ({"y": ["a", "b", ""] * 13 + ["a"]}, "", "empty in row 2"),
        ({"y": X[:, :2]}, "--task classify", "(40, 2)"),
    ],
)
def test_stops(command, tensors, flags, message):
    assert message in refusal(f"{on(command, **tensors)} {flags}")


def test_a_column_of_the_table_stops_the_run_too():
    table = put("t.csv", id=range(40), subject=[f"s{row // 4}" for row in range(40)])
    command = f"{on('probe', id=np.arange(40))} --table {table}"
    assert "--groups subject" in refusal(command)
    assert "in whole groups" in report(f"{command} --groups subject")["split"]


@pytest.mark.parametrize(
    ("tensors", "flags"),
    [
        ({"episode": Y}, "--split random"),
        ({"episode": Y}, "--split last"),
        ({"speaker": Y}, "--target speaker"),
        ({"subjective": Y, "group_mean": VALUES, "episode_ends": np.ones((40, 2), "i8")}, ""),
    ],
)
def test_what_does_not_stop(tensors, flags):
    assert report(f"{on('probe', **tensors)} {flags}")["rows"] == 40


# Targets


@pytest.mark.parametrize(
    ("y", "flags", "task", "baseline"),
    [
        (Y, "", "classification", 1 / 2),
        (Y > 0, "", "classification", 1 / 2),
        (np.arange(40) % 8, "", "classification", 1 / 8),
        (np.arange(40) % 10, "--task classify", "classification", 1 / 10),
        ([f"c{row % 10}" for row in range(40)], "", "classification", 1 / 10),
        (Y - 0.5, "--task classify", "classification", 1 / 2),
        (Y * 1.0, "", "regression", 0),
        (Y - 5, "--task regress", "regression", 0),
    ],
)
def test_the_task_follows_the_targets_type_unless_it_is_given(y, flags, task, baseline):
    found = report(f"{on('probe', y=y)} {flags}")
    assert (found["task"], found["baseline"]) == (task, pytest.approx(baseline))


def test_classes_are_numbered_over_all_files():
    whole = report(on("probe", y=SPLIT))["candidates"]
    halves = [put(f"{i}.npz", x=X[rows], y=SPLIT[rows].tolist()) for i, rows in enumerate([slice(15), slice(15, 40)])]
    assert report("probe --target y", *halves)["candidates"] == whole


# Standardising


def test_blocks_are_standardised_as_one_table_and_a_constant_column_is_only_centred():
    values = np.column_stack([1e9 + VALUES.astype("f8"), 1e-20 * X[:, 1], np.full(40, 0.1)])
    found = standardiser_of(np.split(values, [1, 17]), 3)
    np.testing.assert_allclose(found.mean, values.mean(0), 1e-12)
    np.testing.assert_allclose(found.scale, [*values.std(0)[:2], 1], 1e-7)


def test_the_rows_held_out_have_no_part_in_the_weights():
    spoiled = np.where(SPLIT == "train", 1, 1000)
    digests = [
        report(f"{on(FIT, x=(X * factor[:, None]).astype('f4'), y=VALUES * factor, split=SPLIT)} --split split")[
            "digest"
        ]
        for factor in (np.ones(40), spoiled)
    ]
    assert digests[0] == digests[1]
