"""Padding: which masks apply, what they mean, and that padding never reaches a result."""

import numpy as np
import pytest
import reference
import torch
from conftest import call
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import (
    POOLINGS,
    assert_close,
    error_of,
    load,
    output_of,
    random_mask,
    random_tensors,
    random_weights,
    recorded,
    run_on,
    weights_flags,
)

ALL_POOLINGS = ",".join(mode for mode in POOLINGS if mode != "concat")
EVEN = random_tensors(a=(5, 9, 4), b=(5, 9, 6))
UNEVEN = random_tensors(a=(5, 9, 4), b=(5, 5, 6))
MIXED = random_tensors(a=(5, 9, 4), b=(5, 6))
M, N = random_mask((5, 9), 1), random_mask((5, 9), 2)
M[:, 0] = N[:, 0] = True  # so that no combination of them leaves a row empty
LENGTHS = np.array([9, 1, 4, 5, 2])
L = np.arange(9) < LENGTHS[:, None]
SIDES = {"right": L, "left": L[:, ::-1], "scattered": random_mask((5, 9))}


def spoiled(features, masks):
    """With NaN at padding."""
    pairs = zip(features.items(), masks, strict=True)
    return {name: x if real is None else np.where(real[..., None], x, np.nan) for (name, x), real in pairs}


def check_aggregate(scales, extra, flags, masks, mode=ALL_POOLINGS, **options):
    output = output_of("aggregate", spoiled(scales, masks) | extra, "--mode", mode, *flags)
    assert_close(output["aggregated"], reference.aggregate(scales.values(), mode, masks, **options))
    return output


def check_fuse(features, extra, flags, masks, residual=True):
    weights = random_weights([x.shape[-1] for x in features.values()], 8)
    flags = [*flags, *weights_flags(weights, 2, features, "a"), "--attention", *([] if residual else ["--no-residual"])]
    output = output_of("fuse", spoiled(features, masks) | extra, *flags)
    fused, attention = reference.fuse(list(features.values()), weights, 2, 0, masks, residual)
    assert_close(output["fused"], fused)
    assert_close(output["attention"], attention)
    assert not output["attention"][attention == 0].any() and not output["fused"][fused == 0].any()
    np.testing.assert_array_equal(output.get("attention_mask"), masks[0], strict=True)


def own(features, masks):
    return {f"{name}_attention_mask": real for name, real in zip(features, masks, strict=True) if real is not None}


@pytest.mark.parametrize("real", SIDES.values(), ids=SIDES)
@pytest.mark.parametrize("mode", [ALL_POOLINGS + ",concat", "flatten", "sequence"])
def test_aggregate(mode, real, everywhere):
    check_aggregate(EVEN, {"attention_mask": real}, everywhere, [real, real], mode)
    flags = ["--skip", 2, "--empty-rows", "zero", "--normalize-each", *everywhere]
    check_aggregate(EVEN, own(EVEN, [real, N]), flags, [real, N], mode, skip=2, normalize_each=True)


def test_bidirectional(everywhere):
    masks = [SIDES["left"], SIDES["scattered"]]
    check_aggregate(EVEN, own(EVEN, masks), ["--bidirectional", *everywhere], masks, "last", bidirectional=True)


def test_max_of_negative_values_ignores_padding(everywhere):
    check_aggregate({"a": -abs(EVEN["a"])}, {"lengths": LENGTHS}, everywhere, [L], "max")


@pytest.mark.parametrize(
    ("shapes", "masked"),
    [
        ([(5, 4, 3), (5, 7, 12), (5, 2, 5)], "abc"),
        ([(5, 4, 3), (5, 7, 12), (5, 2, 5)], "c"),
        ([(5, 4, 3), (5, 7, 12)], "a"),
        ([(5, 3), (5, 7, 12), (5, 5)], "abc"),
        ([(5, 4, 3), (5, 12)], "a"),
        ([(2, 3, 4, 3), (2, 3, 7, 12)], "ab"),
        ([(5, 4, 3)], "a"),
    ],
)
def test_fuse(shapes, masked, everywhere):
    features = random_tensors(**dict(zip("abc", shapes, strict=False)))
    masks = [random_mask(x.shape[:-1], ord(name)) if name in masked else None for name, x in features.items()]
    check_fuse(features, own(features, masks), everywhere, masks)


@st.composite
def paddings(draw, steps):
    """A mask with `steps` real steps in each of 3 rows, and what its padding holds."""
    row = [True] * steps + [False] * draw(st.integers(1, 6))
    return np.array([draw(st.permutations(row)) for _ in range(3)]), draw(st.floats(width=32))


def padded(features, drawn):
    tensors = own(features, [real for real, _ in drawn])
    for (name, values), (real, content) in zip(features.items(), drawn, strict=True):
        tensors[name] = np.full((*real.shape, values.shape[2]), content, "f4")
        tensors[name][real] = values.reshape(-1, values.shape[2])
    return tensors


@settings(max_examples=10)
@given(drawn=st.tuples(paddings(3), paddings(5)), skip=st.integers(0, 2))
def test_padding_never_changes_a_result(drawn, skip, everywhere):
    features = random_tensors(a=(3, 3, 4), b=(3, 5, 6))
    tensors, weights = padded(features, drawn), random_weights([4, 6], 8)
    pooled = output_of("aggregate", tensors, "--mode", ALL_POOLINGS, "--skip", skip, *everywhere)["aggregated"]
    assert_close(pooled, reference.aggregate(features.values(), ALL_POOLINGS, skip=skip))
    fused = output_of("fuse", tensors, *weights_flags(weights, 2, features, "a"), *everywhere)["fused"]
    assert_close(fused[drawn[0][0]].reshape(3, 3, 8), reference.fuse(list(features.values()), weights, 2)[0])


@pytest.mark.parametrize(
    "dtype",
    [
        "bool",
        "uint8",
        "int8",
        "uint16",
        "int32",
        "int64",
        "uint64",
        "float8_e4m3fn",
        "float16",
        "bfloat16",
        "float32",
        "float64",
    ],
)
def test_masks_of_any_dtype(dtype):
    def stored(values):
        return torch.tensor(values).to(getattr(torch, dtype))

    check_aggregate(EVEN, {"m": stored(M * 3)}, ["--mask", "m"], [M, M])
    check_aggregate(EVEN, {"m": stored(~M * 3)}, ["--padding-mask", "m"], [M, M])
    if dtype != "bool":
        check_aggregate(EVEN, {"n": stored(LENGTHS)}, ["--lengths", "n"], [L, L])


@pytest.mark.parametrize(
    ("extra", "flags", "masks"),
    [
        ({"lengths": LENGTHS}, "", [L, L]),
        ({"attention_mask": M, "lengths": LENGTHS}, "", [M & L, M & L]),
        ({"a_attention_mask": M, "b.lengths": LENGTHS}, "", [M, L]),
        ({"a.attention_mask": M, "a_lengths": LENGTHS}, "", [M & L, None]),
        ({"attention_mask": M, "b_lengths": LENGTHS}, "", [M, L]),
        ({"attention_mask": M, "b_lengths": LENGTHS, "n": N}, "--mask n", [M & N, L & N]),
        ({"attention_mask": M, "n": N}, "--mask b=n", [M, M & N]),
        ({"attention_mask": M, "n": N}, "--mask b=n --no-mask", [None, N]),
        ({"attention_mask": M}, "--mask b=none", [M, None]),
        ({"m": M}, "--mask [ab]=m", [M, M]),
        ({"lengths": LENGTHS / 9}, "", [L, L]),
        ({"m": M, "n": N}, "--mask b=n --mask m", [M, N]),
        ({"m": M, "p": ~N, "n": LENGTHS}, "--mask m --padding-mask p --lengths n", [M & N & L] * 2),
        ({"m": M, "n": N}, "--mask a=m --mask a=n", [M & N, None]),
        ({"attention_mask": ~M}, "--padding-mask attention_mask", [M, M]),
        ({"attention_mask": np.where(M, 0, -np.inf)}, "--padding-mask attention_mask", [M, M]),
        ({"attention_mask": M, "lengths": LENGTHS, "pad": N}, "--no-mask", [None, None]),
        ({"attention_mask": M, "special_tokens_mask": N}, "--mask attention_mask", [M, M]),
        ({"masked": M * 2, "launchpad": M * 2, "mask": np.ones((5, 3), bool)}, "", [None, None]),
    ],
)
def test_which_masks_apply_in_aggregate(extra, flags, masks):
    check_aggregate(EVEN, extra, flags.split(), masks)


@pytest.mark.parametrize(
    ("features", "extra", "flags", "masks"),
    [
        (UNEVEN, {"attention_mask": M}, "", [M, None]),
        (UNEVEN, {"attention_mask": M[:, :5]}, "", [None, M[:, :5]]),
        (UNEVEN, {"m": M, "p": ~N[:, :5]}, "--mask m --padding-mask p", [M, N[:, :5]]),
        (UNEVEN, {"attention_mask": M, "b_lengths": LENGTHS.clip(0, 5)}, "", [M, L[:, :5]]),
        (UNEVEN, {"m": M}, "--mask a=m --mask b=m --mask-stride b=2", [M, M[:, ::2]]),
        (EVEN, {"attention_mask": M}, "--mask b=attention_mask", [None, M]),
        (EVEN, {"attention_mask": M}, "--no-mask", [None, None]),
        (MIXED, {"lengths": LENGTHS}, "", [L, None]),
    ],
)
def test_which_masks_apply_in_fuse(features, extra, flags, masks):
    check_fuse(features, extra, flags.split(), masks)


def test_a_mask_of_a_tensor_that_is_not_chosen_is_not_used():
    check_aggregate({"a": EVEN["a"]}, {"b": EVEN["b"], "b_attention_mask": M}, ["--features", "a"], [None])


def test_lengths_of_4d_features(everywhere):
    features, lengths = random_tensors(a=(2, 3, 4, 3), b=(2, 3, 7, 12)), np.array([[7, 1, 3], [2, 6, 4]])
    check_fuse(features, {"b_lengths": lengths}, everywhere, [None, np.arange(7) < lengths[..., None]])


@pytest.mark.parametrize(("extra", "real"), [({"attention_mask": M}, M), ({"lengths": LENGTHS}, L)])
def test_strides(extra, real, everywhere):
    scales = {name: EVEN["a"][:, ::stride] for name, stride in {"a": 1, "b": 2, "c": 4}.items()}
    masks = [real, real[:, ::2], real[:, ::4]]
    check_aggregate(scales, extra, ["--mask-stride", "b=2", "--mask-stride", "c=4", *everywhere], masks)
    check_aggregate(scales, extra, ["--mask-stride", "a=1", "--mask-stride", "c=4", "--mask-stride", 2], masks)


@pytest.mark.parametrize(
    ("command", "tensors", "flags", "words"),
    [
        ("aggregate", UNEVEN | {"attention_mask": M}, "", ["(5, 9)", "(5, 5)", "--mask-stride"]),
        ("aggregate", UNEVEN | {"attention_mask": M}, "--mask-stride b=3", ["(5, 9)", "(5, 5)"]),
        ("aggregate", UNEVEN | {"lengths": LENGTHS.clip(0, 5)}, "", ["lengths", "--mask-stride"]),
        ("aggregate", EVEN | {"attention_mask": M[:1]}, "", ["(1, 9)", "(5, 9)"]),
        ("aggregate", EVEN | {"attention_mask": M.T}, "", ["(9, 5)", "(5, 9)"]),
        ("aggregate", EVEN | {"attention_mask": np.where(M, 0, -1e4)}, "", ["additive", "--padding-mask"]),
        ("aggregate", EVEN | {"m": M - np.int8(1)}, "--mask m", ["additive", "--padding-mask"]),
        ("aggregate", EVEN | {"attention_mask": np.where(M, 1, np.nan)}, "", ["attention_mask", "NaN"]),
        ("aggregate", EVEN | {"lengths": [9, 9, 9, 10, 9]}, "", ["row 3", "10", "0 to 9"]),
        ("aggregate", EVEN | {"lengths": [9, -1, 9, 9, 9]}, "", ["row 1", "-1"]),
        ("aggregate", EVEN | {"lengths": LENGTHS / 2}, "", ["row 0", "whole number"]),
        ("aggregate", EVEN | {"lengths": LENGTHS[:4]}, "", ["lengths", "(4"]),
        ("aggregate", EVEN | {"mine": M}, "--mask mien", ["mien", "mine"]),
        ("aggregate", EVEN | {"m": M}, "--mask z=m", ["--mask", "z"]),
        ("aggregate", EVEN, "--mask-stride 2", ["--mask-stride", "no mask"]),
        ("aggregate", EVEN | {"attention_mask": M, "special_tokens_mask": N}, "", ["special_tokens_mask"]),
        # Named after a tensor that isn't chosen, or that it can't be for.
        ("aggregate", EVEN | {"a_key_padding_mask": M}, "--features b", ["a_key_padding_mask", "--padding-mask"]),
        ("aggregate", EVEN | {"text": np.ones((5, 4)), "text_attention_mask": M}, "", ["text_attention_mask"]),
        ("aggregate", EVEN | {"seq_lengths": LENGTHS}, "", ["--lengths seq_lengths"]),
        ("aggregate", UNEVEN | {"lengths": LENGTHS.clip(0, 5)}, "--features b", ["a has 9 steps", "--mask-stride"]),
        ("aggregate", EVEN | {"attention_mask": M}, "--mode sequence --keep attention_mask", ["writes its own"]),
        ("fuse", EVEN | {"attention_mask": M}, "", ["a, b", "--mask a=attention_mask"]),
        ("fuse", UNEVEN | {"attention_mask": M[:, :7]}, "", ["(5, 7)", "--mask-stride"]),
        ("fuse", UNEVEN | {"lengths": LENGTHS}, "", ["a, b", "--lengths a=lengths"]),
        # The shared tensor may well describe `a` again, so it can't be taken for b's by elimination.
        ("aggregate", UNEVEN | {"a_attention_mask": M, "lengths": LENGTHS.clip(0, 5)}, "", ["lengths", "--lengths"]),
        ("fuse", EVEN | {"a_attention_mask": L, "lengths": LENGTHS}, "", ["lengths", "--lengths"]),
        ("fuse", EVEN | {"attention_mask": L, "n": LENGTHS}, "--lengths a=n", ["attention_mask", "--mask"]),
    ],
)
def test_masks_that_cannot_be_used(command, tensors, flags, words):
    error = error_of(command, tensors, *flags.split(), *(["--hidden-dim", 8] if command == "fuse" else []))
    assert all(word in error for word in words), error


def test_the_automatic_masks_of_a_tensor_that_is_left_out_are_left_out_too():
    extra = {"b": EVEN["b"], "b_attention_mask": M, "b_lengths": LENGTHS}
    check_aggregate({"a": EVEN["a"]}, extra, ["--features", "a"], [None])


def test_a_feature_with_mask_in_its_name_is_still_a_feature():
    tensors = random_tensors(tokens=(4, 5, 16), mask_embedding=(4, 16))
    (line,) = run_on("fuse", tensors, "--hidden-dim", 8, "--json").lines
    assert [feature["name"] for feature in line["features"]] == ["mask_embedding", "tokens"]


@pytest.mark.parametrize("name", ["mask", "src_key_padding_mask", "is_pad", "a.mask", "padMask", "MASK", "mask2"])
@pytest.mark.parametrize("dtype", ["?", "f4"])
def test_a_mask_of_unknown_meaning_stops_the_run(name, dtype):
    for command, *flags in (["aggregate"], ["fuse", "--hidden-dim", 8]):
        error = error_of(command, EVEN | {name: M.astype(dtype)}, *flags)
        value = f"a={name}" if name.startswith("a.") else name
        assert all(word in error for word in (f"--mask {value}", f"--padding-mask {value}", "--no-mask")), error


@pytest.mark.parametrize("flags", ["--mask-stride 100", "--mask-stride 0", "--mask-stride a=x", "--empty-rows skip"])
def test_usage_errors(flags):
    assert flags.split()[0] in error_of("aggregate", EVEN | {"m": M}, *flags.split(), status=2)


@pytest.mark.parametrize("mode", [ALL_POOLINGS, "flatten", "sequence"])
def test_rows_with_no_real_step(mode, everywhere):
    real = M & (np.arange(5) != 3)[:, None]
    extra = {"b_attention_mask": real}
    error = error_of("aggregate", EVEN | extra, "--mode", mode, *everywhere)
    assert "row 3" in error and "in b" in error and "--empty-rows zero" in error
    flags = ["--empty-rows", "zero", "--normalize", *everywhere]
    check_aggregate(EVEN, extra, flags, [None, real], mode, normalize=True)


@pytest.mark.parametrize(
    ("shapes", "row"),
    [
        ([(5, 4, 3), (5, 7, 12), (5, 2, 5)], "row 3"),
        ([(5, 4, 3), (5, 12)], "row 3"),
        ([(5, 3), (5, 12), (5, 5)], "row 3"),
        ([(5, 2, 4, 3), (5, 2, 7, 12)], "row 3 (time 0)"),
    ],
)
def test_rows_with_no_real_key(shapes, row, everywhere):
    features = random_tensors(**dict(zip("abc", shapes, strict=False)))
    masks = [None, *(np.ones(shape[:-1], bool) for shape in shapes[1:])]
    for real in masks[1:]:
        real[3] = False
    masks[-1][1] = len(shapes) == 2  # one real key feature is enough
    extra = own(features, masks)
    error = error_of("fuse", features | extra, "--hidden-dim", 8, "--layout", "batch-first", *everywhere)
    assert row in error and "--empty-rows zero" in error
    for residual in (True, False):
        check_fuse(features, extra, ["--empty-rows", "zero", *everywhere], masks, residual)


def test_zero_rows():
    features, masks = {name: values[:0] for name, values in EVEN.items()}, [M[:0], L[:0]]
    extra = {"a_attention_mask": M[:0], "b_lengths": LENGTHS[:0]}
    check_aggregate(features, extra, [], masks)
    assert check_aggregate(features, extra, [], masks, "sequence")["attention_mask"].shape == (0, 9)
    check_fuse(features, extra, [], masks)


def pooled_again(*flags):
    call("aggregate", "out.safetensors", "--mode", ALL_POOLINGS, *flags)
    return load("out.aggregated.safetensors")["aggregated"]


@pytest.mark.parametrize(
    ("extra", "skip", "real"), [({"attention_mask": M}, 0, M), ({}, 2, np.tile(np.arange(9) >= 2, (5, 1)))]
)
def test_sequence_passes_its_padding_on(extra, skip, real, everywhere):
    output = output_of("aggregate", EVEN | extra, "--mode", "sequence", "--skip", skip, *everywhere)
    np.testing.assert_array_equal(output["attention_mask"], real, strict=True)
    assert_close(pooled_again(), reference.aggregate(EVEN.values(), ALL_POOLINGS, [real, real]))


def test_scales_of_different_lengths_but_the_same_real_steps_can_be_pooled(everywhere):
    short = LENGTHS.clip(0, 5)
    run_on("aggregate", UNEVEN | {"a_lengths": short, "b_lengths": short}, "--mode", "sequence", *everywhere)
    masks = [np.arange(steps) < short[:, None] for steps in (9, 5)]
    assert_close(pooled_again(), reference.aggregate(UNEVEN.values(), ALL_POOLINGS, masks))


@pytest.mark.parametrize(
    ("tensors", "real"),
    [(UNEVEN, None), (EVEN | own(EVEN, [M, N]), M | N), (UNEVEN | {"a_lengths": LENGTHS}, L | (np.arange(9) < 5))],
)
def test_pooling_a_sequence_of_uneven_scales_is_refused(tensors, real, everywhere):
    output = output_of("aggregate", tensors, "--mode", "sequence", *everywhere)
    assert recorded()["uneven_steps"]
    np.testing.assert_array_equal(output.get("attention_mask"), real)
    call("aggregate", "out.safetensors", "--mode", "sequence", "-o", "again.safetensors")
    for path in ("out.safetensors", "again.safetensors"):
        assert "--no-mask" in call("aggregate", path, "--mode", "average", status=1).err
    assert_close(pooled_again("--no-mask"), reference.aggregate([output["aggregated"]], ALL_POOLINGS))


@pytest.mark.parametrize("flags", [[], ["--attention", "--output-name", "tokens"]])
def test_fuse_passes_its_querys_padding_on(flags):
    tensors = UNEVEN | {"m": M, "lengths": LENGTHS.clip(0, 5)}
    output = output_of("fuse", tensors, "--hidden-dim", 8, "--mask", "a=m", "--lengths", "b=lengths", *flags)
    assert_close(pooled_again(), reference.aggregate([output[recorded()["result"]]], ALL_POOLINGS, [M]))


@pytest.mark.parametrize(
    ("name", "values", "flag"), [("lengths", LENGTHS, "--lengths"), ("attention_mask", M, "--mask")]
)
def test_a_keys_kept_mask_is_not_taken_for_the_results(name, values, flag):
    fused = output_of("fuse", EVEN | {name: values}, "--hidden-dim", 8, flag, f"b={name}", "--keep", name)["fused"]
    assert_close(pooled_again(), reference.aggregate([fused], ALL_POOLINGS))
