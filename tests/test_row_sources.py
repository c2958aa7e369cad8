"""The same rows give the same result from every source, layout and format."""

import os
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from conftest import call
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import (
    POOLINGS,
    aggregate,
    assert_close,
    flags_of,
    fuse,
    leading_mask,
    load,
    random_tensors,
    random_weights,
    save,
    texts,
)
from sources import ONE_MASK, SOURCES, Sample, put, sources

OUT = "out.safetensors"
ALL_MODES = ",".join(POOLINGS)
SAMPLE = Sample([3, 9, 1, 6, 2, 2, 5])


def output(*arguments):
    call(*arguments, "-o", OUT, "--quiet")
    return load(OUT)


def stored(sample, source):
    """The features and their mask, with the padding where a result of `source` has it."""
    arrange = sample.shifted if source.steps == "left" else np.asarray
    return [arrange(layer) for layer in sample.layers[: len(source.names)]], arrange(sample.mask)


def assert_steps(result, name, expected, sample, source):
    mask = stored(sample, source)[1]
    if source.steps == "packed":
        assert_close(result[name], expected[mask])
        assert result["offsets"].tolist() == sample.offsets.tolist()
    else:
        assert_close(result[name], expected)
        assert np.array_equal(result.get("attention_mask", np.ones_like(mask)), mask)


def check_aggregate(sample, source, arguments, mode, **options):
    features, mask = stored(sample, source)
    padded = ["--pad"] if mode == "flatten" else []
    result = output("aggregate", *arguments, "--mode", mode, *padded, *flags_of(options))
    expected = aggregate(features, mode, [mask] * len(features), **options)
    if mode == "sequence":
        assert_steps(result, "aggregated", expected, sample, source)
    else:
        assert_close(result["aggregated"], expected)


def check_fuse(sample, source, arguments):
    features, mask = stored(sample, source)
    weights = random_weights([x.shape[2] for x in features], 8)
    flags = ["--weights", save("block.weights", weights), "--heads", 2, *source.for_each]
    if len(features) > 1:  # a lone feature may have any name
        flags += ["--features", "h" if "--layers" in arguments else ",".join(source.names), "--query", source.names[0]]
    expected = fuse(features, weights, 2, masks=[mask] * len(features))[0]
    assert_steps(output("fuse", *arguments, *flags), "fused", expected, sample, source)


@pytest.mark.parametrize("source", sources())
def test_every_source_gives_the_same(source, everywhere):
    arguments = [*source.write(SAMPLE), *everywhere]
    for mode in (ALL_MODES, "sequence"):
        check_aggregate(SAMPLE, source, arguments, mode)
    check_fuse(SAMPLE, source, arguments)


@settings(max_examples=60)
@given(
    st.sampled_from(list(SOURCES)),
    st.lists(st.integers(1, 7), min_size=1, max_size=6),
    st.integers(1, 5),
    st.sampled_from([*POOLINGS, ALL_MODES, "sequence", "flatten"]),
    st.sampled_from([{}, {"normalize": True}, {"truncate": 2}, {"combine": "mean"}]),
)
def test_rows_of_any_lengths(name, counts, width, mode, options):
    sample, source = Sample(counts, width), SOURCES[name]
    with tempfile.TemporaryDirectory(dir=".") as folder, chdir(folder):
        arguments = source.write(sample)
        check_aggregate(sample, source, arguments, mode, **options)
        check_fuse(sample, source, arguments)


@pytest.mark.parametrize("source", sources("left", "batches", "files-TLD", "tensors-h5", "packed-own", "lists-arrow"))
def test_a_result_with_steps_is_pooled_like_its_input(source):
    call("aggregate", *source.write(SAMPLE), "--mode", "sequence", "-o", "steps.safetensors")
    joined = np.concatenate(SAMPLE.layers[: len(source.names)], 2)
    pooled = output("aggregate", "steps.safetensors", "--mode", ALL_MODES)["aggregated"]
    assert_close(pooled, aggregate([joined], ALL_MODES, [SAMPLE.mask]))


def test_a_merge_pads_packed_rows():
    first, second = Sample([2, 4]), Sample([5, 1, 3], seed=1)
    for name, sample in (("in/1.npz", first), ("in/2.npz", second)):
        put(name, {"a": sample.packed["a"], "offsets": sample.offsets})
    result = output("aggregate", "in", "--mode", "sequence", "--merge")
    assert "offsets" not in result and result["attention_mask"].sum(1).tolist() == [2, 4, 5, 1, 3]
    assert_close(result["aggregated"][result["attention_mask"]], np.vstack([first.packed["a"], second.packed["a"]]))


@pytest.mark.parametrize("source", sources("files-npy", "files-TLD", "tensors-h5"))
def test_rows_from_files_and_tensors_carry_their_names(source):
    call("aggregate", *source.write(SAMPLE), "--mode", "average", "-o", "pooled.safetensors")
    again = output("aggregate", "pooled.safetensors", "--mode", "none")
    assert texts(again["id"]) == ["s0", "s5", "s10", "s15", "s20", "s25", "s30"]


@pytest.mark.parametrize("source", sources("BTLD", "files-npy", "tensors-h5", "packed-offsets", "lists-parquet"))
def test_fit_learns_from_any_source_what_it_learns_from_a_padded_batch(source):
    sample = Sample([1 + i % 5 for i in range(20)])
    ids, features = np.array([f"s{5 * i}" for i in range(20)]), sample.layers[: len(source.names)]
    Path("y.csv").write_text("id,y\n" + "".join(f"{id},{i % 3}.5\n" for i, id in enumerate(ids)))
    flags = ["--table", "y.csv", "--target", "y", "--hidden-dim", 8, "--heads", 2, "--epochs", 2, "--fusion", "mlp"]
    put("plain.npz", dict(zip("ab", features, strict=False)) | {"attention_mask": sample.mask, "id": ids})
    call("fit", "plain.npz", *ONE_MASK, *flags, "-o", "plain.weights")

    arguments = [word for word in source.write(sample) if word != "--merge"]
    if arguments[0].startswith("in."):  # its rows have no names of their own
        arguments = ["--join", *arguments, put("y.npy", np.arange(20) % 3 + 0.5)]
        flags = flags[2:]
    call("fit", *arguments, *flags, "-o", "own.weights")
    for name, expected in load("plain.weights").items():
        assert_close(load("own.weights")[name], expected, 1e-4)


@pytest.mark.parametrize(
    ("layout", "shape", "as_read"),
    [
        ("TTD", (3, 5, 4), lambda x: x.reshape(1, 15, 4)),
        ("DHW", (4, 3, 5), lambda x: x.reshape(1, 4, 15).swapaxes(1, 2)),
        ("bdhw", (2, 4, 3, 5), lambda x: x.reshape(2, 4, 15).swapaxes(1, 2)),
        ("HBWD", (3, 2, 5, 4), lambda x: x.swapaxes(0, 1).reshape(2, 15, 4)),
        ("BTDT", (2, 3, 4, 5), lambda x: x.swapaxes(2, 3).reshape(2, 15, 4)),
    ],
)
def test_several_axes_of_steps_are_read_row_by_row(layout, shape, as_read, everywhere):
    x = random_tensors(x=shape)["x"]
    result = output("aggregate", put("x.npy", x), "--layout", layout, "--mode", ALL_MODES, *everywhere)
    assert_close(result["aggregated"], aggregate([as_read(x)], ALL_MODES))


@pytest.mark.parametrize(
    ("layers", "picked"),
    [("0,-1", [0, 11]), ("-3:", [9, 10, 11]), ("10,2", [10, 2]), ("::-5", [11, 6, 1]), (":2,5", [0, 1, 5])],
)
@pytest.mark.parametrize("is_stacked", [True, False], ids=["stacked", "apart"])
def test_layers_are_picked_as_python_would(layers, picked, is_stacked):
    x = random_tensors(x=(12, 2, 3, 4))["x"]
    save("in", {"h": x} if is_stacked else {f"h.{i}": layer for i, layer in enumerate(x)})
    layout = ["--layout", "LBTD"] if is_stacked else []
    (line,) = call("aggregate", "in", *layout, "--layers", layers, "-o", OUT, "--json").lines
    assert [feature["name"] for feature in line["features"]] == [f"h.{i}" for i in picked]
    assert_close(load(OUT)["aggregated"], aggregate(x[picked]))


def test_a_lone_matrix_is_one_sample_and_a_result_never_is():
    x = SAMPLE.a[1]
    assert "one sample" in call("aggregate", put("x.npy", x), "--mode", "max", "-o", "max.safetensors").out
    assert_close(load("max.safetensors")["aggregated"], x.max(0, keepdims=True))
    call("aggregate", put("batch.npz", {"x": SAMPLE.a, "lengths": SAMPLE.counts}), "-o", "pooled.safetensors")
    assert "--mode none" in call("aggregate", "pooled.safetensors", "--mode", "max", status=1).err


STEPS = random_tensors(x=(10, 4))
LISTS = pa.list_(pa.list_(pa.float32()))


@pytest.mark.parametrize(
    ("name", "content", "flags", "message"),
    [
        ("in.npz", STEPS | {"lengths": [3, 6]}, "", "add up to 9"),
        ("in.npz", STEPS | {"x_lengths": [3, 8]}, "", "add up to 11"),
        ("in.npz", STEPS | {"n": [12, -2]}, "--lengths n", "row 1 a negative length"),
        ("in.npz", STEPS | {"n": [4.5, 5.5]}, "--lengths n", "whole numbers"),
        ("in.npz", STEPS | {"offsets": [0, 3, 9]}, "", "end at 9"),
        ("in.npz", STEPS | {"cu_seqlens": [0, 3, 11]}, "", "end at 11"),
        ("in.npz", STEPS | {"at": [3, 6, 10]}, "--offsets at", "don't start at 0"),
        ("in.npz", STEPS | {"at": [0, 7, 3, 10]}, "--offsets at", "row 1 a negative length"),
        ("in.npz", STEPS | {"at": [[0, 3, 10]]}, "--offsets at", "whole numbers"),
        ("in.npz", STEPS | {"at": [0, 3, 3, 10]}, "--offsets at", "row 1 has no real step"),
        ("in.npz", STEPS, "--offsets nowhere", "names nowhere"),
        ("in.npz", STEPS, "--lengths words.txt", "line 1 is 'length'"),
        ("in.npz", {"x": SAMPLE.a, "at": SAMPLE.offsets}, "--offsets at", "cut none of x"),
        ("in.npz", STEPS | {"y": np.ones((3, 5), "f4")}, "--row-per-tensor", "agree in width"),
        ("in.npz", {"x": SAMPLE.a}, "--row-per-tensor", "(7, 9, 4)"),
        ("in.npz", {"x": SAMPLE.layers}, "--layout LBTD --layers 2", "picks none of the 2"),
        ("in.npz", {"x": SAMPLE.layers}, "--layout LBTD --layers 1,-1", "twice"),
        ("in.npz", {"x": SAMPLE.layers}, "--layout TLD", "doesn't fit"),
        ("in.npy", np.zeros((3, 4, 5), "V2"), "", "bfloat16"),
        *(
            (name, {"x": pa.array(rows, LISTS)}, "", message)
            for name in ("in.parquet", "in.arrow")
            for rows, message in [
                ([[[1, 2]], [[3, 4]], [[5, 6]], None], "null"),
                ([[[1, 2]], [[3, 4], None]], "null"),
                ([[[1, 2]], [[3, None]]], "null"),
                ([[[1, 2]], [[3, 4]], [[5, 6], [7], [8, 9, 10]]], "row 2"),
                ([[[1, 2]], []], "row 1 has no real step"),
            ]
        ),
    ],
)
def test_rows_that_cannot_be_read_leave_nothing_written(name, content, flags, message):
    Path("words.txt").write_text("length\n4\n6\n")
    ran = call("aggregate", put(name, content), "--mode", "average", *flags.split(), "-o", OUT, status=1)
    assert message in ran.err and name + ":" in ran.err.replace("words.txt:", name + ":")
    assert sorted(os.listdir()) == [name, "words.txt"]


@pytest.mark.parametrize("share", [0.05, 0.5, 0.999])
@pytest.mark.parametrize("source", sources("padded-h5", "lists-parquet"))
def test_a_cut_file_leaves_nothing_written(source, share):
    (name,) = source.write(SAMPLE)
    os.truncate(name, int(os.path.getsize(name) * share))
    assert "truncated" in call("aggregate", name, "--mode", "average", status=1).err
    assert os.listdir() == [name]


def test_a_folder_of_two_formats_stops_unless_one_is_safetensors():
    put("in/a.npy", SAMPLE.a), put("in/b.npz", {"x": SAMPLE.a})
    assert "1 .npy file, 1 .npz file" in call("aggregate", "in", "-o", "out", status=1).err
    put("in/c.safetensors", {"x": SAMPLE.a})
    call("aggregate", "in", "-o", "out")
    assert os.listdir("out") == ["c.safetensors"]


@pytest.mark.parametrize(
    ("path", "write"),
    [
        ("n.npy", lambda numbers: np.save("n.npy", numbers.astype(">i4"))),
        ("n.npz", lambda numbers: np.savez_compressed("n.npz", numbers)),
        ("n.pt", lambda numbers: torch.save(torch.tensor(numbers), "n.pt")),
    ],
)
@pytest.mark.parametrize("kind", ["padded", "packed", "offsets"])
def test_lengths_and_offsets_in_a_file_of_one_tensor(path, write, kind):
    x, lengths = random_tensors(x=(3, 5, 4))["x"], np.array([5, 2, 3])
    real = leading_mask(lengths, 5)
    np.save("x.npy", x if kind == "padded" else x[real])
    write(np.array([0, 5, 7, 10]) if kind == "offsets" else lengths)
    flag = "--offsets" if kind == "offsets" else "--lengths"
    call("aggregate", "x.npy", flag, path, "--mode", "average", "-o", "out.safetensors")
    assert_close(load("out.safetensors")["aggregated"], aggregate([x], "average", [real]))


def test_a_file_of_several_lists_must_be_joined():
    x, lengths = random_tensors(x=(3, 5, 4))["x"], np.array([5, 2, 3])
    np.save("x.npy", x)
    np.savez("n.npz", n=lengths, labels=[1, 1, 2])
    assert "--join" in call("aggregate", "x.npy", "--lengths", "n.npz", status=1).err
    call("aggregate", "x.npy", "n.npz", "--join", "--lengths", "n", "-o", "out.safetensors")
    assert_close(load("out.safetensors")["aggregated"], x[range(3), lengths - 1])


def test_nan_in_a_packed_row_can_be_masked_as_the_hint_says():
    x, real = random_tensors(x=(6, 4))["x"], np.arange(6) != 4
    x[4, 1] = np.nan
    np.savez("in.npz", x=x, offsets=[0, 3, 6])
    assert "leave it out with --mask" in call("aggregate", "in.npz", "--mode", "max", status=1).err
    np.savez("in.npz", x=x, offsets=[0, 3, 6], good=real)
    call("aggregate", "in.npz", "--mode", "max", "--mask", "good", "-o", "out.safetensors")
    assert_close(load("out.safetensors")["aggregated"], np.array([x[:3].max(0), x[[3, 5]].max(0)]))
