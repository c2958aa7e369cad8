"""A layout gives what the transposed file gives."""

import numpy as np
import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import (
    POOLINGS,
    assert_close,
    error_of,
    output_of,
    random_mask,
    random_tensors,
    random_weights,
    weights_flags,
)

ALL_POOLINGS = ",".join(mode for mode in POOLINGS if mode != "concat")
LAYOUTS = ["batch-first", "time-first", "channels-first", "channels-last"]


def stored(name, values, real, layout, grid=None):
    """A batch-first feature and its mask as `layout` stores them, with the steps arranged in `grid`."""
    if grid:
        values = values.reshape(len(values), *grid, values.shape[-1])
    mask = {} if real is None else {f"{name}_attention_mask": real.reshape(values.shape[:-1])}
    if layout == "channels-first":
        return {name: np.moveaxis(values, -1, 1)} | mask
    return {key: x.swapaxes(0, 1) if layout == "time-first" else x for key, x in ({name: values} | mask).items()}


@pytest.mark.parametrize(
    ("layout", "grid"),
    [
        ("time-first", None),
        ("channels-first", None),
        ("channels-first", (3, 4)),
        ("channels-first", (2, 3, 2)),
        ("channels-last", (3, 4)),
    ],
)
@pytest.mark.parametrize("masked", [False, True])
def test_layout(layout, grid, masked, everywhere):
    features = random_tensors(a=(5, 12, 6), b=(5, 12, 4))
    masks = [random_mask((5, 12), seed) if masked else None for seed in (0, 1)]
    tensors = stored("a", features["a"], masks[0], layout, grid) | stored("b", features["b"], masks[1], layout, grid)
    flags = ["--layout", layout, *everywhere]
    for mode in (ALL_POOLINGS, "flatten"):
        result = output_of("aggregate", tensors, "--mode", mode, *flags)["aggregated"]
        assert_close(result, reference.aggregate(features.values(), mode, masks))
    weights = random_weights([6, 4], 8)
    output = output_of("fuse", tensors, *weights_flags(weights, 2, features, "a"), "--attention", *flags)
    fused, attention = reference.fuse(list(features.values()), weights, 2, 0, masks)
    assert_close(output["fused"], fused)
    assert_close(output["attention"], attention)
    np.testing.assert_array_equal(output.get("attention_mask"), masks[0])


@settings(max_examples=15)
@given(
    rows=st.integers(1, 4),
    parts=st.lists(
        st.tuples(st.sampled_from(LAYOUTS), st.integers(1, 20), st.integers(1, 5), st.booleans()),
        min_size=1,
        max_size=3,
    ),
    command=st.sampled_from([f"aggregate --mode {ALL_POOLINGS}", "aggregate --mode sequence", "fuse --hidden-dim 8"]),
    dtype=st.sampled_from(["f2", "f4", "f8"]),
)
def test_any_mixture_of_layouts_gives_what_the_transposed_file_gives(rows, parts, command, dtype, everywhere):
    plain, laid_out, flags = {}, {}, []
    for seed, (layout, steps, units, masked) in enumerate(parts):
        name, values = f"x{seed}", random_tensors(seed, x=(rows, steps, units))["x"].astype(dtype)
        real = random_mask((rows, steps), seed) if masked else None
        plain |= stored(name, values, real, "batch-first")
        laid_out |= stored(name, values, real, layout)
        flags += ["--layout", f"{name}={layout}"]
    command, *options = command.split()
    expected, output = output_of(command, plain, *options), output_of(command, laid_out, *options, *flags, *everywhere)
    assert output.keys() == expected.keys()
    for name, values in output.items():
        assert_close(values, expected[name])


@pytest.mark.parametrize("layouts", [["time-first", "b=channels-first"], ["b=channels-first", "time-first"]])
def test_a_features_own_layout_wins(layouts):
    a, b = random_tensors(a=(3, 3, 3), b=(3, 3, 3)).values()
    tensors = stored("a", a, None, "time-first") | stored("b", b, None, "channels-first")
    output = output_of("aggregate", tensors, "--layout", layouts[0], "--layout", layouts[1])
    assert_close(output["aggregated"], reference.aggregate([a, b]))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["attention_mask", "lengths"])
def test_strides(layout, name, everywhere):
    values, lengths = random_tensors(x=(4, 11, 3))["x"], np.array([11, 1, 6, 7])
    real = np.arange(11) < lengths[:, None]
    tensors = stored("a", values, None, layout) | stored("b", values[:, ::3], None, layout)
    tensors[name] = lengths if name == "lengths" else real.T if layout == "time-first" else real
    flags = ["--mode", ALL_POOLINGS, "--layout", layout, "--mask-stride", "b=3", *everywhere]
    expected = reference.aggregate([values, values[:, ::3]], ALL_POOLINGS, [real, real[:, ::3]])
    assert_close(output_of("aggregate", tensors, *flags)["aggregated"], expected)


def test_time_first_4d_features(everywhere):
    features, weights = random_tensors(a=(2, 3, 4, 6), b=(2, 3, 5, 4), c=(2, 3, 3, 7)), random_weights([6, 4, 7], 8)
    lengths, long_mask = np.array([[5, 1, 2], [3, 4, 1]]), random_mask((2, 3, 6), 1)
    masks = [random_mask((2, 3, 4)), np.arange(5) < lengths[..., None], long_mask[..., ::2]]
    tensors = features | {"a_attention_mask": masks[0], "b_lengths": lengths, "c_attention_mask": long_mask}
    tensors = {name: values.swapaxes(0, 1) for name, values in tensors.items()}
    flags = ["--layout", "time-first", "--mask-stride", "c=2", *weights_flags(weights, 2, features, "a"), *everywhere]
    output = output_of("fuse", tensors, *flags)
    assert_close(output["fused"], reference.fuse(list(features.values()), weights, 2, 0, masks)[0])
    np.testing.assert_array_equal(output["attention_mask"], masks[0])


def test_a_vector_attends_over_a_cnn_map(everywhere):
    features, weights = random_tensors(a=(3, 5), b=(3, 20, 6)), random_weights([5, 6], 8)
    tensors = {"a": features["a"]} | stored("b", features["b"], None, "channels-first", (4, 5))
    output = output_of(
        "fuse", tensors, "--layout", "channels-first", *weights_flags(weights, 2, "ab", "a"), *everywhere
    )
    assert_close(output["fused"], reference.fuse(list(features.values()), weights, 2)[0])


@pytest.mark.parametrize("layout", ["time-first", "channels-first"])
def test_several_blocks_of_the_real_size(layout, place):
    values, real = random_tensors(x=(70, 300, 48))["x"], random_mask((70, 300))
    for mode in ("average,last,max", "sequence"):
        flags = ["--mode", mode, "--layout", layout, "--backend", place[0], "--device", place[1]]
        output = output_of("aggregate", stored("x", values, real, layout), *flags)
        assert_close(output["aggregated"], reference.aggregate([values], mode, [real]))


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_zero_rows(layout):
    tensors = stored("a", np.zeros((0, 4, 3), "f4"), np.zeros((0, 4), bool), layout)
    assert output_of("aggregate", tensors, "--layout", layout)["aggregated"].shape == (0, 3)
    assert output_of("fuse", tensors, "--layout", layout, "--hidden-dim", 8)["fused"].shape == (0, 4, 8)


@pytest.mark.parametrize("command", ["aggregate", "aggregate --mode none", "fuse --hidden-dim 8"])
@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (2, 3, 1, 1), (2, 3, 4, 5, 6)])
def test_more_than_three_axes_need_a_layout(command, shape):
    command, *flags = command.split()
    error = error_of(command, random_tensors(a=(2, 3, 4), b=(2, 4), maps=shape), *flags)
    assert "maps" in error and str(shape) in error and "--layout" in error


@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_aggregate_refuses_four_axes_with_time(layout):
    assert "channels-first" in error_of("aggregate", random_tensors(a=(2, 3, 4, 5)), "--layout", layout)


@pytest.mark.parametrize(("shape", "width"), [((2, 7, 7, 7), 7), ((2, 6, 4, 5), 6)])
def test_weights_confirm_four_axes_only_beyond_doubt(shape, width):
    flags = weights_flags(random_weights([width], 8), 2, "a", "a")
    assert "--layout" in error_of("fuse", random_tensors(a=shape), *flags)


def test_a_mask_is_stored_like_its_feature():
    tensors = random_tensors(a=(9, 5, 4)) | {"attention_mask": random_mask((5, 9))}
    error = error_of("aggregate", tensors, "--layout", "time-first")
    assert "(5, 9)" in error and "(9, 5)" in error


@pytest.mark.parametrize(("layout", "status", "word"), [("sideways", 2, "channels-last"), ("z=time-first", 1, "z")])
def test_unknown_layout_or_feature(layout, status, word):
    assert word in error_of("aggregate", random_tensors(a=(2, 3, 4)), "--layout", layout, status=status)
