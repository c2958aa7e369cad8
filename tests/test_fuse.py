"""The ranks and options of `fuse`."""

import numpy as np
import pytest
import reference
import torch
from conftest import call
from reference import (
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

SHAPES = {
    "2-D": [(5, 6), (5, 20), (5, 3)],
    "2-D pair": [(5, 6), (5, 20)],
    "3-D": [(5, 4, 6), (5, 7, 20), (5, 2, 3)],
    "3-D pair": [(3, 11, 20), (3, 19, 6)],
    "4-D": [(2, 3, 4, 6), (2, 3, 5, 20), (2, 3, 1, 3)],
    "mixed": [(5, 6), (5, 20), (5, 7, 3)],
    "one key token": [(5, 4, 6), (5, 20)],
    "one 2-D": [(5, 6)],
    "one 3-D": [(5, 4, 20)],
    "one 4-D": [(2, 3, 4, 6)],
    "zero rows": [(0, 4, 6), (0, 7, 20)],
    "zero 4-D rows": [(0, 3, 4, 6), (0, 3, 7, 20)],
}


def features_of(shapes):
    return random_tensors(**dict(zip("abc", shapes, strict=False)))


def check(shapes, *flags, query=0, heads=4, hidden=16, norm=True, residual=True):
    features, weights = features_of(shapes), random_weights([shape[-1] for shape in shapes], hidden, norm)
    flags += (*weights_flags(weights, heads, features, "abc"[query]), *([] if residual else ["--no-residual"]))
    fused, attention = reference.fuse(list(features.values()), weights, heads, query, residual=residual)
    output = output_of("fuse", features, *flags)
    assert_close(output.pop("fused"), fused)
    if "--attention" in flags:
        assert_close(output.pop("attention"), attention)
    assert not output


@pytest.mark.parametrize("norm", [True, False])
def test_the_reference_agrees_with_torch(norm):
    features, weights = list(features_of(SHAPES["3-D"]).values()), random_weights([6, 20, 3], 16, norm)
    masks = [random_mask((5, 4)), None, random_mask((5, 2))]
    block = torch.nn.Module()
    block.projections = torch.nn.ModuleList(torch.nn.Linear(width, 16) for width in (6, 20, 3))
    block.norms = torch.nn.ModuleList(torch.nn.LayerNorm(16) if norm else torch.nn.Identity() for _ in features)
    block.attention = torch.nn.MultiheadAttention(16, 4, batch_first=True)
    block.load_state_dict({name: torch.from_numpy(values) for name, values in weights.items()})
    block.double().requires_grad_(False)

    a, query, c = (block.norms[i](block.projections[i](torch.tensor(x).double())) for i, x in enumerate(features))
    keys = torch.cat([a, c], 1)
    attended, shares = block.attention(query, keys, keys, torch.from_numpy(~np.hstack(masks[::2])))
    fused, attention = reference.fuse(features, weights, 4, 1, masks)
    assert_close(fused, (query + attended).numpy(), 1e-12)
    assert_close(attention, shares.numpy(), 1e-12)


@pytest.mark.parametrize("shapes", SHAPES.values(), ids=SHAPES)
def test_ranks(shapes, everywhere):
    check(shapes, *everywhere)
    check(shapes, *everywhere, "--attention", query=len(shapes) - 1)


@pytest.mark.parametrize("name", ["3-D", "mixed", "one key token", "one 3-D"])
@pytest.mark.parametrize(("norm", "residual"), [(True, False), (False, True), (False, False)])
def test_without_norm_or_residual(name, norm, residual, everywhere):
    check(SHAPES[name], *everywhere, "--attention", norm=norm, residual=residual)


@pytest.mark.parametrize(("hidden", "heads"), [(1, 1), (12, 1), (12, 12), (96, 3)])
def test_heads(hidden, heads, everywhere):
    check(SHAPES["3-D"], *everywhere, query=1, hidden=hidden, heads=heads)


@pytest.mark.parametrize("shapes", [[(2, 700, 12), (2, 2500, 40)], [(3000, 12), (3000, 9, 100)], [(900, 300)] * 3])
def test_several_blocks_of_the_real_size(shapes, place):
    check(shapes, "--backend", place[0], "--device", place[1], "--attention", hidden=64)


def test_shares_average_over_the_real_queries(everywhere):
    features, weights = features_of(SHAPES["3-D"]), random_weights([6, 20, 3], 16)
    masks = {f"{name}_attention_mask": random_mask(x.shape[:2], 1) for name, x in features.items()}
    flags = [*weights_flags(weights, 4, features, "b"), "--attention", *everywhere]
    attention = reference.fuse(list(features.values()), weights, 4, 1, list(masks.values()))[1]
    share = attention[masks["b_attention_mask"]][:, :4].sum(1).mean()
    (line,) = run_on("fuse", features | masks, *flags, "--json").lines
    assert line["attention_shares"] == pytest.approx({"a": share, "c": 1 - share}, abs=1e-5)
    report = run_on("fuse", features | masks, *flags).out
    assert f"{share:.1%}" in report and f"{1 - share:.1%}" in report


@pytest.mark.parametrize(("name", "constant"), [("2-D pair", True), ("one key token", True), ("2-D", False)])
def test_constant_attention_is_reported(name, constant):
    assert ("constant" in run_on("fuse", features_of(SHAPES[name]), "--hidden-dim", 16).out) == constant


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("", {"heads": 8}),
        ("--heads 2 --query c --seed 5", {"heads": 2, "query": 2}),
        ("--no-norm --no-residual", {"heads": 8, "residual": False}),
    ],
)
def test_new_weights_are_those_that_are_saved(flags, options, place):
    features = features_of(SHAPES["3-D"])
    flags = [*flags.split(), "--backend", place[0], "--device", place[1]]
    report = run_on("fuse", features, "--hidden-dim", 16, "--save-weights", "new.safetensors", *flags).out
    weights = load("new.safetensors")
    expected = reference.fuse(list(features.values()), weights, **options)[0]
    assert_close(load("out.safetensors")["fused"], expected)
    assert ("norms.0.weight" in weights) == ("--no-norm" not in flags)
    assert "untrained" in report and recorded()["weights"]["untrained"]
    assert_close(output_of("fuse", features, "--weights", "new.safetensors")["fused"], expected)


def test_the_seed_alone_decides_new_weights(everywhere):
    features = features_of(SHAPES["3-D"])
    default = output_of("fuse", features, "--hidden-dim", 16)["fused"]
    two_rows = {name: values[:2] for name, values in features.items()}
    assert_close(output_of("fuse", two_rows, "--hidden-dim", 16, "--seed", 0, *everywhere)["fused"], default[:2])
    assert abs(output_of("fuse", features, "--hidden-dim", 16, "--seed", 1)["fused"] - default).mean() > 0.1


def test_new_weights_follow_torchs_distributions():
    run_on("fuse", features_of([(1, 100), (1, 400)]), "--hidden-dim", 256, "--save-weights", "new.safetensors")
    weights = load("new.safetensors")
    torch.manual_seed(0)
    modules = {"attention": torch.nn.MultiheadAttention(256, 8), "norms.0": torch.nn.LayerNorm(256)}
    modules |= {"projections.0": torch.nn.Linear(100, 256), "projections.1": torch.nn.Linear(400, 256)}
    for prefix, module in modules.items():
        for name, theirs in module.state_dict(prefix=f"{prefix}.").items():
            quantiles = [np.quantile(values, [0, 0.5, 1]) for values in (weights[name], theirs.numpy())]
            np.testing.assert_allclose(*quantiles, atol=0.25 * float(theirs.std()), err_msg=name)


def test_flags_override_the_recorded_query_and_residual():
    features = features_of(SHAPES["3-D"])
    run_on("fuse", features, "--hidden-dim", 16, "--save-weights", "new.safetensors")
    report = run_on("fuse", features, "--weights", "new.safetensors", "--query", "b", "--no-residual").out
    expected = reference.fuse(list(features.values()), load("new.safetensors"), 8, 1, residual=False)[0]
    assert_close(load("out.safetensors")["fused"], expected)
    assert report.count("overrides") == 2


def test_fused_tokens_can_be_pooled_next():
    fused = output_of("fuse", features_of(SHAPES["3-D"]), "--hidden-dim", 16, "--attention")["fused"]
    call("aggregate", "out.safetensors", "--mode", "average")
    assert_close(load("out.aggregated.safetensors")["aggregated"], fused.mean(1))


@pytest.mark.parametrize(
    ("shapes", "flags", "words"),
    [
        ([(2, 3, 4), (5, 3, 4)], "", ["a has 2", "b has 5"]),
        ([(2, 3, 4, 5), (2, 4, 5)], "--layout batch-first", ["(2, 3, 4, 5)", "(2, 4, 5)"]),
        ([(2, 3, 4, 5), (2, 5)], "--layout batch-first", ["(2, 3, 4, 5)", "(2, 5)"]),
        ([(2, 3, 4, 5), (2, 6, 4, 5)], "--layout batch-first", ["time", "(2, 6, 4, 5)"]),
        ([(2, 3, 4, 5, 6)], "--layout batch-first", ["(2, 3, 4, 5, 6)"]),
        ([(2, 3, 4), (2, 0, 4)], "", ["b", "(2, 0, 4)"]),
        ([(2, 3, 4), (2, 3, 4)], "--query z", ["--query", "z", "a, b"]),
    ],
)
def test_features_that_do_not_suit(shapes, flags, words):
    error = error_of("fuse", features_of(shapes), "--hidden-dim", 16, *flags.split())
    assert all(word in error for word in words), error


def test_heads_must_divide_the_hidden_width():
    error = error_of("fuse", features_of(SHAPES["2-D"]), "--hidden-dim", 12, status=2)
    assert "12" in error and "8 heads" in error
