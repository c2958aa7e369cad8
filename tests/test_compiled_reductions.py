"""Reducing steps as they are stored, against sums in float64."""

import os
import re

import h5py
import numpy as np
import pytest
import reference
import torch
from conftest import call
from reference import assert_close, fenced, flags_of, load, output_of, random_mask, random_tensors, run_on, save

from fusecli.aggregate import reducing
from fusecli.backends.base import Budget
from fusecli.backends.choice import start_backend
from fusecli.backends.compiled import kernels, reductions
from fusecli.base.dtypes import BF16, F16, F32
from fusecli.base.slicing import starts_of

ROWS, LENGTHS = np.array([0, 2, 2, 2, 3, 5]), np.array([1, 31, 32, 33, 2, 700])

pytestmark = pytest.mark.skipif(not kernels.host().widens_halves, reason="this processor can't widen float16")


def stored_as(dtype, floats):
    """The bits, and the values that they stand for."""
    if dtype == BF16:
        bits = (floats.view("i4") >> 16).astype("i2")
        return bits, (bits.astype("i4") << 16).view("f4")
    return (floats.astype(dtype.storage),) * 2


def assert_sums(found, exact):
    by_run = np.split(exact, np.cumsum(LENGTHS)[:-1])
    expected = np.zeros(found.totals.shape)
    np.add.at(expected, ROWS, [run.sum(0, dtype="f8") for run in by_run])
    usual_size = np.bincount(ROWS, LENGTHS, len(expected)).clip(1)[:, None] ** 0.5
    assert_close(found.totals / usual_size, expected / usual_size, 1e-6)


@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize("width", [16, 31, 65, 192])
@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=lambda dtype: dtype.name)
def test_the_kernel_sums_each_row_and_stays_inside_its_array(dtype, width, side):
    stored, exact = stored_as(dtype, random_tensors(x=(LENGTHS.sum(), width))["x"])
    found = reductions.reduce_in_memory("sum", fenced(stored, side), reductions.Runs(7, ROWS, LENGTHS, width, dtype))
    assert_sums(found, exact)
    np.testing.assert_array_equal(found.outer[[0, 3, 5]], stored[[[0, 0], [97, 98], [99, -1]]])


@pytest.mark.parametrize("order", [range(6), [5, 0, 3, 1, 2, 4]], ids=["in-order", "shuffled"])
@pytest.mark.parametrize("gap", [0, 3, 5000])
@pytest.mark.parametrize(("dtype", "width"), [(F32, 17), (F32, 3001), (F16, 1000), (BF16, 70)])
def test_the_kernel_sums_runs_wherever_they_lie_in_a_file(dtype, width, gap, order, monkeypatch):
    monkeypatch.setattr(reductions, "_BUFFER_BYTES", 0)
    monkeypatch.setattr(reductions, "aligned_floats", lambda count: fenced(np.zeros(count, "f4"), "end"))
    stored, exact = stored_as(dtype, random_tensors(x=(LENGTHS.sum(), width))["x"])
    addresses = np.zeros(len(LENGTHS), int)
    with open("runs", "w+b", 0) as file:
        for run in order:
            file.write(b"\xff" * gap)  # NaN in every type
            addresses[run] = file.tell()
            file.write(stored[starts_of(LENGTHS)[run] :][: LENGTHS[run]].tobytes())
        runs = reductions.Runs(7, ROWS, LENGTHS, width, dtype)
        assert_sums(reductions.reduce_in_file("sum", file.fileno(), addresses, runs), exact)
        file.truncate(file.tell() - 1)
        assert reductions.reduce_in_file("sum", file.fileno(), addresses, runs) is None
    assert reductions.reduce_in_file("sum", -1, addresses, runs) is None


@pytest.mark.parametrize("width", [16, 31, 192])
@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=lambda dtype: dtype.name)
def test_the_kernel_takes_each_rows_maximum_and_keeps_nan(dtype, width):
    floats = random_tensors(x=(LENGTHS.sum(), width))["x"] - 9
    floats[[0, 1, 40, 96, 99, 500, -1], [0, 1, 2, 3, 4, 5, -1]] = np.nan
    floats[0, 1:3] = -np.inf, np.inf
    stored, exact = stored_as(dtype, floats)
    found = reductions.reduce_in_memory("max", fenced(stored, "end"), reductions.Runs(7, ROWS, LENGTHS, width, dtype))
    row_of_step = np.repeat(ROWS, LENGTHS)
    np.testing.assert_array_equal(found.totals, [exact[row_of_step == row].max(0, initial=-np.inf) for row in range(7)])


def test_every_float16_is_its_own_sum():
    stored = np.arange(1 << 16, dtype="u2").view("f2").reshape(-1, 128)[:, :100].copy()
    runs = reductions.Runs(512, np.arange(512), np.ones(512, int), 100, F16)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(reductions.reduce_in_memory("sum", stored, runs).totals, stored.astype("f4"))


def test_lengths_that_disagree_are_refused():
    with pytest.raises(ValueError):
        reductions.reduce_in_memory(
            "sum", np.zeros((5, 64), "f2"), reductions.Runs(2, np.arange(2), np.array([2, 4]), 64, F16)
        )


@pytest.fixture
def used(monkeypatch):
    """Makes every job large enough, and names the ways of reducing that were taken."""
    taken = set()

    def noting(way, function):
        return lambda *arguments: taken.add(way) or function(*arguments)

    for way in ("file", "memory"):
        monkeypatch.setattr(reductions, f"reduce_in_{way}", noting(way, getattr(reductions, f"reduce_in_{way}")))
    for limit in (
        "HALVES_WORTH_REDUCING",
        "FLOATS_WORTH_REDUCING",
        "READS_WORTH_REDUCING",
        "FEWEST_STEPS",
        "CALL_BYTES",
    ):
        monkeypatch.setattr(reducing, limit, 1)
    return taken


@pytest.fixture(params=[1 << 20, 300, 20], ids=["whole", "few-rows", "split-rows"])
def tiles(request, monkeypatch):
    monkeypatch.setattr(start_backend("numpy", "cpu"), "budget", Budget(request.param, 0, 0, 0, total_bytes=1 << 30))


@pytest.mark.parametrize(("layout", "width"), [("BTD", 70), ("BTD", 5), ("TBD", 70), ("BDT", 70)])
@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("storage", ["f2", "f4"])
def test_pooling_gives_the_definition(layout, width, is_masked, storage, used, tiles):
    x = random_tensors(x=(6, 40, width))["x"].astype(storage)
    real = random_mask((6, 40)) if is_masked else np.ones((6, 40), bool)
    tensors = {"x": np.einsum(f"BTD->{layout}", np.where(real[..., None], x, np.nan))}
    if is_masked:
        tensors["attention_mask"] = real.T if layout == "TBD" else real
    pooled = output_of("aggregate", tensors, "--layout", layout, "--mode", "sum,average")["aggregated"]
    total = (x.astype("f8") * real[..., None]).sum(1)
    assert_close(pooled, np.hstack([total, total / real.sum(1, keepdims=True)]))
    assert used == ({"file"} if (layout, width) == ("BTD", 70) else set())


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        *((mode, {}) for mode in ("max", "last", "first", "average,last,cls")),
        *((mode, {"skip": 2, "skip_last": 1}) for mode in ("max", "cls,first,last")),
        ("last", {"bidirectional": True, "normalize_each": True}),
        ("last", {"combine": "mean"}),
        ("max", {"combine": "stack"}),
    ],
    ids=str,
)
@pytest.mark.parametrize("storage", ["f2", "f4"])
def test_maxima_and_single_steps_give_the_definition(mode, options, storage, used, tiles):
    real = random_mask((6, 40))
    real[1], real[2, 2:], real[4, :37] = False, False, False
    scales = random_tensors(a=(6, 40, 70), b=(6, 40, 70))
    scales = {name: np.where(real[..., None], x - 9, np.nan).astype(storage) for name, x in scales.items()}
    flags = ["--mode", mode, "--empty-rows", "zero", *flags_of(options)]
    pooled = output_of("aggregate", scales | {"attention_mask": real}, *flags)["aggregated"]
    assert_close(pooled, reference.aggregate(list(scales.values()), mode, [real, real], **options))
    assert used == {"file"}


def test_a_single_step_keeps_its_bits(used):
    x = random_tensors(x=(3, 4, 20))["x"]
    x[1, -1, :4] = -0.0, 0.0, 1e-44, -3e38
    assert output_of("aggregate", {"x": x}, "--mode", "last")["aggregated"].tobytes() == x[:, -1].tobytes()
    assert used == {"file"}


def test_packed_rows_with_skipped_steps_and_empty_rows(used, tiles):
    x, offsets = random_tensors(x=(200, 20))["x"], np.array([0, 0, 90, 93, 100, 200])
    flags = ["--offsets", "cuts", "--mode", "sum", "--skip", 1, "--skip-last", 2, "--empty-rows", "zero"]
    pooled = output_of("aggregate", {"x": x, "cuts": offsets}, *flags)["aggregated"]
    assert_close(pooled, np.array([row[1:-2].sum(0, dtype="f8") for row in np.split(x, offsets[1:-1])]))
    assert used == {"file"}


def test_segments(used, tiles):
    x, ids = random_tensors(x=(3, 12, 20))["x"], np.tile([1, 1, 0, -1, 1, 2, 2, 0, 0, 0, -1, 2], (3, 1))
    pooled = output_of("aggregate", {"x": x, "word": ids}, "--segments", "word", "--mode", "average")["aggregated"]
    assert_close(pooled, np.array([row[ids[0] == id].mean(0, dtype="f8") for row in x for id in range(3)]))
    assert used == {"file"}


def save_hdf5(path, x, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=x, **options)


def save_view(path, x):
    larger = torch.full((len(x), x.shape[1] + 3, x.shape[2]), torch.nan, dtype=torch.float16)
    larger[:, 1:-2] = torch.from_numpy(x)
    torch.save({"x": larger[:, 1:-2]}, path)


@pytest.mark.parametrize(
    ("path", "write", "way"),
    [
        ("x.npy", np.save, "file"),
        ("x.npy", lambda path, x: np.save(path, x.astype(">f2")), "memory"),
        ("x.npz", lambda path, x: np.savez(path, x=x), "file"),
        ("x.npz", lambda path, x: np.savez_compressed(path, x=x), "memory"),
        ("x.pt", save_view, "file"),
        ("x.h5", save_hdf5, "file"),
        ("x.h5", lambda path, x: save_hdf5(path, x, chunks=(2, *x.shape[1:])), "file"),
        ("x.h5", lambda path, x: save_hdf5(path, x, compression="gzip"), "memory"),
    ],
)
def test_each_way_of_saving(path, write, way, used):
    x = random_tensors(x=(9, 300, 520))["x"].astype("f2")
    write(path, x)
    call("aggregate", path, "--mode", "average", "-o", "out.safetensors")
    assert_close(load("out.safetensors")["aggregated"], x.mean(1, dtype="f8"))
    assert used == {way}


def test_files_that_share_a_plan_are_each_read_in_their_own_way(used):
    os.mkdir("in")
    files = random_tensors(**dict.fromkeys("abcd", (4, 9, 32)))
    for (name, x), write in zip(files.items(), [np.savez, np.savez, np.savez_compressed, np.savez], strict=True):
        write(f"in/{name}.npz", x=x)
    call("aggregate", "in", "--mode", "average", "-o", "out", "--jobs", 1)
    for name, x in files.items():
        assert_close(load(f"out/{name}.safetensors")["aggregated"], x.mean(1, dtype="f8"))
    assert used == {"file"}


@pytest.mark.parametrize(
    "flags",
    [
        "--mode max,last",
        "--mode average,max",
        "--mode max --combine sum",
        "--mode sum --combine steps",
        "--mode sum --dtype float64",
    ],
)
def test_other_recipes_get_the_steps_themselves(flags, used):
    output_of("aggregate", {"x": random_tensors(x=(2, 3, 64))["x"].astype("f2")}, *flags.split())
    assert not used


@pytest.mark.parametrize(("value", "name"), [(np.inf, "infinity"), (np.nan, "NaN")])
@pytest.mark.parametrize("mode", ["average", "max", "last"])
def test_what_is_not_finite_is_blamed_on_its_row(mode, value, name, used):
    x = random_tensors(x=(3, 4, 64))["x"].astype("f2")
    x[1, 3, 5] = value
    assert f"x holds {name} in row 1" in run_on("aggregate", {"x": x}, "--mode", mode, status=1).err
    assert used


@pytest.mark.parametrize(
    ("mode", "step", "end"),
    [
        ("average", 0, "begins"),
        ("average", -1, "ends"),
        ("max", -1, "ends"),
        ("last", -1, "ends"),
        ("cls", 0, "begins"),
    ],
)
def test_padding_with_zeros_is_noticed_among_features_that_are_often_zero(mode, step, end, used, tiles):
    x = random_tensors(x=(5, 70, 40))["x"].clip(0)
    assert_close(output_of("aggregate", {"x": x}, "--mode", mode)["aggregated"], reference.aggregate([x], mode))
    x[3, step] = 0
    assert f"row 3 of x {end} with" in run_on("aggregate", {"x": x}, "--mode", mode, "--force", status=1).err
    assert used == {"file"}


def test_a_file_that_shrinks_while_it_is_summed_is_an_error(used, monkeypatch):
    path, reduce_in_file = save("x.safetensors", random_tensors(x=(4, 50, 64))), reductions.reduce_in_file
    monkeypatch.setattr(reductions, "reduce_in_file", lambda *call: os.truncate(path, 20_000) or reduce_in_file(*call))
    assert re.search("x.safetensors.*truncated", call("aggregate", path, "--mode", "sum", "-o", "out/", status=1).err)
    assert not os.path.exists("out/x.safetensors")


@pytest.mark.parametrize("mode", ["average", "max", "last"])
def test_a_read_that_fails_only_once_does_no_harm(mode, used, tiles, monkeypatch):
    x, reduce_in_file = random_tensors(x=(4, 50, 64))["x"], reductions.reduce_in_file
    monkeypatch.setattr(reductions, "reduce_in_file", lambda name, _descriptor, *rest: reduce_in_file(name, -1, *rest))
    assert_close(output_of("aggregate", {"x": x}, "--mode", mode)["aggregated"], reference.aggregate([x], mode))
    assert used == {"file"}
