"""Which tensors become features, in which order, and which are copied through."""

import numpy as np
import pytest
import reference
import safetensors.torch
import torch
from conftest import call
from reference import assert_close, error_of, load, output_of, random_tensors, random_weights, run_on, save

SCALES = random_tensors(scale_10=(3, 4, 2), scale_2=(3, 4, 3), scale_1=(3, 4, 5), other=(3, 4, 6))
EXTRAS = random_tensors(pooled=(3, 7), weight=3) | {"ids": np.arange(12).reshape(3, 4)}


def chosen(command, tensors, *flags):
    (line,) = run_on(command, tensors, "--json", *flags).lines
    return [feature["name"] for feature in line["features"]]


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        ("", "other scale_1 scale_2 scale_10"),
        ("--features scale_10,other", "scale_10 other"),
        ("--features scale_2 --features scale_1,other", "scale_2 scale_1 other"),
        ("--features scale_*", "scale_1 scale_2 scale_10"),
        ("--features scale_?,other", "scale_1 scale_2 other"),
        ("--features scale_10,scale_*", "scale_10 scale_1 scale_2"),
        ("--keep other", "scale_1 scale_2 scale_10"),
        ("--keep scale_*", "other"),
        ("--keep other --features other", "other"),
    ],
)
def test_order(flags, names):
    assert chosen("aggregate", SCALES | EXTRAS, *flags.split()) == names.split()
    assert_close(load("out.safetensors")["aggregated"], reference.aggregate([SCALES[name] for name in names.split()]))


@pytest.mark.parametrize("name", ["a,b", "a*", "[ab]", "a=b", "a b", "é/层"])
def test_an_exact_name_wins(name):
    tensors = random_tensors(**dict.fromkeys(["a", "b", name], (2, 3, 4)))
    assert chosen("aggregate", tensors, "--features", name, "--layout", f"{name}=batch-first") == [name]


def test_defaults_have_a_rank_that_fits():
    tensors = {"a": SCALES["other"], "attention_mask": np.ones((3, 4), "f4")} | EXTRAS
    assert chosen("aggregate", tensors) == ["a"]
    assert chosen("aggregate", tensors, "--mode", "none") == ["pooled"]
    assert chosen("fuse", tensors, "--hidden-dim", 8) == ["a", "pooled"]


def test_a_mask_word_alone_does_not_make_a_mask():
    tensors = random_tensors(mask_decoder=(3, 4, 5), pad_states=(3, 4, 6))
    assert chosen("aggregate", tensors) == list(tensors)


@pytest.mark.parametrize(("name", "shape"), [("attn_mask", (3, 4, 4)), ("mask", (3, 4, 6))], ids=["square", "expanded"])
def test_a_mask_with_a_third_axis_is_not_pooled_as_a_scale(name, shape):
    tensors = {"a": SCALES["other"], name: np.ones(shape, "f4")}
    error = error_of("aggregate", tensors)
    assert f"{name} {shape} may mark padding" in error and "save a mask of (3, 4)" in error
    assert chosen("aggregate", tensors, "--no-mask") == ["a"]


def test_the_report_lists_what_was_used_and_left_out():
    used, _, left_out = run_on("aggregate", SCALES | EXTRAS, "--features", "scale_2,other").out.partition("left out")
    assert used.index("scale_2") < used.index("other") and "scale_1" not in used
    assert all(name in left_out for name in ["scale_1", "scale_10", *EXTRAS])


@pytest.mark.parametrize("name", ["last_hidden_state", "pooler_output", "logits"])
def test_a_models_whole_output_needs_features(name):
    tensors = random_tensors(**{name: (2, 3, 4), "hidden_states.0": (2, 3, 4)})
    assert "--features" in error_of("aggregate", tensors)
    assert "--features" in error_of("fuse", tensors, "--hidden-dim", 8)
    assert chosen("aggregate", tensors, "--features", name) == [name]
    assert chosen("aggregate", tensors, "--keep", "hidden_states.0") == [name]


def test_pooler_output_is_no_candidate_for_pooling():
    tensors = random_tensors(last_hidden_state=(2, 3, 4), pooler_output=(2, 4))
    assert chosen("aggregate", tensors) == ["last_hidden_state"]


def test_a_result_offers_only_its_result():
    run_on("fuse", SCALES, "--hidden-dim", 8, "--attention", "--keep", "other", "--output-name", "tokens")
    for command in ("aggregate", "fuse --hidden-dim 8"):
        (line,) = call(*command.split(), "out.safetensors", "--json").lines
        assert [feature["name"] for feature in line["features"]] == ["tokens"]


def test_weights_give_the_order_that_they_record():
    expected = output_of(
        "fuse", SCALES, "--features", "scale_2,other", "--hidden-dim", 8, "--save-weights", "w.safetensors"
    )
    assert chosen("fuse", SCALES, "--weights", "w.safetensors") == ["scale_2", "other"]
    assert_close(load("out.safetensors")["fused"], expected["fused"])
    renamed = {"y": SCALES["scale_2"], "x": SCALES["other"]}
    assert "--features" in error_of("fuse", renamed, "--weights", "w.safetensors")
    assert_close(
        output_of("fuse", renamed, "--weights", "w.safetensors", "--features", "y,x")["fused"], expected["fused"]
    )


def test_a_recorded_name_in_another_position_is_refused():
    tensors = random_tensors(a=(2, 4), b=(2, 4), c=(2, 4))
    run_on("fuse", tensors, "--features", "a,b", "--hidden-dim", 8, "--save-weights", "w.safetensors")
    for names in ("b,a", "c,a"):
        assert "position" in error_of("fuse", tensors, "--weights", "w.safetensors", "--features", names)


def test_widths_give_the_order_only_if_they_admit_one():
    flags = ["--weights", "w.safetensors", "--heads", 2, "--query", "a"]
    features, weights = random_tensors(c=(2, 6), a=(2, 4), b=(2, 5)), random_weights([6, 4, 5], 8)
    save("w.safetensors", weights)
    assert_close(
        output_of("fuse", features, *flags)["fused"], reference.fuse(list(features.values()), weights, 2, 1)[0]
    )
    assert "--features" in error_of("fuse", features | random_tensors(d=(2, 5)), *flags)
    save("w.safetensors", random_weights([4, 4], 8))
    assert "--features" in error_of("fuse", random_tensors(a=(2, 4), b=(2, 4)), *flags)


@pytest.mark.parametrize("command", ["aggregate", "fuse --hidden-dim 8"])
def test_kept_tensors_keep_their_bits(command, everywhere):
    kept = {
        "ids": torch.tensor([2**62 + 1, -1, 0]),
        "flags": torch.eye(3, dtype=torch.bool),
        "scores": torch.tensor([[0.1, torch.nan], [-0.0, torch.inf], [3, 4]], dtype=torch.bfloat16),
        "exact": torch.full((3, 2, 2, 2), 1 / 3, dtype=torch.float64),
    }
    command, *flags = command.split()
    run_on(command, SCALES | kept, *flags, "--keep", ",".join(kept), "--dtype", "float16", *everywhere)
    output = safetensors.torch.load_file("out.safetensors")
    assert len(output) == len(kept) + 1
    for name, values in kept.items():
        assert output[name].dtype == values.dtype
        assert torch.equal(output[name].view(torch.uint8), values.view(torch.uint8))


def test_a_kept_mask_is_still_applied():
    lengths = np.array([1, 4, 2])
    output = output_of("aggregate", {"a": SCALES["other"], "lengths": lengths}, "--keep", "lengths")
    assert_close(output["aggregated"], SCALES["other"][range(3), lengths - 1])
    np.testing.assert_array_equal(output["lengths"], lengths)


@pytest.mark.parametrize(
    ("tensors", "flags", "words"),
    [
        (SCALES, "--features scale_3", ["scale_3", "scale_10"]),
        (SCALES, "--features layer_*", ["layer_*", "scale_10"]),
        (SCALES, "--features other,other", ["other", "twice"]),
        (SCALES | EXTRAS, "--features ids", ["ids", "I64"]),
        (SCALES | EXTRAS, "--features weight", ["weight", "axes"]),
        (SCALES, "--keep labels", ["--keep", "labels"]),
        (SCALES | {"labels": np.arange(4)}, "--keep labels", ["3 rows", "labels"]),
        (SCALES | {"epoch": np.array(3)}, "--keep epoch", ["3 rows", "epoch"]),
        (SCALES | EXTRAS, "--keep ids --output-name ids", ["ids", "--output-name"]),
        ({"ids": EXTRAS["ids"]}, "", ["ids", "floating-point"]),
        ({}, "", ["no tensor"]),
    ],
)
def test_choices_that_cannot_work(tensors, flags, words):
    error = error_of("aggregate", tensors, *flags.split())
    assert all(word in error for word in words), error
