"""The files of a batch may share a plan, but each gets its own result and its own errors."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from conftest import call
from reference import aggregate, assert_close, fuse, load, random_weights, recorded, save, texts
from sources import SOURCES, Sample, put

from fusecli.base import limits

# They have the same shapes, whether padded or packed.
SAMPLES = [Sample(np.roll([6, 2, 3], i), seed=i) for i in range(4)]
FORMS = {
    "mask": (".safetensors", lambda x: {"a": x.a, "attention_mask": x.mask}, ""),
    "lengths": (".h5", lambda x: {"a": x.a, "lengths": x.counts}, ""),
    "list-of-lengths": (".pkl", lambda x: {"a": x.a, "lengths": x.counts.tolist()}, ""),
    "offsets": (".npz", lambda x: {"a": x.packed["a"], "offsets": x.offsets}, ""),
    "zeros": (".npy", lambda x: x.filled(0)["a"], "--pad-value 0"),
    "fortran": (".npz", lambda x: {"a": np.asfortranarray(x.a), "attention_mask": np.asfortranarray(x.mask)}, ""),
    "layers": (".npz", lambda x: {"a": x.a[:, :, None], "attention_mask": x.mask}, "--layout BTLD"),
    "columns": (".parquet", lambda x: {"a": x.a, "attention_mask": x.mask}, ""),
    "lists": (".arrow", lambda x: {"a": x.rows(x.a)}, ""),
}
either_output = pytest.mark.parametrize("merge", [False, True], ids=["each", "merged"])


def stacked(command, merge, *flags):
    """All results of the folder, as lists of rows."""
    call(command, "in", "--jobs", 1, *flags, *(["--merge", "-o", "all"] if merge else ["-o", "out"]))
    results = [load("all")] if merge else [load(path) for path in sorted(Path("out").iterdir())]
    return {name: [row for result in results for row in result[name]] for name in results[0]}


@either_output
@pytest.mark.parametrize("form", FORMS)
def test_each_file_has_its_own_padding(form, merge):
    suffix, content, flags = FORMS[form]
    for i, sample in enumerate(SAMPLES):
        put(f"in/{i}{suffix}", content(sample))
    x, mask = np.vstack([sample.a for sample in SAMPLES]), np.vstack([sample.mask for sample in SAMPLES])
    pooled = stacked("aggregate", merge, "--mode", "average,last", *flags.split())["aggregated"]
    assert_close(np.array(pooled), aggregate([x], "average,last", [mask]))

    weights = random_weights([4], 8)
    fused = np.array(stacked("fuse", merge, "--weights", save("w", weights), "--heads", 2, *flags.split())["fused"])
    expected = fuse([x], weights, 2, masks=[mask])[0]
    assert_close(fused, expected[mask] if form == "offsets" and not merge else expected)


@either_output
def test_lengths_may_be_shares_in_some_files(merge):
    for i, sample in enumerate(SAMPLES):
        put(f"in/{i}.npz", {"a": sample.a, "lengths": sample.counts / (6 if i % 2 else 1)})
    expected = np.vstack([aggregate([sample.a], "last", [sample.mask]) for sample in SAMPLES])
    assert_close(np.array(stacked("aggregate", merge)["aggregated"]), expected)


@either_output
@pytest.mark.parametrize("suffix", [".npz", ".pkl", ".parquet"])
def test_each_file_has_its_own_ids_and_kept_values(suffix, merge):
    ids = [[f"{i}-{'x' * row}" for row in range(3)] for i in range(4)]
    as_text = {".npz": np.array, ".pkl": list, ".parquet": pa.array}[suffix]
    for i, sample in enumerate(SAMPLES):
        put(f"in/{i}{suffix}", {"a": sample.a, "id": as_text(ids[i]), "y": sample.counts})
    result = stacked("aggregate", merge, "--keep", "y")
    assert texts(result["id"]) == [id for some in ids for id in some]
    assert result["y"] == [count for sample in SAMPLES for count in sample.counts]


@either_output
@pytest.mark.parametrize("source", ["files-npy", "files-TLD"])
def test_files_of_one_shape_keep_their_own_names(source, merge):
    flags, names = SOURCES[source].write(Sample([3] * 4))[2:], ["a", "b and more", "c", "d"]
    for path, name in zip(sorted(Path("in").iterdir()), names, strict=True):
        path.rename(path.with_stem(name))
    assert texts(stacked("aggregate", merge, *flags)["id"]) == names
    Path("in").rename("samples")
    call("aggregate", "samples", *flags, "-o", "in")
    assert texts(stacked("aggregate", True, "--mode", "none")["id"]) == names


X, MASK, COUNTS = SAMPLES[0].a, SAMPLES[0].mask, SAMPLES[0].counts
TOKENS = np.arange(18).reshape(3, 6)


@either_output
@pytest.mark.parametrize(
    ("suffix", "good", "bad", "message"),
    [
        (".npy", X, SAMPLES[0].filled(0)["a"], "row 1 of 2 ends with a step of zeros"),
        (".npy", X, SAMPLES[0].filled(np.nan)["a"], "2 holds NaN in row 1"),
        (".npz", {"a": X, "valid": MASK | True}, {"a": X, "valid": MASK}, "valid"),
        (".npz", {"a": X, "seq_len": np.full(3, 6)}, {"a": X, "seq_len": COUNTS}, "seq_len"),
        (".npz", {"a": X, "input_ids": TOKENS}, {"a": X, "input_ids": TOKENS * MASK}, "token 0"),
        (".npz", {"a": X, "lengths": COUNTS}, {"a": X, "lengths": COUNTS - 2}, "row 1 has no real step"),
        (".npz", {"a": X[MASK], "lengths": COUNTS}, {"a": X[MASK], "lengths": COUNTS + 1}, "add up to 14"),
        (".pkl", (X, COUNTS - 2), (X, COUNTS), "--lengths 1"),
        (".pkl", {"0": {"0": X, "1": X}}, [[X, X]], "list of lists"),
    ],
    ids=["zeros", "nan", "mask", "lengths", "ids", "empty", "packed", "tuple", "nested"],
)
def test_a_file_has_its_own_errors(suffix, good, bad, message, merge):
    for i, content in enumerate([good, good, bad, good]):
        put(f"in/{i}{suffix}", content)
    ran = call("aggregate", "in", "--mode", "average", *(["--merge"] if merge else []), "-o", "out", status=1)
    assert ran.err.count("error:") == 1 and f"in/2{suffix}: " in ran.err and message in ran.err
    assert sorted(path.stem for path in Path().glob("out*/*")) == ([] if merge else ["0", "1", "3"])
    assert not Path("out").is_file()


@either_output
def test_a_list_of_lengths_beside_one_file_is_seen(merge):
    for i in range(4):
        put(f"in/{i}.npy", X[MASK])
    np.savetxt("in/2.len", COUNTS, "%d")
    ran = call("aggregate", "in", "--mode", "average", *(["--merge"] if merge else []), "-o", "out", status=1)
    assert "--lengths in/2.len" in ran.err


def test_sources_that_a_header_cannot_hold_go_into_a_tensor(monkeypatch):
    sample = Sample([1 + i % 3 for i in range(60)])
    arguments = [*SOURCES["files-npy"].write(sample), "--mode", "average", "--jobs", 1]
    call("aggregate", *arguments, "-o", "whole")
    monkeypatch.setattr(limits, "HEADER_BYTES", 3000)
    for _ in range(2):  # it is replaced as an earlier result
        call("aggregate", *arguments, "-o", "long")
    record, result = recorded("long"), load("long")
    assert record["sources"] == []
    assert json.loads(result[record["sources_tensor"]].tobytes()) == recorded("whole")["sources"]
    call("aggregate", "long", "--mode", "none", "-o", "again")
    for path in ("long", "again"):
        assert_close(load(path)["aggregated"], aggregate([sample.a], "average", [sample.mask]))
        assert texts(load(path)["id"]) == [f"s{5 * i}" for i in range(60)]
    call("aggregate", *arguments, "-o", "long.parquet")
    call("diff", "long.parquet", "again")
