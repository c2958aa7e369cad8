"""--join reads several files as one job's tensors; --merge writes several jobs' rows as one file."""

import os

import numpy as np
import pytest
import reference
from conftest import call
from reference import assert_close, load, random_mask, random_tensors, random_weights, recorded, save
from test_batches import AVERAGE, FUSE, both_commands, contents, make_inputs, stems_in

OUT = "out.safetensors"
JOIN = ["--join", "rgb.safetensors", "text.safetensors", "-o", OUT]
RGB, TEXT, EXTRA = random_tensors(rgb=(3, 5, 4), text=(3, 5, 6), extra=(3, 5, 2)).values()


def make_modalities(rgb=(), text=()):
    save("rgb.safetensors", {"tokens": RGB, **dict(rgb)})
    save("text.safetensors", {"tokens": TEXT, **dict(text)})


@pytest.mark.parametrize(
    ("flags", "scales"),
    [
        ([], [RGB, TEXT, EXTRA]),
        (["--features", "text/tokens,words"], [TEXT, EXTRA]),
        (["--features", "text/words,rgb/tokens"], [EXTRA, RGB]),
        (["--features", "*/tokens"], [RGB, TEXT]),
    ],
)
def test_joined_tensors_go_by_name_or_by_stem_and_name(flags, scales):
    make_modalities(text={"words": EXTRA})
    call(*AVERAGE, *JOIN, *flags)
    assert_close(load(OUT)["aggregated"], reference.aggregate(scales, "average"))
    assert [source["path"] for source in recorded()["sources"]] == JOIN[1:3]


def test_an_inputs_mask_covers_its_own_features_only():
    mask, weights = random_mask((3, 5)), random_weights([4, 6], 8)
    make_modalities(text={"attention_mask": mask})
    call(*AVERAGE, *JOIN)
    assert_close(load(OUT)["aggregated"], reference.aggregate([RGB, TEXT], "average", [None, mask]))
    call("fuse", *JOIN, *reference.weights_flags(weights, 2, ["rgb/tokens", "text/tokens"], "rgb/tokens"))
    assert_close(load(OUT)["fused"], reference.fuse([RGB, TEXT], weights, heads=2, masks=[None, mask])[0])


def test_aliases_let_weights_outlive_file_names():
    make_modalities()
    call(*FUSE, *JOIN, "--save-weights", "w.safetensors")
    os.rename("rgb.safetensors", "1.safetensors")
    np.savez("2.npz", tokens=TEXT)
    call("fuse", "--join", "text=2.npz", "rgb=1.safetensors", "--weights", "w.safetensors", "-o", "again.npy")
    assert_close(np.load("again.npy"), load(OUT)["fused"])


def test_a_kept_tensor_that_all_inputs_agree_on_is_kept_once():
    make_modalities({"ids": np.array([7, 8, 9])}, {"ids": np.array([7, 8, 9])})
    call(*AVERAGE, *JOIN, "--keep", "ids")
    assert set(load(OUT)) == {"aggregated", "ids"} and load(OUT)["ids"].tolist() == [7, 8, 9]


@pytest.mark.parametrize(
    ("text", "flags", "status", "message"),
    [
        ({"ids": np.array([7, 9, 8])}, ["--keep", "ids"], 1, "differ in row 1"),
        ({"tokens": TEXT[:2]}, [], 1, "text/tokens"),
        ({}, ["--features", "tokens"], 1, "rgb/tokens"),
        ({}, ["rgb=text.safetensors"], 1, "ALIAS"),
        ({}, ["missing.safetensors"], 1, "missing.safetensors"),
        ({}, ["."], 2, "both files and folders"),
        ({}, ["-o", "text.safetensors", "--force"], 1, "never overwritten"),
    ],
)
def test_inputs_that_do_not_join(text, flags, status, message):
    make_modalities({"ids": np.array([7, 8, 9])}, text)
    before = contents(".")
    assert message in call(*AVERAGE, *JOIN, *flags, status=status).err
    assert contents(".") == before


def test_folders_pair_by_relative_path_and_a_lone_file_fails_alone():
    make_inputs("rgb", ["x", "only_rgb", "sub/x"])
    make_inputs("text", ["sub/x", "x", "only_text"])
    arguments = [*AVERAGE, "--join", "rgb/", "words=text", "--features", "rgb/a,words/b", "-o", "out"]
    ran = call(*arguments, status=1)
    assert "text/only_rgb.safetensors" in ran.err and "rgb/only_text.safetensors" in ran.err
    assert stems_in("out") == {"x", "sub/x"}
    for name in contents("out"):
        expected = reference.aggregate([load(f"rgb/{name}")["a"], load(f"text/{name}")["b"]], "average")
        assert_close(load(f"out/{name}")["aggregated"], expected)

    os.utime("text/x.safetensors", (1, 1))
    lines = call(*arguments, "--resume", "--json", status=1).lines
    assert [line["input"] for line in lines if line["status"] == "ok"] == [["rgb/x.safetensors", "text/x.safetensors"]]


@pytest.mark.parametrize("command", [AVERAGE, ["aggregate", "--mode", "sequence"], [*FUSE, "--attention"]], ids=str)
def test_merge_stacks_every_tensor_in_input_order(command, everywhere):
    names = ["z.safetensors", "none.safetensors", "a.safetensors", "m.safetensors"]
    for name, rows in zip(names, [3, 0, 1, 4], strict=True):
        per_row = {"a_attention_mask": random_mask((rows, 5), rows), "ids": np.arange(rows) + 10 * rows}
        save(name, random_tensors(rows, a=(rows, 5, 4), b=(rows, 5, 6)) | per_row)
    arguments = [*command, *names, "--keep", "ids", "--jobs", 1, *everywhere]
    call(*arguments, "-o", "apart")
    ran = call(*arguments, "--merge", "-o", OUT, "--json")
    merged, parts = load(OUT), [load(f"apart/{name}") for name in names]
    assert merged.keys() == parts[0].keys()
    for name, values in merged.items():
        np.testing.assert_array_equal(values, np.concatenate([part[name] for part in parts]))
    assert [(line["input"], line["status"]) for line in ran.lines] == [(name, "ok") for name in names]
    assert {source["path"]: source["rows"] for source in recorded()["sources"]} == dict(
        zip(names, [[0, 3], [3, 3], [3, 4], [4, 8]], strict=True)
    )


def test_a_folder_of_results_merges_like_its_inputs():
    make_inputs("in", range(12))
    call(*AVERAGE, "in", "--merge", "-o", "direct.npy")
    call(*AVERAGE, "in", "-o", "results")
    call("aggregate", "results", "--mode", "none", "--merge", "-o", OUT)
    np.testing.assert_array_equal(load(OUT)["aggregated"], np.load("direct.npy"))


def test_joined_folders_merge():
    rgb, text = make_inputs("rgb", "xy"), make_inputs("text", "yx")[::-1]
    call(*AVERAGE, "--join", "rgb", "text", "--features", "rgb/a,text/b", "--merge", "-o", OUT)
    scales = [np.concatenate([load(path)[name] for path in paths]) for paths, name in [(rgb, "a"), (text, "b")]]
    assert_close(load(OUT)["aggregated"], reference.aggregate(scales, "average"))


@pytest.mark.parametrize("bytes_lost", [0, 8])
def test_a_merged_file_among_its_inputs_is_replaced_and_not_read(bytes_lost):
    make_inputs("in", "xy")
    call(*AVERAGE, "in", "--merge", "-o", "in/all.safetensors")
    before = contents("in")
    os.truncate("in/all.safetensors", len(before["all.safetensors"]) - bytes_lost)
    call(*AVERAGE, "in", "--merge", "-o", "in/all.safetensors")
    assert contents("in") == before


@both_commands
@pytest.mark.parametrize(
    "last",
    [
        random_tensors(a=(2, 3, 4), b=(2, 3, 7)),
        random_tensors(a=(2, 3, 6), b=(2, 3, 4)),
        random_tensors(a=(2, 3, 4), c=(2, 3, 6)),
        {"a": np.ones((2, 3, 4), "f8"), "b": np.ones((2, 3, 6), "f8")},
        {"a": np.full((2, 3, 4), np.nan, "f4"), "b": np.ones((2, 3, 6), "f4")},
    ],
    ids=["wider", "swapped", "renamed", "float64", "nan"],
)
def test_a_merge_that_fails_leaves_the_earlier_result(command, last):
    make_inputs("in", "xy")
    call(*command, "in", "--merge", "-o", OUT)
    save("in/z.safetensors", last)
    before = contents(".")
    ran = call(*command, "in", "--merge", "-o", OUT, status=1)
    assert "in/z.safetensors" in ran.err and "nothing written" in ran.out
    assert contents(".") == before


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("", 2, "-o FILE"),
        ("-o out/", 2, "-o FILE"),
        (f"-o {OUT} --resume", 2, "--resume"),
        (f"-o {OUT} --shard 0/2", 2, "--shard"),
        (f"-o {OUT} --scheduler unused://", 2, "--scheduler"),
        ("-o in/y.safetensors --force", 1, "never overwritten"),
        (f"-o {OUT} --dry-run", 0, "2 planned"),
    ],
)
def test_merges_that_write_nothing(flags, status, message):
    make_inputs("in", "xy")
    before = contents(".")
    ran = call(*AVERAGE, "in", "--merge", *flags.split(), status=status)
    assert message in ran.err + ran.out
    assert contents(".") == before
