"""fusecli diff."""

from pathlib import Path

import numpy as np
import pytest
from reference import random_tensors
from table_reference import put, refusal, report, run

from fusecli.rows import difference

X, NOISE = random_tensors(x=(6, 4, 5), noise=(6, 4, 5)).values()
IDS = np.array(["007", "7", "=a", "1.50", "e", "f"])
ORDER = [3, 0, 5, 4, 2, 1]


def compared(ours, theirs, *flags, status):
    return report("diff", put("a.npz", **ours), put("b.npz", **theirs), *flags, status=status)


def changed(values, where, value):
    values = values.copy()
    values[where] = value
    return values


@pytest.mark.parametrize("piece", [7, 50, 1 << 17], ids=["split-rows", "few-rows", "whole"])
@pytest.mark.parametrize("unit", [1, 1e-200, 1e200])
def test_the_numbers_are_those_of_the_definition(monkeypatch, piece, unit):
    monkeypatch.setattr(difference, "_PIECE_ELEMENTS", piece)
    a, b = (x.reshape(6, -1).astype("f8") for x in (X, X + 0.3 * NOISE))
    (found,) = compared({"x": a.reshape(X.shape) * unit}, {"x": b.reshape(X.shape) * unit}, status=1)["tensors"]
    assert found["error"] == pytest.approx(abs(a - b).max() / abs(np.array([a, b])).max())
    assert found["cosine"] == pytest.approx(min((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)))
    assert found["worst_row"] == abs(a - b).max(1).argmax()


@pytest.mark.parametrize(
    ("ours", "theirs", "flags", "status"),
    [
        (X, X * np.float32(1 + 1e-6), [], 0),
        (X, X * np.float32(1 + 1e-4), [], 1),
        (X, X.astype("f2"), ["--tolerance", 1e-3], 0),
        (X, X.astype("f8"), ["--tolerance", 0], 0),
        (X, X[::-1], [], 1),
        (X, X[:5], [], 1),
        (X * 0, X * 0, [], 0),
        (changed(X, (2, 1), np.nan), changed(X, (2, 1), np.nan), [], 0),
        (X, changed(X, (2, 1), np.nan), [], 1),
        (changed(X, 0, np.inf), changed(X, 0, -np.inf), [], 1),
        (changed(X, 0, np.inf), changed(X + 1, 0, np.inf), [], 1),
        (np.array([2**60, 0]), np.array([2**60 + 1, 0]), [], 1),
        (np.array([True, False]), np.array([1, 0]), [], 0),
        (np.float32(2), np.float64(2), [], 0),
        (np.float32(2), np.float32(3), [], 1),
        (IDS, IDS, [], 0),
        (IDS, IDS[ORDER], [], 1),
        (IDS.reshape(3, 2), IDS[ORDER].reshape(3, 2), [], 1),
        (np.array(["7"]), np.array([7]), [], 0),
        (np.array(["007"]), np.array([7]), [], 1),
        (np.array(["7"]), np.array([7.0]), [], 1),
    ],
)
def test_what_agrees(ours, theirs, flags, status):
    assert compared({"x": ours}, {"x": theirs}, *flags, status=status)["agree"] is not bool(status)


@pytest.mark.parametrize("suffix", ["safetensors", "npy", "pkl", "h5", "parquet", "arrow"])
def test_a_lone_floating_point_tensor_is_compared_whatever_its_name_and_format(suffix):
    found = report("diff", put("a.npz", ours=X, y=np.arange(6)), put(f"b.{suffix}", theirs=X))
    assert [tensor["names"][0] for tensor in found["tensors"]] == ["ours"] and found["only_in"] == [["y"], []]
    run("diff a.npz", put(f"b.{suffix}", theirs=X + NOISE), status=1)


def test_tensors_in_one_file_are_listed_and_something_must_be_compared():
    assert compared({"x": X, "p": X}, {"x": X, "q": X}, status=0)["only_in"] == [["p"], ["q"]]
    assert compared({"p": X, "q": X}, {"r": X}, status=1)["tensors"] == []
    assert "no tensor in common" in run("diff a.npz b.npz", status=1).out


def test_the_ids_that_match_the_rows_are_not_something_compared():
    assert compared({"id": IDS, "p": X, "q": X}, {"id": IDS, "r": X}, "--on", "id", status=1)["tensors"] == []


@pytest.mark.parametrize(("mode", "suffix"), [("average", "csv"), ("average", "parquet"), ("sequence", "parquet")])
def test_one_result_agrees_with_itself_in_another_format(mode, suffix):
    extra = {"id": IDS, "code": ["1.50", "2.5", "3", "4", "5", "6"], "y": np.arange(6) > 2}
    put("in.npz", x=X.reshape(24, 5), offsets=np.array([0, 1, 5, 10, 12, 20, 24]), **extra)
    for path in ("a.safetensors", f"b.{suffix}"):
        run(f"aggregate in.npz --mode {mode} --keep code,y -o {path}")
    for paths in (f"a.safetensors b.{suffix}", f"b.{suffix} a.safetensors"):
        names = [tensor["names"][0] for tensor in report(f"diff {paths}")["tensors"]]
        assert sorted(names) == ["aggregated", "code", "id", "y"]


def test_rows_are_matched_by_their_ids():
    ours, theirs = {"x": X, "key": IDS, "name": IDS}, {"x": X[ORDER], "id": IDS[ORDER], "name": IDS[ORDER]}
    compared(ours, theirs, status=1)
    compared(ours, theirs, "--on", "key", status=0)
    theirs = {"x": changed(X, 4, 9)[ORDER[:4]], "id": IDS[ORDER[:4]], "name": changed(IDS, 5, "z")[ORDER[:4]]}
    found = compared(ours, theirs, "--on", "key", status=1)
    assert [tensor["worst_row"] for tensor in found["tensors"]] == [4, 5] and found["unmatched_rows"] == [2, 0]
    assert compared(ours, {"x": X[:5], "id": IDS[:5]}, "--on", "key", status=1)["tensors"][0]["agrees"]


def test_packed_rows_are_matched_by_their_ids():
    def packed(order):
        rows = [X[row, : 1 + row % 3] for row in order]
        return {"x": np.concatenate(rows), "offsets": np.cumsum([0, *map(len, rows)]), "id": IDS[order]}

    ours = packed(list(range(6)))
    compared(ours, packed(ORDER), "--on", "id", status=0)
    (found,) = compared(ours, ours | {"id": IDS[[0, 2, 1, 3, 4, 5]]}, "--on", "id", status=1)["tensors"]
    assert (found["obstacle"], found["worst_row"]) == ("its rows differ in length", 1)


def test_the_report_puts_what_differs_first():
    put("a.npz", same=X, other=X, short=X, extra=X), put("b.npz", same=X, other=changed(X, 3, 0), short=X[:2])
    lines = [" ".join(line.split()) for line in run("diff a.npz b.npz", status=1).out.splitlines()]
    assert lines[1].startswith("other (6, 4, 5)") and lines[1].endswith("0.000000 3 differs")
    assert lines[2:] == [
        "short (6, 4, 5) the other is (2, 4, 5)",
        "same (6, 4, 5) 0 1.000000 agrees",
        "",
        "only in a.npz: extra",
        "they differ in 2 of 3 tensors compared",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.npz", "absent.npz"),
        ("cut.npz", "cut.npz"),
        (".", "folder"),
        ("a.npz --on key", "no ids named key"),
        ("twice.npz --on y", "twice.npz: y holds 1 id more than once, first '0'"),
        ("a.npz --tolerance -1", "--tolerance"),
    ],
)
def test_what_cannot_be_read_exits_with_2(arguments, message):
    put("a.npz", x=X, y=np.arange(6)), put("twice.npz", x=X, y=np.arange(6) % 5)
    Path("cut.npz").write_bytes(Path("a.npz").read_bytes()[:200])
    assert message in refusal(f"diff a.npz {arguments}", status=2)
