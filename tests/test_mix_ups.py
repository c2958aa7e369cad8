"""Ordinary mix-ups of ids, layers and folders, each of which would give plausible numbers."""

import os

import numpy as np
import pytest
from reference import assert_close, random_tensors
from table_reference import put, read, refusal, report, result, run

X, Y = random_tensors(x=(6, 4, 3), y=(6, 4, 2)).values()
ORDER = [3, 0, 4, 2, 5, 1]
NAMES = [f"s{i}" for i in range(6)]
JOIN = "aggregate --join a.npz b.npz --mode average"


@pytest.mark.parametrize(
    ("ours", "theirs", "ids"),
    [("ids", "sample_id", np.arange(6)), ("uid", "uid", np.arange(6)), ("video", "clip", np.array(NAMES))],
)
def test_shuffled_ids_stop_a_join_under_any_name(ours, theirs, ids):
    put("a.npz", x=X, **{ours: ids})
    put("b.npz", y=Y[ORDER], **{theirs: ids[ORDER]})
    on = "--on " + ",".join(dict.fromkeys([ours, theirs]))
    assert on in refusal(JOIN)
    assert_close(result(f"{JOIN} {on}")["aggregated"], np.hstack([X.mean(1), Y.mean(1)]))


def test_unrelated_ids_and_repeated_texts_do_not():
    put("a.npz", x=X, image_id=np.arange(6), kind=["u", "v"] * 3)
    put("b.npz", y=Y, caption_id=np.arange(100, 106), kind=["v", "u"] * 3)
    assert_close(result(JOIN)["aggregated"], np.hstack([X.mean(1), Y.mean(1)]))


def test_inputs_of_different_sizes_lead_to_their_ids():
    put("a.npz", x=X, ids=NAMES)
    put("b.npz", y=Y[1:], sample_id=NAMES[1:])
    assert "--on ids,sample_id" in refusal(JOIN) and "position" not in refusal(JOIN)


@pytest.mark.parametrize("spelled", ["{}", "{:03}.npy", "clips/{:03}.wav"])
def test_ids_that_are_spelled_otherwise_are_not_offered_to_be_dropped(spelled):
    for i in range(6):
        put(f"in/{i:03}.npz", x=X[i])
    put("t.csv", id=[spelled.format(i) for i in range(6)], label=list(range(6)))
    message = refusal("aggregate in --mode average --table t.csv --merge -o out.parquet")
    assert f"'{spelled.format(0)}' for '000'" in message and "--missing" not in message


def test_masked_rows_are_counted():
    put("a.npz", x=X, id=NAMES)
    put("t.csv", id=[*NAMES[:2], "other"], age=[0.5, 1.5, 2.5])
    notes = report("aggregate a.npz --table t.csv --keep age --missing mask")["notes"]
    assert [note.split(" w")[0] for note in notes] == ["4 rows", "1 row of the table"]


@pytest.mark.parametrize("name", ["sample_id", "sample_ids", "filenames"])
def test_samples_beside_their_ids_are_not_pooled_as_steps(name):
    put("a.npz", x=X[:, 0], **{name: NAMES})
    assert "--mode none" in refusal("aggregate a.npz --mode average")


def test_a_merged_result_does_not_hide_its_inputs():
    for i in range(3):
        put(f"in/{i}.npz", x=X[i])
    for _ in range(2):
        run("aggregate in --mode average --merge -o in/pooled.safetensors")
    assert "3 .npz files" in refusal("inspect in")


def test_a_wrong_layout_is_not_cured_by_dropping_the_mask():
    put("a.npz", h=np.stack([X, X]), attention_mask=np.ones((6, 4), bool))
    message = refusal("aggregate a.npz --layout BLTD")
    assert "LBTD" in message and "--no-mask" not in message


def test_files_of_other_kinds_lead_to_their_flags():
    assert "--table" in refusal("inspect", put("t.csv", id=NAMES))
    assert "--join" in refusal("aggregate", put("a.npz", x=X), "--mask", put("m.npz", m=np.ones((6, 4))))
    facts = report("inspect", put("block.npz", **{"to_q.weight": X[0], "to_q.bias": X[0, :, 0]}))
    assert "import-weights" in facts["obstacle"] and not facts["commands"]


def test_several_columns_are_one_target():
    x = random_tensors(x=(60, 4))["x"]
    put("a.npz", x=x, both=x[:, :2], u=x[:, 0], v=x[:, 1], n=np.arange(60))
    scores = [report(f"probe a.npz --features x --target {target}")["candidates"] for target in ("u,v", "both")]
    assert scores[0] == scores[1] and scores[0][0]["score"] > 0.99
    assert "--task regress" in refusal("probe a.npz --features x --target u,n")


def test_weights_keep_to_the_layers_that_they_were_trained_on():
    os.mkdir("in")
    for i, states in enumerate(random_tensors(h=(12, 4, 1, 3, 5))["h"]):
        np.save(f"in/doc{i}.npy", states)
    put("t.csv", id=[f"doc{i}" for i in range(12)], y=[i / 2 + 0.25 for i in range(12)])
    run("fit in --layout LBTD --layers -2: --table t.csv --target y --hidden-dim 8 --epochs 1 -o w.safetensors")
    fuse = "fuse in --weights w.safetensors --merge"
    run(f"{fuse} --layout LBTD --layers 2,3 -o stated.safetensors")
    assert_close(result(fuse)["prediction"], read("stated.safetensors")["prediction"])
    assert "Drop --layers" in refusal(f"{fuse} --layers 0,1 -o other.safetensors")
