"""Concat and MLP fusion, and blocks that are a user's own."""

import math
import os

import numpy as np
import pytest
import reference
import torch
from reference import assert_close, load, output_of, random_mask, random_tensors, random_weights, recorded, save
from table_reference import put, refusal, report, result, run

import fusecli
from fusecli.backends import activations

ACTIVATIONS = {
    "gelu": lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2,
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * np.exp(-np.logaddexp(0, -x)),
    "tanh": np.tanh,
}
FEATURES = random_tensors(a=(5, 7, 3), b=(5, 7, 4))
A, B = FEATURES.values()


def block(fusion, numbers=(0, 3)):
    """For widths 3 and 4, with a hidden width of 8."""
    weights = {name: values for name, values in random_weights([3, 4], 8).items() if name.startswith("projections")}
    for number, (outputs, inputs) in zip(numbers if fusion == "mlp" else (), [(10, 16), (6, 10)], strict=False):
        layer = random_tensors(number, weight=(outputs, inputs), bias=outputs)
        weights |= {f"mlp.layers.{number}.{name}": values / 2 for name, values in layer.items()}
    return weights


def token_fusion(features, weights, activation="gelu", real=True):
    def linear(x, layer):
        return x @ weights[f"{layer}.weight"].T.astype("f8") + weights[f"{layer}.bias"]

    fused = np.concatenate([linear(x, f"projections.{i}") for i, x in enumerate(features)], -1)
    for number in sorted({int(name.split(".")[2]) for name in weights if name.startswith("mlp.")}):
        fused = ACTIVATIONS[activation](linear(fused, f"mlp.layers.{number}"))
    return np.where(np.asarray(real)[..., None], fused, 0)


def fused(tensors, weights, *flags):
    return output_of("fuse", tensors, "--weights", save("block.safetensors", weights), *flags)


def with_padding(tensors):
    """Each feature has its own, and holds NaN there."""
    masks = {name: random_mask(x.shape[:-1], seed) for seed, (name, x) in enumerate(tensors.items())}
    spoiled = {name: np.where(masks[name][..., None], x, np.nan) for name, x in tensors.items()}
    return spoiled | {f"{name}_attention_mask": real for name, real in masks.items()}, list(masks.values())


# The command line


@pytest.mark.parametrize("fusion", ["concat", "mlp"])
@pytest.mark.parametrize("axes", [(9,), (5, 7), (3, 2, 4)], ids=["vectors", "tokens", "frames"])
def test_values(everywhere, fusion, axes):
    tensors, weights = random_tensors(a=(*axes, 3), b=(*axes, 4)), block(fusion)
    found = fused(
        tensors, weights, *["--activation", "gelu"] * (fusion == "mlp"), "--layout", "batch-first", *everywhere
    )
    assert_close(found["fused"], token_fusion(tensors.values(), weights))
    assert recorded()["options"]["fusion"] == fusion


def test_a_token_is_real_if_it_is_in_every_feature(everywhere):
    tensors, masks = with_padding(FEATURES)
    found = fused(tensors, block("mlp"), "--activation", "tanh", *everywhere)
    np.testing.assert_array_equal(found["attention_mask"], masks[0] & masks[1])
    assert_close(found["fused"], token_fusion([A, B], block("mlp"), "tanh", masks[0] & masks[1]))


def test_packed_rows_stay_packed(everywhere):
    offsets = np.array([0, 1, 20, 35])
    tensors = {"a": A.reshape(35, 3), "b": B.reshape(35, 4), "offsets": offsets}
    found = fused(tensors, block("concat"), *everywhere)
    assert_close(found["fused"], token_fusion([A, B], block("concat")).reshape(35, 16))
    np.testing.assert_array_equal(found["offsets"], offsets)


def test_rows_joined_by_id_and_masked_where_one_is_absent(everywhere):
    inputs = put("a.npz", a=A, id=np.arange(5)), put("b.npz", b=B[[4, 0, 2]], id=np.array([4, 0, 2]))
    found = result("fuse --join --on id --missing mask --weights", save("w", block("concat")), *inputs, *everywhere)
    assert_close(found["fused"], token_fusion([A, B], block("concat"), real=np.arange(5)[:, None] % 2 == 0))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_each_activation_is_as_accurate_as_its_type(place, activation, dtype):
    x = np.concatenate([np.linspace(-12, 12, 2001), [-1e30, -1e4, -100, 1e-30, 100, 1e4, 1e30]]).astype(dtype)[:, None]
    layers = ("projections.0", "mlp.layers.0")
    weights = {f"{layer}.weight": np.ones((1, 1), dtype) for layer in layers}
    weights |= {f"{layer}.bias": np.zeros(1, dtype) for layer in layers}
    found = fused({"x": x}, weights, "--activation", activation, "--backend", place[0], "--device", place[1])["fused"]
    assert found.dtype == dtype
    assert_close(found, ACTIVATIONS[activation](x.astype("f8")), 8 * np.finfo(dtype).eps)


def test_gelu_is_right_across_its_pieces(monkeypatch):
    monkeypatch.setattr(activations, "_CACHED_ELEMENTS", 17)
    assert_close(fused(FEATURES, block("mlp"), "--activation", "gelu")["fused"], token_fusion([A, B], block("mlp")))


@pytest.mark.parametrize("fusion", ["concat", "mlp"])
def test_new_weights_are_those_that_are_saved(fusion):
    flags = ["--fusion", fusion, "--hidden-dim", 6, "--save-weights", "w.safetensors"]
    found = output_of("fuse", FEATURES, *flags)["fused"]
    assert found.shape == (5, 7, {"concat": 12, "mlp": 6}[fusion])
    assert_close(found, token_fusion([A, B], load("w.safetensors")))


def test_imported_weights_record_their_activation():
    put("in.npz", **FEATURES), save("block", block("mlp"))
    assert "--activation" in refusal("import-weights block --features a,b -o w.safetensors")
    assert report("import-weights block --features a,b --activation silu -o w.safetensors")["fusion"] == "mlp"
    assert_close(result("fuse in.npz --weights w.safetensors")["fused"], token_fusion([A, B], block("mlp"), "silu"))
    assert "contradicts the silu" in refusal("fuse in.npz --weights w.safetensors --activation relu")


@pytest.mark.parametrize(
    ("weights", "flags", "note"),
    [
        (
            block("concat"),
            "--heads 2 --query b --activation relu",
            "--query, --heads, --activation: concat fusion has no",
        ),
        (random_weights([3, 4], 8), "--heads 2 --query b --activation relu", "--activation: attention fusion has no"),
    ],
)
def test_settings_of_another_fusion_are_pointed_out(weights, flags, note):
    assert note in run(f"fuse {put('in.npz', **FEATURES)} --weights {save('w', weights)} {flags}").out


@pytest.mark.parametrize(
    ("tensors", "weights", "flags", "status", "message"),
    [
        ({"a": A, "b": B[:, :6]}, block("concat"), "", 1, "token by token"),
        ({"a": A, "b": B[:, 0]}, block("concat"), "", 1, "token by token"),
        (
            {"a": A[0], "a_offsets": np.array([0, 3, 7]), "b": B[0], "b_offsets": np.array([0, 4, 7])},
            block("concat"),
            "",
            1,
            "row 0 has 3 in a and 4 in b",
        ),
        (FEATURES, block("mlp"), "", 1, "--activation"),
        (FEATURES, block("mlp"), "--fusion concat", 1, "mlp.layers.0"),
        (FEATURES, block("concat"), "--fusion mlp --activation gelu", 1, "lacks mlp.layers.0"),
        (FEATURES, block("concat"), "--fusion attention", 1, "lacks attention.in_proj_weight"),
        (FEATURES, block("mlp") | {"mlp.layers.3.weight": A[0]}, "--activation gelu", 1, "mlp.layers.3.weight is"),
        (FEATURES, block("concat"), "--attention", 1, "no attention"),
        (FEATURES, block("concat"), "--fusion concat,mlp", 2, "only fit"),
        (FEATURES, block("concat"), "--rename proj", 2, "OLD=NEW"),
        (FEATURES, block("concat"), "--rename cross.=attention.", 1, "finds no cross."),
        (FEATURES, block("concat"), "--rename projections.1=projections.0", 1, "one name"),
    ],
)
def test_errors(tensors, weights, flags, status, message):
    assert message in refusal(f"fuse {put('in.npz', **tensors)} --weights {save('w', weights)} {flags}", status=status)
    assert sorted(os.listdir()) == ["in.npz", "w"]


# A user's own block, and checkpoints with several

ATTENTION = random_weights([3, 4], 8)
POST_NORM = {f"post_norm.{name}": values for name, values in random_tensors(weight=8, bias=8).items()}
SETTINGS = ["--heads", 2, "--query", "a"]


def post_normed(features, masks=None, weights=ATTENTION):
    x = reference.fuse(features, weights, 2, masks=masks)[0]
    x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    x = x * POST_NORM["post_norm.weight"] + POST_NORM["post_norm.bias"]
    return x if masks is None else x * masks[0][..., None]


def under(prefix, weights):
    return {prefix + name: values for name, values in weights.items()}


def test_post_norm_acts_on_the_real_tokens_of_the_result(everywhere):
    tensors, masks = with_padding(FEATURES)
    assert_close(fused(tensors, ATTENTION | POST_NORM, *SETTINGS, *everywhere)["fused"], post_normed([A, B], masks))


@pytest.mark.parametrize("shapes", [[(40, 3), (40, 4)], [(40, 3), (40, 30, 4)], [(4, 50, 3), (4, 2, 4)], [(4, 5, 3)]])
def test_post_norm_survives_the_shortcuts(shapes):
    tensors = random_tensors(**dict(zip("ab", shapes, strict=False)))
    weights = random_weights([shape[-1] for shape in shapes], 8)
    assert_close(
        fused(tensors, weights | POST_NORM, *SETTINGS)["fused"], post_normed([*tensors.values()], None, weights)
    )


def test_a_block_with_its_own_names_loads_once_they_are_mapped():
    names = {"attention.": "cross_attention.", "projections.": "embed.", "post_norm.": "norm.", "norms.": "pre_norm."}
    own = {
        f"model.{new}{name.removeprefix(old)}": x
        for name, x in (ATTENTION | POST_NORM).items()
        for old, new in names.items()
        if name.startswith(old)
    }
    renames = [word for old, new in names.items() for word in ("--rename", f"{new}={old}")]
    assert "--rename OLD=NEW" in refusal("fuse", put("in.npz", **FEATURES), "--weights", save("own", own), *SETTINGS)
    assert_close(fused(FEATURES, own, *renames, *SETTINGS)["fused"], post_normed([A, B]))
    assert "post-norm" in run("import-weights own --features a,b -o w.safetensors", *renames, *SETTINGS).out
    np.testing.assert_equal(load("w.safetensors"), ATTENTION | POST_NORM)


@pytest.mark.parametrize("fusion", ["attention", "concat", "mlp"])
def test_the_deployed_weights_of_a_checkpoint_win_over_its_raw_ones(fusion):
    deployed = ATTENTION if fusion == "attention" else block(fusion)
    raw = {name: 2 * values for name, values in deployed.items()}
    stage, others = "encoding_pipeline.fusion_stages.0.", {"decoder.projections.0.weight": A[0]}
    parts = {
        "raw_policy_state_dict": under(stage, raw),
        "state_dict": under("policy.", under(stage, deployed) | others),
    }
    torch.save(
        {key: {name: torch.from_numpy(x) for name, x in part.items()} for key, part in parts.items()}, "last.ckpt"
    )
    command = "import-weights last.ckpt --features a,b --activation gelu -o w.safetensors --force"
    for flags, expected in (([], deployed), (["--prefix", f"raw_policy_state_dict.{stage}"], raw)):
        run(command, *SETTINGS, *flags)
        np.testing.assert_equal(load("w.safetensors"), expected)


@pytest.mark.parametrize(
    ("prefixes", "ends"),
    [
        (["left.fusion.", "right.fusion."], ["left.fusion", "right.fusion"]),
        (["net.stages.0.", "net.stages.1."], ["stages.0", "stages.1"]),
        (["fusion.", "ema.fusion."], ["fusion.", "ema.fusion"]),
    ],
)
def test_each_prefix_that_the_hint_offers_picks_its_own_block(prefixes, ends):
    blocks = [random_weights([3, 4], 8, seed=seed) for seed in range(2)]
    both = under(prefixes[0], blocks[0]) | under(prefixes[1], blocks[1])
    hint = refusal("fuse", put("in.npz", **FEATURES), "--weights", save("both", both), *SETTINGS)
    for end, weights in zip(ends, blocks, strict=True):
        assert f"--prefix {end} " in hint
        assert_close(fused(FEATURES, both, "--prefix", end, *SETTINGS)["fused"], reference.fuse([A, B], weights, 2)[0])


# Python


def module_of(fusion, **options):
    if fusion == "concat":
        return fusecli.ConcatFusion(["a", "b"], "fused", 8)
    return fusecli.MLPFusion(["a", "b"], "fused", 8, [10, 6], **options).eval()


def as_torch(arrays):
    return {name: torch.from_numpy(values) for name, values in arrays.items()}


@pytest.mark.parametrize(
    ("fusion", "numbers", "options"),
    [
        ("concat", (), {}),
        ("mlp", (0, 2), {"dropout": 0}),
        *(("mlp", (0, 3), {"activation_name": name}) for name in ACTIVATIONS),
    ],
)
def test_a_module_gives_the_values_of_the_definition_and_of_its_saved_file(fusion, numbers, options):
    module, weights = module_of(fusion, **options), block(fusion, numbers)
    module.load_state_dict(as_torch(weights), strict=True)
    tensors, masks = with_padding(FEATURES)
    expected = token_fusion([A, B], weights, options.get("activation_name", "gelu"), masks[0] & masks[1])
    module.save("w.safetensors")
    for one in (module, type(module).load("w.safetensors")):
        assert_close(one(as_torch(tensors), masks).detach().numpy(), expected)
        assert one.get_output_specification().dimension == expected.shape[1:] and set(one.state_dict()) == set(weights)
    assert_close(output_of("fuse", tensors, "--weights", "w.safetensors")["fused"], expected)


def test_parameters_are_in_the_order_that_a_saved_optimizer_of_versatil_expects():
    assert [name.split(".")[0] for name, _ in module_of("mlp").named_parameters()] == ["mlp"] * 4 + ["projections"] * 4


def test_padding_does_not_reach_the_gradients():
    module, (tensors, masks) = module_of("mlp").train(), with_padding(FEATURES)
    module(as_torch(tensors), masks).sum().backward()
    assert all(one.grad.isfinite().all() and one.grad.any() for one in module.parameters())


def test_post_norm_in_python():
    module = fusecli.AttentionFusion(["a", "b"], "fused", 8, number_of_heads=2, use_post_norm=True)
    module.load_state_dict(as_torch(ATTENTION | POST_NORM))
    module.save("w.safetensors")
    found = fusecli.AttentionFusion.load("w.safetensors")(as_torch(FEATURES))
    assert_close(found.detach().numpy(), post_normed([A, B]))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: fusecli.AttentionFusion(["a"], "f", 8, number_of_heads=3), "number_of_heads can be 1, 2, 4, 8"),
        (lambda: fusecli.AttentionFusion(["a"], "f", 8, input_feature_query="z"), "input_feature_query names z"),
        (lambda: fusecli.ConcatFusion(["a"], "f", 0), "hidden_dimension can't be 0"),
        (lambda: fusecli.MLPFusion(["a"], "f", 8, []), "mlp_hidden_dims"),
        (lambda: fusecli.MLPFusion(["a"], "f", 8, [4, 0]), "mlp_hidden_dims"),
        (lambda: module_of("mlp", activation_name="mish"), "activation_name can't be 'mish'"),
        (lambda: module_of("concat")(as_torch({"a": A, "b": B[:, :2]})), "token by token"),
        (lambda: module_of("concat")(as_torch({"a": A, "b": B[:2]})), "batch sizes differ"),
        (lambda: module_of("concat")(as_torch({"a": A, "b": B[None]})), "must be all 4-D"),
        (lambda: module_of("concat")(as_torch(FEATURES), {"a": np.ones((5, 2))}), "the mask of a"),
        (lambda: module_of("concat")(as_torch(FEATURES), empty_rows="skip"), "empty_rows"),
        (
            lambda: fusecli.AttentionFusion(["a", "b"], "f", 8)(as_torch(FEATURES), {"b": B[..., 0] > 9}),
            'empty_rows="zero"',
        ),
        (lambda: fusecli.MLPFusion.load(save("w", {"x": A})), "no fusion weights"),
    ],
)
def test_errors_in_python_name_arguments_and_no_flags(attempt, message):
    with pytest.raises(fusecli.FusecliError) as raised:
        attempt()
    assert message in str(raised.value) and "--" not in str(raised.value)


# fit


def trained(fusion, tensors):
    put("train.npz", **tensors, y=np.arange(len(tensors["a"])) / 2)
    run(f"fit train.npz --target y --layout batch-first --fusion {fusion} --hidden-dim 8 --epochs 1 -o w.safetensors")
    return load("w.safetensors")


UNEVEN = {"tokens": [(6, 9, 3), (6, 2, 4)], "mixed": [(6, 3), (6, 5, 4)], "frames": [(6, 2, 3, 3), (6, 2, 5, 4)]}


def uneven(form):
    """Features with other tokens each, and the means of the real ones."""
    features = random_tensors(**dict(zip("ab", UNEVEN[form], strict=True)))
    tensors, masks = with_padding({name: x for name, x in features.items() if x.ndim > 2})
    means = [x if x.ndim == 2 else np.nanmean(tensors[name].astype("f8"), -2) for name, x in features.items()]
    return features | tensors, means, [None] * (2 - len(masks)) + masks


@pytest.mark.parametrize(("fusion", "form"), [("concat", "tokens"), ("mlp", "mixed"), ("mlp", "frames")])
def test_weights_from_fit_fuse_each_features_mean(everywhere, fusion, form):
    tensors, means, _ = uneven(form)
    weights = trained(fusion, tensors)
    expected, found = token_fusion(means, weights), result("fuse train.npz --weights w.safetensors", *everywhere)
    assert expected.shape[-1] == {"concat": 16, "mlp": 8}[fusion]
    assert_close(found["fused"], expected)
    pooled = expected.reshape(6, -1, expected.shape[-1]).mean(1)
    assert_close(found["prediction"], pooled @ weights["head.weight"][0] + weights["head.bias"])


@pytest.mark.parametrize("form", UNEVEN)
def test_they_do_so_in_python_too_and_once_saved_again(form):
    tensors, means, masks = uneven(form)
    expected = token_fusion(means, trained("mlp", tensors))
    module = fusecli.MLPFusion.load("w.safetensors")
    assert_close(module(as_torch(tensors), masks).detach().numpy(), expected)
    module.save("again.safetensors")
    assert_close(result("fuse train.npz --layout batch-first --weights again.safetensors")["fused"], expected)
    with pytest.raises(fusecli.FusecliError, match="row 0 has no real token in b"):
        module(as_torch(tensors), [None, masks[1] & False])
