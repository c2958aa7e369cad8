"""Every input format gives what the same tensors give in a safetensors file."""

import collections
import json
import os
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import call, spawn
from reference import aggregate, assert_close, load, random_tensors, recorded, save

SCALES = random_tensors(a=(3, 6, 4), b=(3, 2, 5))
A, B = map(torch.from_numpy, SCALES.values())
MEANS = aggregate(SCALES.values(), "average")
MASK = np.arange(6) < np.array([[2], [6], [3]])
MASKED_MEANS = aggregate([A], "average", [MASK])
Pair = collections.namedtuple("Pair", "a b")


def result_of(path, *flags, mode="average"):
    call("aggregate", path, "--mode", mode, "-o", "out.safetensors", *flags)
    return load("out.safetensors")["aggregated"]


def write_index(weight_map, path="set/model.safetensors.index.json", encoding="utf-8"):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2), encoding)
    return path


def write_shards(encoding="utf-8"):
    os.makedirs("set/more")
    save("set/1.safetensors", {"a": A})
    save("set/more/2.safetensors", {"b": B})
    return write_index({"b": "more/2.safetensors", "a": "1.safetensors"}, encoding=encoding)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_an_index_reads_as_one_file(encoding):
    call("aggregate", write_shards(encoding), "--mode", "average")
    assert_close(load("model.aggregated.safetensors")["aggregated"], MEANS)
    sources = {source["path"] for source in recorded("model.aggregated.safetensors")["sources"]}
    assert sources == {"set/model.safetensors.index.json", "set/1.safetensors", "set/more/2.safetensors"}


def test_an_index_and_its_shards_may_link_to_blobs_as_in_a_hugging_face_cache():
    index = write_shards()
    os.mkdir("blobs")
    for i, path in enumerate([index, "set/1.safetensors", "set/more/2.safetensors"]):
        os.rename(path, f"blobs/{i}")
        os.symlink(os.path.relpath(f"blobs/{i}", os.path.dirname(path)), path)
    assert_close(result_of(index), MEANS)


@pytest.mark.parametrize("shard", ["../a.safetensors", "more/../../a.safetensors", "{folder}/a.safetensors"])
def test_an_index_names_only_files_within_its_folder(shard, tmp_path):
    save("a.safetensors", SCALES)
    assert "outside" in call("aggregate", write_index({"a": shard.format(folder=tmp_path)}), status=1).err


@pytest.mark.parametrize(
    ("weight_map", "message"),
    [
        ({"a": "3.safetensors"}, "set/3.safetensors: unreadable shard"),
        ({"b": "1.safetensors"}, "b isn't in 1.safetensors"),
        ({"a": "pointer.safetensors"}, "set/pointer.safetensors: this is a Git LFS pointer"),
        ({"a": None}, "weight_map"),
        (["1.safetensors"], "weight_map"),
    ],
)
def test_a_faulty_index_names_its_fault(weight_map, message):
    write_shards()
    Path("set/pointer.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert message in call("aggregate", write_index(weight_map), status=1).err


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f2", "<f4", ">f4", ">f8"])
@pytest.mark.parametrize("suffix", ["npy", "npz"])
def test_numpy_files_in_any_order_of_axes_and_bytes(suffix, dtype, order):
    array = np.array(SCALES["a"], dtype, order=order)
    np.save("x.npy", array)
    np.savez("x.npz", x=array)
    np.testing.assert_array_equal(result_of(f"x.{suffix}", "--features", "x", mode="sequence"), array)


def test_a_fortran_file_is_read_in_blocks(everywhere):
    np.save("x.npy", np.asfortranarray(SCALES["a"]))
    assert_close(result_of("x.npy", *everywhere), MEANS[:, :4])


@pytest.mark.parametrize(
    "shape",
    [(1100, 1030), (400_000, 3), (2, 700_000), (1030, 2, 1027), (3, 200_000, 2), (1, 1500, 900), (40, 33, 31, 37)],
)
def test_large_fortran_files(shape):
    array = np.arange(np.prod(shape), dtype="f4").reshape(shape)
    np.save("x.npy", np.asfortranarray(array))
    result = result_of("x.npy", "--layout", "channels-last", mode="sequence" if len(shape) > 2 else "none")
    assert np.array_equal(result.ravel(), array.ravel())


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_each_npy_version(version):
    with open("x.npy", "wb") as file:
        np.lib.format.write_array(file, SCALES["a"], version)
    assert_close(result_of("x.npy"), MEANS[:, :4])


def test_arrays_appended_to_an_npy_file_are_not_dropped():
    with open("x.npy", "wb") as file:
        np.save(file, A)
        np.save(file, A)
    assert "several np.save calls" in call("aggregate", "x.npy", status=1).err


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_an_npz_with_a_mask_and_arrays_that_are_not_numbers(write):
    write("x.npz", a=A, attention_mask=MASK, ids=np.array([7, 8, 9], ">i8"), text=list("abc"), config={"seed": 1})
    assert_close(result_of("x.npz", "--keep", "ids"), MASKED_MEANS)
    assert load("out.safetensors")["ids"].tolist() == [7, 8, 9]
    assert "can't read config" in call("aggregate", "x.npz", "--keep", "config", status=1).err


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
@pytest.mark.parametrize(
    ("content", "names"),
    [
        (A, ["x"]),
        ([A, B], ["0", "1"]),
        ({"out": {"layers": (A, B)}, "epoch": 3, "note": "text", "nothing": None}, ["out.layers.0", "out.layers.1"]),
        ({10: B, 2: A}, ["2", "10"]),
        ({"a": A.numpy(), "b": np.asfortranarray(B)}, ["a", "b"]),
        ({"a": torch.nn.Parameter(A), "b": B.clone().requires_grad_() * 1}, ["a", "b"]),
        ({"a": A.permute(2, 0, 1).contiguous().permute(1, 2, 0), "b": torch.cat([-B, B], 2)[..., 5:]}, ["a", "b"]),
    ],
    ids=["bare", "list", "nested", "numbered", "numpy", "gradients", "views"],
)
def test_torch_files(content, names, zipped):
    torch.save(content, "x.pt", _use_new_zipfile_serialization=zipped)
    assert_close(result_of("x.pt"), MEANS if len(names) == 2 else MEANS[:, :4])
    assert [column["feature"] for column in recorded()["columns"]] == names


def test_tensors_in_a_named_tuple_are_found():
    torch.save(Pair(A, B), "x.pt")
    assert_close(result_of("x.pt"), MEANS)


@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_each_torch_dtype(dtype):
    tensor = A.to(getattr(torch, dtype)).transpose(0, 1)
    torch.save(tensor, "x.pt")
    np.testing.assert_array_equal(result_of("x.pt", mode="sequence"), tensor.double().numpy())


@pytest.mark.parametrize(
    "padding", [{"attention_mask": MASK}, {"attention_mask": MASK.tolist()}, {"lengths": (2, 6, 3)}], ids=range(3)
)
def test_arrays_and_lists_in_a_torch_file_are_masks(padding):
    torch.save({"a": A, **padding}, "x.pt")
    assert_close(result_of("x.pt"), MASKED_MEANS)


@pytest.mark.parametrize(
    "padding",
    [
        pytest.param({"lengths": [row.sum() for row in MASK]}, id="numpy-scalars"),
        pytest.param({"lengths": [row.sum() for row in torch.tensor(MASK)]}, id="torch-scalars"),
        pytest.param({"attention_mask": list(map(tuple, MASK.tolist()))}, id="tuple-rows"),
    ],
)
def test_padding_saved_as_plain_numbers_is_used(padding):
    torch.save({"a": A, **padding}, "x.pt")
    call("aggregate", "x.pt", "--mode", "average", "-o", "out.safetensors")
    assert_close(load("out.safetensors")["aggregated"], MASKED_MEANS)


@pytest.mark.parametrize(
    ("padding", "remedy"),
    [
        ({"attention_mask": list(torch.tensor(MASK))}, "Save it as one tensor"),
        ({"attention_mask": [[1] * count for count in MASK.sum(1)]}, "Save the two with the same lengths"),
        ({"inputs": collections.UserDict(attention_mask=torch.tensor(MASK))}, "Add --mask inputs.attention_mask"),
    ],
    ids=["tensor-rows", "ragged-rows", "tokenizer-output"],
)
def test_padding_saved_in_other_pieces_stops_the_run(padding, remedy):
    torch.save({"a": A, **padding}, "x.pt")
    assert f"hint: {remedy}" in call("aggregate", "x.pt", "--mode", "average", status=1).err


@pytest.mark.parametrize(
    "make",
    [
        A.to_sparse,
        lambda: A.to("meta"),
        lambda: A.to(torch.complex64),
        lambda: torch.nested.nested_tensor([A[0], A[1, :2]]),
    ],
    ids=["sparse", "meta", "complex", "nested"],
)
def test_a_tensor_that_cannot_be_read_is_refused_and_others_stay_usable(make):
    with warnings.catch_warnings(action="ignore"):
        torch.save({"a": A, "odd": make()}, "x.pt")
    assert "odd" in call("aggregate", "x.pt", "--features", "odd", status=1).err
    assert_close(result_of("x.pt", "--features", "a"), MEANS[:, :4])


def test_two_tensors_with_one_dotted_name_are_an_error():
    torch.save({"a.b": A, "a": {"b": B}}, "x.pt")
    assert "two tensors are named a.b" in call("aggregate", "x.pt", status=1).err


@pytest.mark.parametrize("name", ["features", "features.bin", "FEATURES.SAFETENSORS"])
def test_a_file_is_known_by_its_content(name):
    assert_close(result_of(save(name, SCALES)), MEANS)


def test_an_npz_through_a_pipe():
    np.savez("x.npz", **SCALES)
    spawn("aggregate", "-", "--mode", "average", input=Path("x.npz").read_bytes())
    assert_close(load("stdin.aggregated.safetensors")["aggregated"], MEANS)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 1e-3), ("float32", 1e-6), ("float64", 1e-6)])
def test_an_npy_result(dtype, tolerance):
    call("aggregate", save("in.safetensors", SCALES), "--mode", "average", "--dtype", dtype, "-o", "out.npy")
    assert np.load("out.npy").dtype == dtype
    assert_close(np.load("out.npy"), MEANS, tolerance)


@pytest.mark.parametrize(
    ("flags", "status"),
    [("--mode sequence", 1), ("--keep attention_mask", 2), ("--resume", 2), ("--dtype bfloat16", 2)],
)
def test_an_npy_result_never_drops_what_it_cannot_hold(flags, status):
    save("in.safetensors", {"a": A, "attention_mask": MASK})
    assert ".safetensors" in call("aggregate", "in.safetensors", "-o", "out.npy", *flags.split(), status=status).err
    assert os.listdir() == ["in.safetensors"]
