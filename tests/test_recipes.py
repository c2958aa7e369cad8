"""The recipes of `aggregate`, from the command line and from Python."""

import numpy as np
import pytest
import torch
from conftest import call
from reference import (
    POOLINGS,
    aggregate,
    assert_close,
    by_segment,
    error_of,
    flags_of,
    leading_mask,
    load,
    output_of,
    random_mask,
    random_tensors,
    texts,
)
from sources import Sample, put, sources

from fusecli import aggregate_multiscale

ALL_MODES = ",".join(POOLINGS)
LINEAR_MODES = "last,first,cls,sum,average,weighted-mean,sqrt-mean"
SUM_MODES = "sum,average,sqrt-mean"
SAMPLE = Sample([5, 11, 4, 8, 11])
SCATTERED = random_mask((5, 11)) | leading_mask([4] * 5, 11)[:, ::-1]
UNEVEN = random_tensors(a=(5, 11, 4), b=(5, 6, 4))
UNEVEN_MASKS = [SCATTERED, leading_mask([6, 4, 5, 4, 6], 6)]
SEGMENTS = np.random.default_rng(0).integers(-1, 4, (5, 11)) * 3  # in any order, with gaps, and in several pieces

RECIPES = [
    (ALL_MODES, {"skip": 2, "skip_last": 1}),
    (ALL_MODES, {"truncate": 3, "normalize_each": True}),
    (ALL_MODES, {"truncate": 9}),
    (ALL_MODES, {"combine": "mean", "normalize": True}),
    (ALL_MODES, {"combine": (0.25, -2.0), "skip": 1}),
    (LINEAR_MODES, {"combine": "sum"}),
    (SUM_MODES, {"skip": 1, "skip_last": 2, "combine": (0.25, -2.0)}),
    (SUM_MODES, {"combine": "stack", "normalize_each": True}),
    (ALL_MODES, {"combine": "stack", "normalize": True}),
    (ALL_MODES, {"combine": "steps", "skip": 5, "skip_last": 1}),
    ("last", {"skip_last": 2, "bidirectional": True}),
    ("sequence", {"skip": 1, "skip_last": 2, "truncate": 3}),
    ("sequence", {"combine": (0.5, 2.0)}),
    ("sequence", {"combine": "steps", "skip_last": 5}),
    ("flatten", {"combine": "sum", "skip_last": 1, "normalize": True}),
]
UNEVEN_RECIPES = [
    (LINEAR_MODES, {"combine": (0.25, 0.75), "skip_last": 1}),
    ("average,max,std", {"combine": "stack"}),
    (SUM_MODES, {"skip": 1}),
    (ALL_MODES, {"combine": "steps", "skip": 1}),
    ("sequence", {"combine": "steps"}),
]


@pytest.fixture(params=["numpy", "torch"])
def as_array(request, in_any_blocks):
    if request.param == "numpy":
        return np.asarray
    return torch.tensor


def test_each_recipe(everywhere):
    layers = random_tensors(a=(5, 11, 4), b=(5, 11, 4))
    for mode, options in RECIPES:
        flags = ["--mode", mode, *flags_of(options), *everywhere]
        result = output_of("aggregate", layers | {"attention_mask": SCATTERED}, *flags)["aggregated"]
        assert_close(result, aggregate(layers.values(), mode, [SCATTERED] * 2, **options))


def test_scales_whose_lengths_and_padding_differ(everywhere):
    tensors = UNEVEN | dict(zip(["a_attention_mask", "b_attention_mask"], UNEVEN_MASKS, strict=True))
    for mode, options in UNEVEN_RECIPES:
        result = output_of("aggregate", tensors, "--mode", mode, *flags_of(options), *everywhere)["aggregated"]
        assert_close(result, aggregate(UNEVEN.values(), mode, UNEVEN_MASKS, **options))


@pytest.mark.parametrize("source", sources("left", "BTLD", "files-TLD", "packed-own", "lists-parquet"))
def test_each_pooling_recipe_on_other_sources(source):
    arguments = source.write(SAMPLE)
    for mode, options in (recipe for recipe in RECIPES if recipe[0] not in ("sequence", "flatten")):
        call("aggregate", *arguments, "--mode", mode, *flags_of(options), "-o", "out")
        assert_close(load("out")["aggregated"], aggregate(SAMPLE.layers, mode, [SAMPLE.mask] * 2, **options))


@pytest.mark.parametrize("source", sources("files-npz", "packed-own", "lists-parquet"))
def test_rows_without_padding_are_joined_in_time_without_a_gap(source):
    call("aggregate", *source.write(SAMPLE), "--mode", "sequence", "--combine", "steps", "-o", "out")
    result, real = load("out"), np.hstack([SAMPLE.mask] * 2)
    if source.steps == "packed":
        assert result["offsets"].tolist() == (2 * SAMPLE.offsets).tolist()
        assert_close(result["aggregated"], np.hstack(SAMPLE.layers)[real])
    else:
        assert np.array_equal(result["attention_mask"], leading_mask(2 * SAMPLE.counts, 22))
        assert_close(result["aggregated"][result["attention_mask"]], np.hstack(SAMPLE.layers)[real])


@pytest.mark.parametrize(("mode", "options"), RECIPES)
def test_each_recipe_in_python(mode, options, as_array):
    result = aggregate_multiscale(list(map(as_array, SAMPLE.layers)), mode, mask=as_array(SAMPLE.mask), **options)
    assert_close(np.asarray(result), aggregate(SAMPLE.layers, mode, [SAMPLE.mask] * 2, **options))


@pytest.mark.parametrize(("mode", "options"), UNEVEN_RECIPES)
def test_uneven_scales_in_python(mode, options, as_array):
    result = aggregate_multiscale(list(map(as_array, UNEVEN.values())), mode, mask=UNEVEN_MASKS, **options)
    assert_close(np.asarray(result), aggregate(UNEVEN.values(), mode, UNEVEN_MASKS, **options))


@pytest.mark.parametrize("cuts", [{"offsets": SAMPLE.offsets}, {"lengths": SAMPLE.counts.tolist()}], ids=str)
def test_packed_scales_in_python(cuts, as_array):
    packed = list(map(as_array, SAMPLE.packed.values()))
    for mode, options in (recipe for recipe in RECIPES if recipe != ("sequence", {"combine": "steps", "skip_last": 5})):
        expected = aggregate(SAMPLE.layers, mode, [SAMPLE.mask] * 2, **options)
        result = aggregate_multiscale(packed, mode, **cuts, **options)
        assert_close(np.asarray(result), expected[SAMPLE.mask] if mode == "sequence" else expected)


@pytest.mark.parametrize(("dtype", "offset"), [("f4", 1e5), ("f8", 1e13), ("f2", 500)])
def test_the_deviation_under_a_large_common_offset(dtype, offset, everywhere):
    x, counts = (random_tensors(x=(4, 300, 2))["x"].astype("f8") + offset).astype(dtype), np.array([300, 1, 2, 77])
    result = output_of("aggregate", {"x": x, "lengths": counts}, "--mode", "std", *everywhere)["aggregated"]
    assert_close(result, aggregate([x.astype("f8") - offset], "std", [leading_mask(counts, 300)]), 1e-4)
    assert not result[1].any()


def test_the_deviation_in_python(as_array):
    x = random_tensors(x=(2, 3000, 2))["x"] + np.float32(1e5)
    assert_close(np.asarray(aggregate_multiscale([as_array(x)], "std")), aggregate([x], "std"))


@pytest.mark.parametrize("value", [1e25, 1e-25])
def test_the_deviation_of_values_whose_squares_are_out_of_range(value, place):
    x = random_tensors(x=(2, 9, 4))["x"] * np.float32(value)
    result = output_of("aggregate", {"x": x}, "--mode", "std", "--backend", place[0], "--device", place[1])
    assert_close(result["aggregated"] / value, aggregate([x], "std") / value)


def test_the_deviation_of_one_step_has_a_gradient_of_zero():
    x = torch.tensor(SAMPLE.a[:2, :4], requires_grad=True)
    aggregate_multiscale([x], "std", lengths=[1, 4]).sum().backward()
    assert not x.grad[0].any()
    torch.testing.assert_close(x.grad[1], torch.autograd.grad(x[1].std(0).sum(), x)[0][1])


def test_cls_is_the_first_real_step_whatever_is_skipped():
    tensors = {"x": SAMPLE.shifted(SAMPLE.a), "attention_mask": SAMPLE.shifted(SAMPLE.mask)}
    assert_close(output_of("aggregate", tensors, "--mode", "cls", "--skip", 20)["aggregated"], SAMPLE.a[:, 0])


@pytest.mark.parametrize("combine", ["mean", "stack", (2.0, -1.0)], ids=str)
def test_pooled_scales_are_combined(combine):
    pooled, options = random_tensors(a=(3, 4), b=(3, 6)), {"combine": combine, "truncate": 4, "normalize_each": True}
    expected = aggregate(pooled.values(), "none", **options)
    assert_close(output_of("aggregate", pooled, "--mode", "none", *flags_of(options))["aggregated"], expected)
    assert_close(aggregate_multiscale(list(pooled.values()), "none", **options), expected)


@pytest.mark.parametrize("options", [{}, {"skip": 1, "skip_last": 1, "combine": "mean"}], ids=["plain", "trimmed"])
def test_segments(options, everywhere):
    labels = np.arange(5) * 10
    tensors = {"a": SAMPLE.a, "b": SAMPLE.b, "attention_mask": SAMPLE.mask, "word": SEGMENTS, "y": labels}
    flags = ["--mode", ALL_MODES, "--segments", "word", "--keep", "y", *flags_of(options), *everywhere]
    result = output_of("aggregate", tensors, *flags)
    pooled, rows, segments = by_segment(SAMPLE.layers, SEGMENTS, ALL_MODES, SAMPLE.mask, **options)
    assert_close(result["aggregated"], pooled)
    for name, expected in (("row", rows), ("segment", segments), ("y", labels[rows])):
        assert result[name].dtype == "i8" and result[name].tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("in.npz", {"a": SAMPLE.packed["a"], "word": SEGMENTS[SAMPLE.mask], "offsets": SAMPLE.offsets}, []),
        ("in.parquet", {"a": SAMPLE.rows(SAMPLE.a), "word": SAMPLE.rows(SEGMENTS)}, []),
        ("in.h5", {"a": SAMPLE.a.swapaxes(0, 1), "word": SEGMENTS.T, "lengths": SAMPLE.counts}, ["--layout", "TBD"]),
        ("in.npz", {"a": SAMPLE.a, "word": np.where(SAMPLE.mask & (SEGMENTS >= 0), SEGMENTS, np.nan)}, []),
    ],
    ids=["packed", "lists", "time-first", "nan"],
)
def test_segments_of_other_sources(name, content, flags):
    call("aggregate", put(name, content), "--mode", ALL_MODES, "--segments", "word", *flags, "-o", "out")
    assert_close(load("out")["aggregated"], by_segment([SAMPLE.a], SEGMENTS, ALL_MODES, SAMPLE.mask)[0])


@pytest.mark.parametrize("rows_per_file", [1, 2])
def test_merged_segments_are_numbered_by_the_rows_of_all_inputs(rows_per_file):
    ids = SEGMENTS.copy()
    ids[2] = -1
    for i in range(0, 5, rows_per_file):
        own = slice(i, i + rows_per_file)
        put(f"in/{i}.npz", {"a": SAMPLE.a[own], "word": ids[own], "lengths": SAMPLE.counts[own]})
    call("aggregate", "in", "--mode", "max", "--segments", "word", "--merge", "-o", "out")
    result, (pooled, rows, segments) = load("out"), by_segment([SAMPLE.a], ids, "max", SAMPLE.mask)
    assert_close(result["aggregated"], pooled)
    assert (result["row"].tolist(), result["segment"].tolist()) == (rows.tolist(), segments.tolist())
    if rows_per_file == 1:
        assert texts(result["id"]) == list(map(str, rows))


@pytest.mark.parametrize("mode", [ALL_MODES, SUM_MODES])
@pytest.mark.parametrize(
    "ids", [SEGMENTS, np.where(np.c_[[0, 1, 0, 1, 0]], np.arange(11) // 3, -1)], ids=["scattered", "rows-without"]
)
def test_segments_in_python(mode, ids, as_array):
    expected = by_segment([SAMPLE.a], ids, mode, SAMPLE.mask, skip=1)[0]
    word_ids = [[id if id >= 0 else None for id in row] for row in ids.tolist()]
    for values, options in [
        (SAMPLE.a, {"segments": as_array(ids), "lengths": SAMPLE.counts}),
        (SAMPLE.a, {"segments": word_ids, "mask": SAMPLE.mask}),
        (SAMPLE.packed["a"], {"segments": ids[SAMPLE.mask], "offsets": as_array(SAMPLE.offsets)}),
    ]:
        assert_close(np.asarray(aggregate_multiscale([as_array(values)], mode, skip=1, **options)), expected)


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--features a,b --mode max --combine mean", 1, "lengths or padding differ"),
        ("--features a,b --mode average,std --combine 1,2", 1, "lengths or padding differ"),
        ("--features a,b --combine 1,2,3", 1, "3 weights for the 2 scales"),
        ("--features a,wide --combine stack", 1, "wide has 5 units"),
        ("--features b --skip 3 --skip-last 3", 1, "after --skip 3 and --skip-last 3"),
        ("--features b --segments word", 1, "(5, 6) for b"),
        ("--features a --segments share", 1, "fractions"),
        ("--combine 1,nan", 2, "no way to combine"),
        ("--truncate 0", 2, "--truncate"),
        ("--mode sequence --segments word", 2, "--segments"),
        ("--mode sequence --combine stack", 2, "--combine stack"),
    ],
)
def test_recipes_that_cannot_work(flags, status, message):
    tensors = UNEVEN | random_tensors(wide=(5, 11, 5), share=(5, 11)) | {"word": SEGMENTS}
    assert message in error_of("aggregate", tensors, *flags.split(), status=status)


A, B, PACKED = UNEVEN["a"], UNEVEN["b"], SAMPLE.packed["a"]


@pytest.mark.parametrize(
    ("scales", "options", "message"),
    [
        ([A, B], {"mode": "max", "combine": "mean"}, 'combine="concat"'),
        ([A, B], {"combine": [1, 2, 3]}, "combine has 3 weights"),
        ([A, B], {"mode": "flatten"}, "pad"),
        ([A, B], {"lengths": [11] * 5}, "mask_stride"),
        ([B], {"skip": 3, "skip_last": 3}, "skip=3 and skip_last=3"),
        ([A], {"skip_last": -1}, "skip_last=-1"),
        ([A], {"truncate": 0}, "truncate=0"),
        ([A], {"truncate": 2, "bidirectional": True}, "truncate"),
        ([A], {"mode": "sequence", "segments": SEGMENTS}, 'mode="sequence"'),
        ([B], {"segments": SEGMENTS}, "segments is (5, 11)"),
        ([A], {"lengths": [0] * 5}, 'empty_rows="zero"'),
        ([A], {"lengths": [22] * 5}, "mask_stride=2"),
        ([A], {"lengths": [3600] * 5}, 'mask_stride="320:400"'),
        ([A], {"lengths": [3600] * 5, "mask_stride": 320}, "320:400"),
        ([A], {"mask": np.where(SCATTERED, 0, -1e9)}, "padding_mask"),
        ([B], {"mask": SCATTERED}, "mask_stride"),
        ([A], {"offsets": SAMPLE.offsets}, "Give lengths"),
        ([PACKED], {"offsets": SAMPLE.offsets[:-1]}, "offsets end at 28"),
        ([PACKED], {"lengths": SAMPLE.counts + 1}, "lengths add up to 44"),
        ([PACKED], {"mode": "average"}, "offsets"),
        ([PACKED[:, :0]], {"offsets": SAMPLE.offsets}, "no units"),
        ([SAMPLE.layers], {}, "(batch, time, units)"),
    ],
)
def test_python_errors_name_arguments_and_a_way_out(scales, options, message):
    with pytest.raises(ValueError) as raised:
        aggregate_multiscale(scales, **options)
    assert message in str(raised.value) and "--" not in str(raised.value) and raised.value.hint
