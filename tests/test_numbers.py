"""Element types, rounding, overflow, NaN and the accuracy of long sums."""

from pathlib import Path

import numpy as np
import pytest
import reference
import safetensors.torch
import torch
from reference import (
    POOLINGS,
    assert_close,
    error_of,
    output_of,
    random_mask,
    random_tensors,
    random_weights,
    run_on,
    weights_flags,
)

ALL_POOLINGS = ",".join(POOLINGS)
SHORT = [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]
SCALES = random_tensors(a=(6, 5, 4), b=(6, 5, 3))


@pytest.fixture
def backend(place):
    return ["--backend", place[0], "--device", place[1]]


def every_value(dtype):
    half = 1 << (8 * dtype.itemsize - 1)
    return torch.arange(-half, half).to(torch.int16 if dtype.itemsize == 2 else torch.int8).view(dtype)


def copied(values, *flags):
    """One row of values through a mode that does no arithmetic."""
    run_on("aggregate", {"x": values[None]}, "--mode", "none", *flags)
    return safetensors.torch.load_file("out.safetensors")["aggregated"][0].clone()


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.signbit() | actual.isnan(), expected.signbit() | expected.isnan())


def with_value(value, step=4):
    tensors = {name: values.copy() for name, values in SCALES.items()}
    tensors["b"][4, step, 1] = value
    return tensors


@pytest.mark.parametrize("dtype", SHORT, ids=str)
def test_every_bit_pattern_is_read_as_torch_reads_it(dtype, backend):
    values = every_value(dtype)
    for some in (values, *values.chunk(2), values[values.float().isfinite()]):
        assert_identical(copied(some, "--allow-nonfinite", *backend), some.float())


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_output_is_rounded_as_torch_rounds_it(name, backend):
    dtype = getattr(torch, name)
    exact = every_value(dtype).double()
    exact = exact[exact.isfinite()].sort().values
    ties = ((exact[1:] + exact[:-1]) / 2).float()
    special = torch.tensor([torch.nan, torch.inf, -torch.inf])
    for values in (exact.float(), ties, ties.nextafter(2 * ties), ties.nextafter(0 * ties), special):
        assert_identical(copied(values, "--dtype", name, "--allow-nonfinite", *backend), values.to(dtype))


@pytest.mark.parametrize(
    "dtypes", [SHORT[:2], SHORT[2:], [torch.float32, torch.float64], [torch.float64, torch.bfloat16]], ids=str
)
def test_mixed_inputs_are_computed_in_float32_or_float64(dtypes, everywhere):
    tensors = {
        name: (torch.tensor(x).double() / 3).to(dtype) for (name, x), dtype in zip(SCALES.items(), dtypes, strict=True)
    }
    exact, real = [values.double().numpy() for values in tensors.values()], random_mask((6, 5))
    tensors["b_attention_mask"], weights = real, random_weights([4, 3], 16)
    dtype, tolerance = ("f8", 1e-13) if torch.float64 in dtypes else ("f4", 1e-5)
    pooled = output_of("aggregate", tensors, "--mode", ALL_POOLINGS, *everywhere)["aggregated"]
    output = output_of("fuse", tensors, *weights_flags(weights, 2, "ab", "a"), "--attention", *everywhere)
    fused, attention = reference.fuse(exact, weights, 2, 0, [None, real])
    assert pooled.dtype == output["fused"].dtype == dtype
    assert_close(pooled, reference.aggregate(exact, ALL_POOLINGS, [None, real]), tolerance)
    assert_close(output["fused"], fused, tolerance)
    assert_close(output["attention"], attention, tolerance)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_weights_of_other_types_leave_the_result_float32(dtype, backend):
    weights = {name: torch.tensor(values).to(dtype) for name, values in random_weights([4, 3], 16).items()}
    fused = output_of("fuse", SCALES, *weights_flags(weights, 2, "ab", "a"), *backend)["fused"]
    assert fused.dtype == "f4"
    assert_close(fused, reference.fuse([*SCALES.values()], {k: w.double().numpy() for k, w in weights.items()}, 2)[0])


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("stored", ["f4", "f8"])
def test_dtype_picks_the_outputs(name, stored, backend):
    tensors, weights = {key: values.astype(stored) for key, values in SCALES.items()}, random_weights([4, 3], 16)
    run_on("fuse", tensors, *weights_flags(weights, 2, "ab", "a"), "--attention", "--dtype", name, *backend)
    output, dtype = safetensors.torch.load_file("out.safetensors"), getattr(torch, name)
    for key, expected in zip(["fused", "attention"], reference.fuse([*SCALES.values()], weights, 2), strict=True):
        assert output[key].dtype == dtype
        assert_close(output[key].double().numpy(), expected, max(1e-5, torch.finfo(dtype).eps))


def test_short_inputs_are_summed_beyond_their_own_range(backend):
    output = output_of("aggregate", {"x": np.full((1, 4096, 1), 60000, "f2")}, "--mode", "sum,average", *backend)
    assert_close(output["aggregated"], np.array([[4096 * 60000, 60000]]))


@pytest.mark.parametrize(
    ("name", "stored", "limit"),
    [
        ("float16", "f4", 65520),
        ("float16", "f8", 65520),
        ("bfloat16", "f4", (2 - 2**-8) * 2.0**127),
        ("bfloat16", "f8", (2 - 2**-8) * 2.0**127),
        ("float32", "f8", (2 - 2**-24) * 2.0**127),
    ],
)
def test_overflow_starts_where_rounding_gives_infinity(name, stored, limit, backend):
    flags = ["--mode", "none", "--dtype", name, *backend]
    for sign in (1, -1):
        values = np.array([[0], [sign * limit]], stored)
        for allow in ([], ["--allow-nonfinite"]):
            error = error_of("aggregate", {"x": values}, *flags, *allow)
            assert f"overflows {name}" in error and "row 1" in error and "--dtype" in error
        below = np.nextafter(values, 0)
        if stored == "f8" and name != "float32":
            # Rounding by way of float32 carries it over the limit. That is an error too, and never a silent infinity.
            assert f"overflows {name}" in error_of("aggregate", {"x": below}, *flags)
            below = np.nextafter(values.astype("f4"), 0).astype("f8")
        result = output_of("aggregate", {"x": below}, *flags)["aggregated"]
        assert result[1, 0] == sign * torch.finfo(getattr(torch, name)).max


@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (np.inf, "infinity")])
@pytest.mark.parametrize(
    "command",
    [
        "aggregate",
        "aggregate --mode first,max",
        "aggregate --mode average --normalize",
        "aggregate --mode flatten --normalize-each",
        "aggregate --mode sequence --dtype bfloat16",
        "fuse --hidden-dim 8",
        "fuse --hidden-dim 8 --query b --no-norm",
    ],
)
def test_nonfinite_results_name_their_source_and_stay_in_their_row(command, value, word, everywhere):
    command, *flags = *command.split(), *everywhere
    error = error_of(command, with_value(value), *flags)
    assert f"b holds {word} in row 4" in error and "--allow-nonfinite" in error
    assert not Path("out.safetensors").exists()
    (clean,) = output_of(command, SCALES, *flags).values()
    (result,) = output_of(command, with_value(value), *flags, "--allow-nonfinite").values()
    assert not np.isfinite(result[4]).all()
    assert_close(np.delete(result, 4, 0), np.delete(clean, 4, 0))


def test_max_passes_nan_on_from_any_step(everywhere):
    for step in range(5):
        assert "b holds NaN" in error_of("aggregate", with_value(np.nan, step), "--mode", "max", *everywhere)


@pytest.mark.parametrize(("value", "flags"), [(np.nan, ""), (np.nan, "--mode sum --skip 1"), (-np.inf, "--mode max")])
def test_what_does_not_reach_the_result_is_no_error(value, flags, backend):
    output = output_of("aggregate", with_value(value, step=0), *flags.split(), *backend)
    assert np.isfinite(output["aggregated"]).all()


@pytest.mark.parametrize("flags", ["--mode last", "--mode average --skip 1"])
def test_a_nan_that_was_passed_over_is_not_blamed(flags):
    tensors = with_value(np.nan)
    tensors["a"][4, 0] = np.nan
    assert "b holds NaN" in error_of("aggregate", tensors, "--normalize", *flags.split())


def test_overflowing_arithmetic_is_an_error_that_float64_cures(everywhere):
    scales, flags = {"x": np.full((2, 30, 2), 3e38, "f4")}, ["--mode", "sum", *everywhere]
    error = error_of("aggregate", scales, *flags)
    assert "overflows float32" in error and "--dtype" in error
    output = output_of("aggregate", scales, *flags, "--dtype", "float64")
    assert_close(output["aggregated"], reference.aggregate(scales.values(), "sum"))


@pytest.mark.parametrize("culprit", "abcd")
def test_an_overflow_is_blamed_on_the_feature_with_the_largest_values(culprit):
    features = {name: np.ones((3, 4), "f4") for name in "abcd"}
    features[culprit][2, 1] = -1e30
    error = error_of("fuse", features, *weights_flags(random_weights([4] * 4, 16), 2, "abcd", "a"))
    assert f"in row 2 of {culprit}, where values reach 1e+30" in " ".join(error.split())


def test_an_overflowing_variance_never_gives_plausible_numbers(backend):
    features, weights = {name: values * 1e25 for name, values in SCALES.items()}, random_weights([4, 3], 16)
    flags = [*weights_flags(weights, 2, "ab", "a"), *backend]
    assert "--dtype float64" in error_of("fuse", features, *flags)
    fused = output_of("fuse", features, *flags, "--dtype", "float64")["fused"]
    assert_close(fused, reference.fuse(list(features.values()), weights, 2)[0])


@pytest.mark.parametrize("size", [1e-36, 1e30])
@pytest.mark.parametrize("mode", ["last", "flatten"])
def test_normalizing_values_whose_squares_are_out_of_range(size, mode, everywhere):
    scales = {name: values * size for name, values in SCALES.items()}
    output = output_of("aggregate", scales, "--mode", mode, "--normalize", *everywhere)
    assert_close(output["aggregated"], reference.aggregate(scales.values(), mode, normalize=True))


@pytest.mark.parametrize("layout", ["batch-first", "channels-first"])
@pytest.mark.parametrize("masked", [False, True])
def test_long_sums_stay_accurate(layout, masked, backend):
    values = np.stack([np.full(1_000_000, 0.1, "f4"), random_tensors(x=1_000_000)["x"] + 1000], 1)[None]
    real, mode = random_mask(values.shape[:2]) if masked else None, "sum,average,weighted-mean,sqrt-mean"
    tensors = {"x": values if layout == "batch-first" else values.swapaxes(1, 2)}
    tensors |= {"attention_mask": real} if masked else {}
    output = output_of("aggregate", tensors, "--mode", mode, "--layout", layout, *backend)
    np.testing.assert_allclose(output["aggregated"], reference.aggregate([values], mode, [real]), 3e-6)


def test_the_norm_of_a_long_row_stays_accurate(backend):
    scales = {"x": random_tensors(x=(1, 1_000_000, 2))["x"] + 10}
    output = output_of("aggregate", scales, "--mode", "flatten", "--normalize", *backend)
    np.testing.assert_allclose(
        output["aggregated"], reference.aggregate(scales.values(), "flatten", normalize=True), 3e-6
    )


def test_attention_over_many_keys_stays_accurate(backend):
    features, weights = random_tensors(a=(1, 2, 4), b=(1, 500_000, 3)), random_weights([4, 3], 8)
    features["b"][:, 1000:] = 0.1  # equal terms round the same way every time
    fused = output_of("fuse", features, *weights_flags(weights, 2, "ab", "a"), *backend)["fused"]
    assert_close(fused, reference.fuse(list(features.values()), weights, 2)[0])


@pytest.mark.parametrize(("units", "is_offered"), [(slice(None), True), (slice(1), False)])
def test_nan_is_called_padding_only_if_it_fills_a_step(units, is_offered):
    x = np.ones((2, 3, 4), "f4")
    x[1, 1, units] = np.nan
    said = error_of("aggregate", {"x": x, "attention_mask": np.ones((2, 3), bool)}, "--mode", "sum")
    assert ("--pad-value nan" in said) == is_offered
    assert "mask counts that step as real" in said
