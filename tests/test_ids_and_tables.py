"""Text, --table, --join by id, and results in Parquet and CSV."""

import json
import os
from pathlib import Path

import numpy as np
import pandas
import pyarrow.parquet as pq
import pytest
import reference
from conftest import spawn
from reference import assert_close, load, random_tensors, random_weights, recorded, weights_flags
from table_reference import put, read, refusal, report, result, run

IDS = ["007", "7", 'né, "e"', "=1+1", "1e3"]
H, G = random_tensors(h=(5, 4, 3), g=(5, 2, 6)).values()
MEAN_H, MEAN_G = H.mean(1, "f8"), G.mean(1, "f8")
ORDER = [3, 0, 4, 2, 1]
GRADES = ["low", "high", "mid", "NA", "high"]
AVERAGE = "aggregate in.npz --mode average"


def picked(values, rows):
    return [values[row] for row in rows]


def labels(path="labels.csv", rows=ORDER, id="id"):
    return put(path, **{id: picked(IDS, rows)}, grade=picked(GRADES, rows), age=[20.5 + row for row in rows])


@pytest.fixture(autouse=True)
def inputs(in_empty_folder):
    put("in.npz", h=H, id=IDS)


# Text


@pytest.mark.parametrize("suffix", ["npz", "pkl", "h5", "parquet", "arrow", "pt"])
def test_text_is_kept_from_every_format(suffix):
    found = result("aggregate --mode average --keep name", put(f"x.{suffix}", h=H, name=IDS))
    assert found["name"] == IDS
    assert_close(found["aggregated"], MEAN_H)


def test_text_is_stored_as_utf8_padded_with_zeros():
    result("aggregate", put("x.npz", h=H[:3], id=["é", "", "abc"]))
    stored = load("out.safetensors")["id"]
    assert stored.dtype == np.uint8 and stored.tolist() == [[0xC3, 0xA9, 0], [0, 0, 0], [97, 98, 99]]


@pytest.mark.parametrize("between", ["safetensors", "parquet"])
def test_an_id_is_carried_from_result_to_result_unasked(between):
    run(f"fuse in.npz --hidden-dim 8 --table {labels()} --keep grade -o fused.{between}")
    run(f"aggregate fused.{between} --keep grade -o pooled.{between}")
    found = result(f"aggregate pooled.{between} --mode none --keep grade")
    assert (found["id"], found["grade"]) == (IDS, GRADES)


def test_files_and_tensors_give_their_names_as_ids():
    for name, steps in zip(["a/007", "a/7", "b.c"], H, strict=False):
        put(f"bags/{name}.npy", x=steps)
    assert result("aggregate bags --mode average --merge")["id"] == ["a/007", "a/7", "b.c"]
    assert result("aggregate bags/a/007.npy --mode average")["id"] == ["007"]
    assert result("aggregate --row-per-tensor", put("x.npz", p10=H[0], p9=H[1]))["id"] == ["p9", "p10"]


def test_an_npy_result_says_that_it_leaves_the_id_out():
    assert "leaves out id" in run(f"{AVERAGE} -o out.npy").out
    assert_close(np.load("out.npy"), MEAN_H)


def test_several_texts_in_a_row_are_refused():
    put("x.npz", h=H, words=np.full((5, 4), "a"))
    assert "one text for each row" in refusal("aggregate x.npz --keep words")


# --table


@pytest.mark.parametrize("suffix", ["csv", "tsv", "parquet"])
@pytest.mark.parametrize(("column", "flags"), [("id", ""), ("slide", "--on slide"), ("slide", "--on other,slide")])
def test_a_tables_columns_follow_the_ids(suffix, column, flags):
    found = result(f"{AVERAGE} --keep grade,age {flags} --table", labels(f"t.{suffix}", id=column))
    assert (found["id"], found["grade"], found["age"].tolist()) == (IDS, GRADES, [20.5, 21.5, 22.5, 23.5, 24.5])
    assert_close(found["aggregated"], MEAN_H)


@pytest.mark.parametrize("dtype", ["i8", "u1", "f8"])
def test_whole_numbers_are_ids_as_they_are_written(dtype):
    put("x.npz", h=H[:2], key=np.array([7, 10], dtype))
    put("t.csv", key=["10", "007", "7.0", "7"], grade=list("abcd"))
    assert result("aggregate x.npz --table t.csv --on key --keep grade")["grade"] == ["d", "a"]


def test_ids_that_look_like_numbers_come_out_of_the_table_as_typed():
    ids = ["1.10", "1.1", "1e3"]
    put("x.npz", h=H[:3], id=ids)
    put("t.csv", key=ids[::-1])
    assert result("aggregate x.npz --table t.csv --on key --keep key")["key"] == ids


def test_a_column_is_a_feature_only_if_it_is_named():
    table = put("t.parquet", id=IDS, age=np.arange(5.0), vector=G[:, 0])
    assert_close(result(f"{AVERAGE} --table {table}")["aggregated"], MEAN_H)
    named = result(f"{AVERAGE} --table {table} --features h,age,vector")["aggregated"]
    assert_close(named, np.column_stack([MEAN_H, np.arange(5), G[:, 0]]))


def test_a_table_without_ids_is_paired_by_position_only_when_told():
    put("x.npy", h=H)
    command = f"aggregate x.npy --keep grade --table {put('t.csv', grade=GRADES)}"
    assert "--on position" in refusal(command)
    assert result(f"{command} --on position")["grade"] == GRADES
    assert "files" in refusal(f"{command} --on position --merge -o all.safetensors", put("y.npy", h=H))
    put("t.csv", grade=GRADES[:4])
    assert "4 rows" in refusal(f"{command} --on position")


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("aggregate", ""),
        ("fuse", "--hidden-dim 8"),
        ("probe", "--target age"),
        ("fit", "--target age --hidden-dim 8 -o w"),
    ],
)
@pytest.mark.parametrize(
    ("ids", "rows", "words"),
    [
        (IDS, [0, 2, 3], ["2 ids of the rows, first '7', are not in labels.csv", "--missing drop"]),
        (IDS, [0, 1, 2, 3, 4, 4, 1, 1], ["labels.csv: id holds 2 ids more than once, first '7'"]),
        (["7", "007", "007", "1e3", "=1+1"], ORDER, ["in.npz: id holds 1 id more than once, first '007'"]),
    ],
    ids=["unmatched", "repeated-in-table", "repeated-in-input"],
)
def test_faulty_ids_are_counted_and_the_first_is_named(command, flags, ids, rows, words):
    put("in.npz", h=H, id=ids)
    error = refusal(f"{command} in.npz {flags} --table", labels(rows=rows))
    assert all(word in error for word in words), error
    assert sorted(os.listdir()) == ["in.npz", "labels.csv"]


def test_rows_that_the_table_lacks_are_dropped_and_counted(everywhere):
    put("t.csv", id=["1e3", "extra", "007", "=1+1"], age=[4, 9, 0, 3])
    said = run(f"{AVERAGE} --table t.csv --keep age --missing drop -o out.safetensors", *everywhere).out
    assert "2 rows without a partner were left out" in said and "1 row of the table went unused" in said
    found = read()
    assert (found["id"], found["age"].tolist()) == (picked(IDS, [0, 3, 4]), [0, 3, 4])
    assert_close(found["aggregated"], MEAN_H[[0, 3, 4]])


def test_a_masked_rows_columns_are_empty_if_their_type_can_show_it():
    command = f"{AVERAGE} --missing mask --table {put('t.csv', id=['7'], grade=['a'], age=[1.5], count=[3])}"
    found = result(f"{command} --keep grade,age")
    assert found["grade"] == ["", "a", "", "", ""]
    np.testing.assert_equal(found["age"], [np.nan, 1.5, np.nan, np.nan, np.nan])
    assert "count has no value for row 0" in refusal(f"{command} --keep count")


def slides(count=70):
    """More files than one worker is given at a time."""
    bags = {f"{i:03}": np.random.default_rng(i).standard_normal((2 + i % 3, 3), "f4") for i in range(count)}
    for name, steps in bags.items():
        put(f"slides/{name}.npy", x=steps)
    put("labels.csv", slide=list(bags)[::-1], grade=[f"g{name}" for name in bags][::-1])
    return bags


@pytest.mark.parametrize("output", ["results", "all.parquet"])
def test_workers_share_the_table_in_a_batch_and_in_a_merge(output):
    bags, merge = slides(), ["--merge"] * output.endswith(".parquet")
    spawn(
        *f"aggregate slides --mode average --table labels.csv --on slide --keep grade -j 2 -o {output}".split(), *merge
    )
    parts = [read(output)] if merge else [read(f"results/{name}") for name in sorted(os.listdir(output))]
    assert [id for part in parts for id in part["id"]] == list(bags)
    assert [grade for part in parts for grade in part["grade"]] == [f"g{name}" for name in bags]
    assert_close(np.concatenate([part["aggregated"] for part in parts]), np.array([x.mean(0) for x in bags.values()]))


def test_a_merge_counts_all_the_files_that_the_table_lacks():
    slides(5)
    command = f"aggregate slides --mode average --merge --table {put('t.csv', id=['000', '002', '1'])}"
    assert "3 ids of the rows, first '001'" in refusal(f"{command} -o out.safetensors")
    assert result(f"{command} --missing drop")["id"] == ["000", "002"]


@pytest.mark.parametrize("command", ["probe", "fit --hidden-dim 8 -o w.safetensors"])
def test_two_files_cannot_take_their_labels_from_one_row_of_the_table(command):
    """As when each shard numbers its rows from 0."""
    shards = [put(f"{name}.npz", h=H, id=np.arange(first, first + 5)) for name, first in (("a", 0), ("b", 3))]
    put("t.csv", id=range(10), age=np.arange(10) / 2)
    error = refusal(f"{command} --table t.csv --target age", *shards)
    assert "b.npz: id holds 2 ids that an earlier input has too, first '3'" in error


# --join


def other(rows=ORDER, path="other.npz", id="id"):
    return put(path, g=G[rows], **{id: picked(IDS, rows)})


def test_joined_rows_are_aligned_in_the_order_of_the_first(everywhere):
    real = reference.random_mask(G.shape[:2])
    put("other.parquet", g=G[ORDER], g_attention_mask=real[ORDER], key=picked(IDS, ORDER), number=np.array(ORDER))
    found = result(f"{AVERAGE} other.parquet --join --on key --features h,g --keep number", *everywhere)
    assert (found["id"], found["number"].tolist()) == (IDS, [0, 1, 2, 3, 4])
    assert_close(found["aggregated"], reference.aggregate([H, G], "average", [None, real]))


def test_packed_rows_and_rows_of_tensors_are_aligned_too():
    rows = [G[row, : 1 + row % 2] for row in ORDER]
    expected = np.array([G[row, : 1 + row % 2].mean(0) for row in range(5)])
    put("packed.npz", g=np.concatenate(rows), offsets=np.cumsum([0, *map(len, rows)]), id=picked(IDS, ORDER))
    assert_close(result(f"{AVERAGE} packed.npz --join --on id --features g")["aggregated"], expected)
    put("a.npz", p1=H[0], p2=H[1]), put("b.npz", p0=G[2], p2=G[1], p1=G[0])
    found = result("aggregate --join a.npz b.npz --row-per-tensor --on id --mode average")
    assert_close(found["aggregated"], np.hstack([MEAN_H, MEAN_G])[:2])


def test_the_first_input_may_hold_only_the_labels():
    put("labels.npz", id=picked(IDS, ORDER[:3]), y=np.array(ORDER[:3]))
    ran = run("aggregate --join labels.npz in.npz --on id --mode average --keep y -o out.safetensors")
    assert "2 rows of in.npz matched none" in ran.out
    assert read()["y"].tolist() == ORDER[:3]
    assert_close(read()["aggregated"], MEAN_H[ORDER[:3]])


@pytest.mark.parametrize("name", ["id", "ids", "sample_id"])
def test_differing_ids_stop_a_join_by_position(name):
    command = f"aggregate --join {put('in.npz', h=H, **{name: IDS})} --mode average --features h,g"
    assert f"--on {name}" in refusal(command, other(id=name))
    assert_close(result(f"{command} --on position other.npz")["aggregated"], np.hstack([MEAN_H, MEAN_G[ORDER]]))
    assert_close(result(command, other(list(range(5)), id=name))["aggregated"], np.hstack([MEAN_H, MEAN_G]))


def test_ids_that_were_made_of_file_names_do_not_stop_a_join():
    for name, steps in (("a", H[0]), ("b", G[0])):
        run(f"aggregate {put(f'{name}.npy', x=steps)} --mode average -o {name}.safetensors")
    found = result("aggregate --join a.safetensors b.safetensors --mode none")
    assert_close(found["aggregated"], np.hstack([MEAN_H, MEAN_G])[:1])


@pytest.mark.parametrize(("missing", "rows"), [("drop", [0, 1, 4]), ("mask", [0, 1, 2, 3, 4])])
def test_fuse_drops_or_masks_what_an_input_lacks(everywhere, missing, rows):
    weights, state = random_weights([3, 6, 2], 8), random_tensors(1, state=(5, 2))["state"]
    put("state.npz", state=state[[4, 1, 0]], id=picked(IDS, [4, 1, 0]))
    command = f"fuse --join in.npz {other()} state.npz --on id"
    flags = [*weights_flags(weights, 2, ["h", "g", "state"], "h"), *everywhere]
    assert "2 ids of the rows, first 'né, \"e\"', are not in state.npz" in refusal(command, *flags)
    found = result(f"{command} --missing {missing}", *flags)
    expected = reference.fuse([H, G, state], weights, 2, masks=[None, None, np.isin(range(5), [0, 1, 4])])[0]
    assert found["id"] == picked(IDS, rows)
    assert_close(found["fused"], expected[rows])


def test_each_pair_of_files_is_aligned_when_folders_are_merged():
    for shard, rows in enumerate([[0, 1], [2, 3, 4]]):
        put(f"a/{shard}.npz", h=H[rows], id=picked(IDS, rows))
        other(rows[::-1], f"b/{shard}.npz")
    found = result(
        f"aggregate --join a b --on id --features h,g --mode average --merge --table {labels()} --keep grade"
    )
    assert (found["id"], found["grade"]) == (IDS, GRADES)
    assert_close(found["aggregated"], np.hstack([MEAN_H, MEAN_G]))


def test_copies_of_a_kept_tensor_must_agree_once_they_are_aligned():
    put("in.npz", h=H, id=IDS, y=np.arange(5))
    put("other.npz", g=G[ORDER], id=picked(IDS, ORDER), y=np.array(ORDER))
    command = f"{AVERAGE} other.npz --join --on id --keep y"
    assert result(command)["y"].tolist() == [0, 1, 2, 3, 4]
    put("other.npz", g=G[ORDER], id=picked(IDS, ORDER), y=np.array([3, 0, 4, 9, 1]))
    assert "differ in row 2" in refusal(command)


def scattered(rows=60):
    """The same labelled rows in one file, and in two files and a table that each have an order of their own."""
    generator, ids, y = np.random.default_rng(0), np.array([f"{i:03}" for i in range(rows)]), np.arange(rows) % 3
    a, b = random_tensors(a=(rows, 2, 3), b=(rows, 3, 4)).values()
    b[np.arange(rows), :, y] += 3
    names, kept = np.array(["cat", "dog", "eel"])[y], np.arange(rows) != 7
    second, third = generator.permutation(rows), generator.permutation(np.flatnonzero(kept))
    put("whole.npz", a=a[kept], b=b[kept], y=names[kept])
    put("a.npz", a=a, id=ids), put("b.npz", b=b[second], id=ids[second]), put("t.csv", id=ids[third], y=names[third])
    return "whole.npz --target y", "--join a.npz b.npz --on id --table t.csv --missing drop --target y"


def test_probe_scores_scattered_rows_as_it_does_one_file():
    whole, joined = (report(f"probe {inputs}") for inputs in scattered())
    assert joined["candidates"] == whole["candidates"] and joined["candidates"][0]["score"] > 0.9
    assert (joined["rows"], joined["notes"]) == (59, ["1 row without a partner was left out"])


def test_fit_trains_on_scattered_rows_as_it_does_on_one_file():
    whole, joined = (report(f"fit {inputs} --hidden-dim 8 --epochs 2 -o w --force") for inputs in scattered())
    assert joined["digest"] == whole["digest"]


# Results as tables


@pytest.mark.parametrize("mode", ["average", "sequence"])
def test_parquet_opens_in_pandas_and_reads_back(mode):
    command = f"aggregate in.npz --mode {mode} --table {labels()} --keep grade,age"
    expected = result(command)
    run(f"{command} -o out.parquet")
    frame = pandas.read_parquet("out.parquet")
    assert sorted(frame) == sorted(expected) and (list(frame["id"]), list(frame["grade"])) == (IDS, GRADES)
    np.testing.assert_array_equal([np.stack(row) for row in frame["aggregated"]], expected["aggregated"])
    record = json.loads(pq.read_schema("out.parquet").metadata[b"fusecli"])
    assert record | {"checksum": ""} == recorded() | {"checksum": ""}
    again = result("aggregate out.parquet --mode", "none" if mode == "average" else "average")
    assert_close(again["aggregated"], MEAN_H)


def test_packed_steps_become_lists_of_their_own_lengths():
    put("x.npz", h=H[0], offsets=np.array([0, 1, 4]))
    run("aggregate x.npz --mode sequence -o out.parquet")
    assert pq.read_table("out.parquet").to_pydict() == {"aggregated": [H[0, :1].tolist(), H[0, 1:].tolist()]}


def test_csv_opens_in_pandas_and_serves_as_a_table():
    assert "1 text got a leading apostrophe" in run(f"{AVERAGE} -o out.csv").out
    frame = pandas.read_csv("out.csv", dtype={"id": str})
    assert list(frame) == ["id", "aggregated_0", "aggregated_1", "aggregated_2"]
    assert list(frame["id"]) == [id.replace("=", "'=") for id in IDS]
    assert_close(frame.iloc[:, 1:].to_numpy(), MEAN_H)
    found = result("aggregate --table out.csv --keep aggregated_2", other())
    assert_close(found["aggregated_2"], MEAN_H[ORDER, 2])


@pytest.mark.parametrize("path", ["out.parquet", "out.csv"])
def test_a_table_replaces_no_stranger_and_no_input(path):
    stranger = Path(labels(path)).read_bytes()
    assert "--force" in refusal(f"{AVERAGE} -o {path}")
    assert "input" in refusal(f"{AVERAGE} -o {path} --table {path} --force")
    assert Path(path).read_bytes() == stranger
    os.chmod(path, 0o600)
    run(f"{AVERAGE} -o {path} --force")
    assert "grade" not in read(path) and os.stat(path).st_mode & 0o777 == 0o600


def test_an_earlier_result_is_replaced_unasked_only_if_it_can_show_that_it_is_one():
    run(f"{AVERAGE} -o out.parquet"), run(f"{AVERAGE} -o out.csv")
    assert_close(result("aggregate in.npz", path="out.parquet")["aggregated"], H[:, -1])
    assert "--force" in refusal("aggregate in.npz -o out.csv")


@pytest.mark.parametrize("path", ["out.parquet", "out.csv"])
def test_a_run_that_fails_leaves_the_earlier_table(path):
    run(f"{AVERAGE} -o {path}")
    earlier = Path(path).read_bytes()
    put("in.npz", h=np.where(np.arange(5)[:, None, None] == 4, np.nan, H))
    assert "row 4" in refusal(f"{AVERAGE} -o {path} --force")
    assert Path(path).read_bytes() == earlier and sorted(os.listdir()) == ["in.npz", path]


def test_parquet_results_of_different_recipes_do_not_merge():
    run(f"{AVERAGE} -o a.parquet"), run("aggregate in.npz --mode max -o b.parquet")
    assert "mode max, but a.parquet with mode average" in refusal(
        "aggregate a.parquet b.parquet --mode none --merge -o c"
    )


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--mode sequence -o out.csv", 1, ".parquet"),
        ("-o out.tsv", 2, "format of out.tsv"),
        ("-o out.json", 2, "format of out.json"),
        ("-o out.parquet --resume", 2, "--resume"),
    ],
)
def test_tables_that_are_not_written(flags, status, message):
    assert message in refusal(f"aggregate in.npz {flags}", status=status)
    assert os.listdir() == ["in.npz"]


@pytest.mark.parametrize(
    ("y", "names"),
    [
        (["c10", "c9", "=a", "c9", "c10"], ["'=a", "c9", "c10"]),
        (np.array([0, 2, 1, 1, 0]), ["0", "1", "2"]),
        (np.array([-1, 2**60 + 1, 2**60, -1, -1]), ["'-1", str(2**60), str(2**60 + 1)]),
    ],
    ids=["text", "numbered", "codes"],
)
def test_predictions_give_each_id_its_class_and_probability(y, names):
    put("in.npz", h=H, g=G, id=IDS, y=y)
    run("fit in.npz --target y --task classify --hidden-dim 8 --epochs 1 -o w.safetensors")
    command = f"fuse in.npz --weights w.safetensors --table {labels()} --keep grade"
    odds, table = np.exp(result(command)["logits"].astype("f8")), result(command, path="predictions.csv")
    assert sorted(table) == ["grade", "id", "prediction", "probability"]
    assert (table["id"][:3], table["grade"], table["prediction"]) == (IDS[:3], GRADES, picked(names, odds.argmax(1)))
    assert_close(np.array(table["probability"], "f8"), odds.max(1) / odds.sum(1))


@pytest.mark.parametrize(
    ("y", "columns"), [(G[:, 0, 0], ["prediction"]), (G[:, 0, :2], ["prediction_0", "prediction_1"])]
)
def test_predictions_of_values_are_merged_over_files(y, columns):
    run("fit --target y --hidden-dim 8 --epochs 1 -o w.safetensors", put("train.npz", h=H, y=y))
    for row, steps in enumerate(H):
        put(f"bags/s{row}.npy", x=steps)
    table = result("fuse bags --layout TD --weights w.safetensors --merge", path="predictions.csv")
    assert list(table) == ["id", *columns] and table["id"] == ["s0", "s1", "s2", "s3", "s4"]
    expected = result("fuse in.npz --weights w.safetensors")["prediction"]
    assert_close(np.array(picked(table, columns), "f8").T, expected.reshape(5, -1))
