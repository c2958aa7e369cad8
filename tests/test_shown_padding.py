"""Padding that a file shows is used or stops the run, and a file that shows none is let through."""

import os
from pathlib import Path

import numpy as np
import pytest
from conftest import call
from reference import aggregate, assert_close, leading_mask, load, random_mask, random_tensors, save
from sources import Sample, put

from fusecli.rows import padding

SAMPLE = Sample([9, 4, 6, 3, 9])
X, MASK, COUNTS = SAMPLE.a, SAMPLE.mask, SAMPLE.counts
OTHER = random_mask(MASK.shape) | leading_mask([1] * 5, 9)
TOKENS = np.arange(45).reshape(5, 9) + 5
RIGHT = SAMPLE.filled(0)["a"]
LEFT = SAMPLE.shifted(RIGHT)
SAMPLES = 400 + 320 * (COUNTS - 1) + [319, 0, 100, 319, 0]  # from which wav2vec2 makes those steps
FLOAT32 = np.float32


def case(name, *values):
    return pytest.param(*values, id=name)


def pooled(tensors, flags="", mode="average,last"):
    call("aggregate", put("in.pkl", tensors), "--mode", mode, *flags.split(), "-o", "out")
    return load("out")["aggregated"]


def stop(tensors, flags="", command="aggregate"):
    ran = call(command, put("in.pkl", tensors), *flags.split(), "-o", "stopped", status=1)
    assert not os.path.exists("stopped")
    return ran.err


@pytest.mark.parametrize(
    ("tensors", "flags", "real"),
    [
        case("named-and-automatic", {"attention_mask": MASK, "m": OTHER}, "--mask m", MASK & OTHER),
        case("padding-and-lengths", {"lengths": COUNTS, "m": ~OTHER}, "--padding-mask x=m", MASK & OTHER),
        case("named-and-own", {"x_attention_mask": OTHER, "n": COUNTS}, "--lengths n", MASK & OTHER),
        case("ids-and-automatic", {"attention_mask": OTHER, "ids": TOKENS * MASK}, "--pad-value ids=0", MASK & OTHER),
        case("automatic-does-not-fit", {"attention_mask": OTHER[:, :7], "n": COUNTS}, "--lengths n", MASK),
        case("new-meaning", {"attention_mask": ~MASK}, "--padding-mask attention_mask", MASK),
        case("only-the-named", {"attention_mask": MASK, "m": OTHER}, "--mask m --no-mask", OTHER),
        case("none", {"attention_mask": MASK}, "--mask x=none", None),
        case("glob", {"n": COUNTS}, "--lengths ?=n", MASK),
        case("token-ids", {"input_ids": np.where(MASK, TOKENS, 1)}, "--pad-value input_ids=1", MASK),
        case("shares", {"lengths": (COUNTS / 9).astype("f2")}, "", MASK),
        case("whole-shares", {"lengths": np.ones(5)}, "", None),
        case("integer-ones", {"lengths": np.ones(5, int)}, "", leading_mask([1] * 5, 9)),
        case("float-counts", {"lengths": COUNTS.astype("f4")}, "", MASK),
        case("window-lengths", {"lengths": SAMPLES}, "--mask-stride 320:400", MASK),
        case("window-mask", {"attention_mask": leading_mask(SAMPLES, SAMPLES.max())}, "--mask-stride x=320:400", MASK),
        case("window-of-one", {"lengths": 100 * COUNTS - 99}, "--mask-stride 100:1", MASK),
    ],
)
def test_which_steps_are_real(tensors, flags, real):
    assert_close(pooled({"x": X} | tensors, flags), aggregate([X], "average,last", [real]))


@pytest.mark.parametrize(
    ("value", "dtype"), [("0", "f4"), ("nan", "f2"), ("-inf", "f4"), ("0.1", "f2"), ("-100", "f8")]
)
def test_a_step_is_padding_only_where_it_holds_the_value_throughout(value, dtype, everywhere):
    x = np.where(OTHER[..., None], X, float(value)).astype(dtype)
    if np.isfinite(float(value)):
        x[:, 0, 1:] = float(value)
    result = pooled({"x": x}, f"--pad-value={value} {' '.join(everywhere)}")
    assert_close(result, aggregate([x], "average,last", [OTHER]))


@pytest.mark.parametrize("layout", ["BTD", "TBD", "BDT"])
@pytest.mark.parametrize("elements_at_once", [1, 40, 100])
def test_padding_is_found_in_any_layout_however_finely_it_is_read(layout, elements_at_once, monkeypatch):
    monkeypatch.setattr(padding, "MASK_TILE", elements_at_once)
    x = X.clip(0) * OTHER[..., None]
    result = pooled({"x": np.einsum(f"BTD->{layout}", x)}, f"--pad-value 0 --layout {layout}")
    assert_close(result, aggregate([x], "average,last", [x.any(2)]))


def test_flags_for_one_feature_leave_the_other_alone():
    tensors = {"a": RIGHT, "b": RIGHT}
    assert_close(pooled(tensors, "--pad-value a=0 --mask b=none"), aggregate([RIGHT] * 2, "average,last", [MASK, None]))
    assert "b=0" in stop(tensors, "--pad-value a=0")
    error = stop(tensors | {"a_lengths": COUNTS})
    assert "--mask b=none" in error and "--no-mask" not in error


def test_a_wide_stride_must_state_its_window():
    assert "320:400" in call("aggregate", put("in.npz", {"x": X}), "--mask-stride", 100, status=2).err


SHOWN = [
    *(
        case(name, {"x": X, name: COUNTS}, f"--lengths {name}")
        for name in ("len", "wav_lens", "seqLength", "n.lengths")
    ),
    case("shares", {"x": X, "wav_lens": COUNTS / 9}, "--lengths wav_lens"),
    case("tuple", (X, COUNTS), "--lengths 1"),
    *(case(f"zeros-and-ones-{t}", {"x": X, "valid": MASK.astype(t)}, "--mask valid") for t in ("?", "u1", "i8")),
    case("padded-ids", {"x": X, "input_ids": np.where(MASK, TOKENS, 2)}, "--pad-value input_ids=2"),
    case("left-padded-ids", {"x": X, "input_ids": SAMPLE.shifted(TOKENS * MASK)}, "--pad-value input_ids=0"),
    case("zeros-right", {"x": RIGHT}, "--pad-value 0"),
    case("zeros-left", {"x": LEFT.astype("f2")}, "--pad-value 0"),
    case("negative-zeros", {"x": -abs(X) * MASK[..., None]}, "--pad-value 0"),
]


@pytest.mark.parametrize(("content", "remedy"), SHOWN)
@pytest.mark.parametrize("command", ["aggregate --mode average", "fuse --hidden-dim 8"])
def test_padding_that_no_mask_covers_stops_the_run(content, remedy, command):
    command, _, flags = command.partition(" ")
    error = stop(content, flags, command)
    assert remedy in error and "--no-mask" in error


@pytest.mark.parametrize("command", [["probe"], ["fit", "-o", "w", "--hidden-dim", 8]])
@pytest.mark.parametrize("tensors", [{"x": X, "seq_len": COUNTS}, {"x": RIGHT}], ids=["lengths", "zeros"])
def test_it_stops_learning_too(command, tensors):
    many = {name: np.concatenate([values] * 8) for name, values in tensors.items()}
    ran = call(*command, save("in", many | {"y": np.arange(40) % 2}), "--target", "y", status=1)
    assert "--no-mask" in ran.err and os.listdir() == ["in"]


def test_zeros_are_found_in_any_row_and_under_any_recipe(everywhere):
    x = random_tensors(x=(40, 9, 4))["x"]
    x[37, -1] = 0
    for flags in ("-m max", "-m last", "-m sequence", "-m first,std --skip-last 1", "-m average --combine steps"):
        assert "row 37 of x ends" in stop({"x": x}, f"{flags} {' '.join(everywhere)}")


@pytest.mark.parametrize(
    ("x", "passing", "stopped"),
    [
        case("right", RIGHT, ["first", "cls", "sum"], ["last", "sum --skip-last 1", "sqrt-mean", "flatten"]),
        case("left", LEFT, ["last", "sum"], ["first", "cls", "sum --skip 1", "last --bidirectional", "weighted-mean"]),
    ],
)
def test_a_mode_looks_only_at_the_ends_that_matter_to_it(x, passing, stopped):
    for mode in stopped:
        assert "--pad-value" in stop({"x": x}, f"--mode {mode}")
    for mode in passing:
        assert_close(pooled({"x": x}, mode=mode), aggregate([x], mode))


def with_zeros(where):
    x = X.copy()
    x[where] = 0
    return x


@pytest.mark.parametrize(
    ("tensors", "flags"),
    [
        case("length-inside-a-word", {"wavelength": COUNTS, "silence": COUNTS}, ""),
        case("lengths-that-are-all-full", {"seq_len": np.full(5, 9)}, ""),
        case("lengths-of-another-shape", {"max_length": np.array(9), "lens": COUNTS[:3]}, ""),
        case("kept-lengths", {"seq_len": COUNTS}, "--keep seq_len"),
        case("labels", {"labels": COUNTS, "y": np.arange(5) % 2}, ""),
        case("token-types", {"token_type_ids": ~MASK * 1}, ""),
        case("all-ones", {"valid": np.ones((5, 9), int)}, ""),
        case("all-zeros", {"done": np.zeros((5, 9), bool)}, ""),
        case("tags", {"tags": TOKENS % 3}, ""),
        case("kept-zeros-and-ones", {"tags": MASK}, "--keep tags"),
        case("ids-twice", {"input_ids": np.minimum(TOKENS, TOKENS[:, -2:-1])}, ""),
        case("ids-repeated-inside", {"input_ids": np.where(np.isin(range(9), [3, 4, 5]), 7, TOKENS)}, ""),
        case("zero-step-inside", {"x": with_zeros(np.s_[:, 4])}, ""),
        case("zero-row", {"x": with_zeros(2)}, ""),
        case("zero-unit", {"x": with_zeros(np.s_[..., :3])}, ""),
        case("narrow", {"x": RIGHT[..., :3]}, ""),
        case("has-a-mask", {"x": RIGHT, "attention_mask": np.ones((5, 9), int), "seq_len": COUNTS, "tags": MASK}, ""),
        case("no-mask", {"x": RIGHT, "seq_len": COUNTS, "valid": MASK}, "--no-mask"),
    ],
)
def test_a_correct_file_is_not_stopped(tensors, flags):
    tensors = {"x": X} | tensors
    assert_close(pooled(tensors, flags), aggregate([tensors["x"]], "average,last"))


@pytest.mark.parametrize("labels", [COUNTS - 3, COUNTS - 1, COUNTS + 1], ids=["from-0", "below-T", "above-T"])
def test_labels_in_a_tuple_are_not_lengths(labels):
    assert_close(pooled((X, labels)), aggregate([X], "average,last"))


def test_the_corners_of_a_cnn_map_may_be_zero():
    maps = RIGHT.swapaxes(1, 2).reshape(5, 4, 3, 3)
    assert_close(pooled({"x": maps}, "--layout channels-first"), aggregate([RIGHT], "average,last"))


def test_a_tables_columns_do_not_count():
    Path("t.csv").write_text("id,length\n" + "".join(f"{i},{count}\n" for i, count in enumerate(COUNTS)))
    assert_close(pooled({"x": X, "id": np.arange(5)}, "--table t.csv"), aggregate([X], "average,last"))


def test_the_report_says_which_mask_each_feature_had():
    tensors = {"a": X, "a_lengths": COUNTS, "b": X, "c": RIGHT, "d": X[:, ::2], "m": MASK}
    flags = ["--mask", "b=none", "--pad-value", "c=0", "--mask", "d=m", "--mask-stride", "d=2"]
    lines = [line for line in call("aggregate", save("in", tensors), *flags).out.splitlines() if "scale" in line]
    remarks = [line.partition("F32")[2].strip() for line in lines]
    assert remarks == ["masked by a_lengths", "no mask", "padded where c is 0", "masked by m at stride 2"]


def test_fitted_weights_read_a_file_as_they_were_trained():
    sample = Sample([1 + i % 6 for i in range(20)])
    tensors = {"x": sample.a.swapaxes(0, 1), "n": 2 * sample.counts, "y": np.arange(20) % 2}
    reading = ["--layout", "TBD", "--lengths", "n", "--mask-stride", 2]
    call("fit", save("in", tensors), *reading, "--target", "y", "--hidden-dim", 8, "--epochs", 1, "-o", "w")

    def fused(*flags):
        call("fuse", "in", "--weights", "w", *flags, "-o", "out")
        return load("out")

    assert np.array_equal(fused()["attention_mask"], sample.mask)
    assert np.array_equal(fused()["fused"], fused(*reading)["fused"])
    assert "attention_mask" not in fused("--no-mask")
