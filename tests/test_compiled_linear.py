"""The compiled linear layers against products in float64, alone and inside each fusion."""

import numpy as np
import pytest
import reference
from reference import assert_close, fenced, output_of, random_mask, random_tensors, random_weights, weights_flags

from fusecli.backends.base import Band, Norm
from fusecli.backends.compiled import kernels, linear
from fusecli.backends.compiled.target import Panel
from fusecli.backends.numpy_backend import NumpyBackend, NumpyOps
from fusecli.base.dtypes import F32
from fusecli.fusion import compiling, layers, plan
from fusecli.fusion.layers import LayerMaker
from fusecli.fusion.shortcuts.strategy import Strategy

PANELS = [Panel(16, 6), Panel(32, 8)]
BANDS = {  # outputs, inputs, first input
    "one input": [(32, 1, 0)],
    "odd": [(33, 67, 0)],
    "several spans": [(70, 777, 0)],
    "triangle": [(32, 99, 0), (32, 67, 32), (36, 35, 64)],
    "heads": [(47, 5, 0), (47, 5, 5), (47, 5, 10)],
}


def random_layer(shapes, tokens):
    rng = np.random.default_rng(0)
    bands = [Band(rng.standard_normal((outputs, inputs), "f4"), first) for outputs, inputs, first in shapes]
    bias = rng.standard_normal(sum(len(band.weight) for band in bands), "f4")
    values = rng.standard_normal((tokens, max(band.inputs.stop for band in bands)), "f4")
    exact = np.hstack([values[:, band.inputs].astype("f8") @ band.weight.T for band in bands]) + bias
    return bands, bias, values, exact


def normalised(values, hidden):
    return values / np.sqrt((values**2).sum(1, keepdims=True) / hidden + 1e-5)


@pytest.mark.parametrize("hidden", [0, 200], ids=["plain", "norm"])
@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize("panel", PANELS, ids=str)
@pytest.mark.parametrize("shapes", BANDS.values(), ids=BANDS)
def test_the_kernel_is_accurate_and_stays_inside_its_arrays(shapes, panel, side, hidden):
    for tokens in (1, 5, 8, 97, 200):
        bands, bias, values, exact = random_layer(shapes, tokens)
        weights, table = linear.pack(bands, panel)
        by_output = np.stack([bias, bias + 1, bias[::-1]])
        if hidden:
            exact = normalised(exact, hidden) * by_output[1] + by_output[2]
        layer = [fenced(array, side) for array in (weights, by_output, table)]
        kernel = kernels.compiled(linear.write_linear, panel).given(*layer, len(table), len(bias), hidden)
        result = fenced(np.full(exact.shape, np.nan, "f4"), side)
        kernel.run(fenced(values, side), result, *values.shape)
        assert np.linalg.norm(result - exact) < 4e-7 * np.linalg.norm(exact)


@pytest.mark.parametrize("size", [0, 1e-30, 1e-3, 1e15])
def test_the_norm_at_any_scale(size):
    bands, _, values, _ = random_layer(BANDS["odd"], 10)
    layer = LayerMaker(NumpyBackend(), F32, compiled=True).banded(bands, None, Norm(50))
    expected = normalised((values * size).astype("f8") @ bands[0].weight.T, 50)
    assert np.linalg.norm(layer(values * size) - expected) <= 4e-7 * np.linalg.norm(expected)


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e30])
def test_a_variance_that_is_not_finite_spoils_its_token_and_no_other(bad):
    bands, bias, values, _ = random_layer(BANDS["odd"], 10)
    values[4, 7] = bad
    with np.errstate(all="ignore"):
        result = LayerMaker(NumpyBackend(), F32, compiled=True).banded(bands, bias, Norm(33))(values)
    assert np.isnan(result[4]).all()
    assert np.isfinite(np.delete(result, 4, 0)).all()


@pytest.mark.parametrize("change", [np.asfortranarray, lambda x: x[::2], lambda x: x[:0], lambda x: x.astype("f8")])
@pytest.mark.parametrize("shapes", [BANDS["odd"], [(3, 9, 0)]], ids=["wide", "narrow"])
def test_what_the_kernel_cannot_take_goes_to_blas(shapes, change):
    bands, bias, values, exact = random_layer(shapes, 10)
    layer = linear.CompiledLinear(bands, bias, None, lambda values: NumpyOps().banded(values, bands, bias))
    np.testing.assert_allclose(layer(change(values)), change(exact), atol=2e-5)


@pytest.fixture
def layers_compiled(monkeypatch):
    """The tokens of each call of the kernel."""
    if not kernels.host().panel:
        pytest.skip("this processor leaves linear layers to BLAS")
    calls, run = [], kernels.Kernel.run
    monkeypatch.setattr(compiling, "LINEAR_PAYS_AT_FLOPS", 0)

    def counted(kernel, *arguments):
        if kernel.held:  # only a linear layer's kernel holds weights
            calls.append(arguments[-2])
        run(kernel, *arguments)

    monkeypatch.setattr(kernels.Kernel, "run", counted)
    return calls


@pytest.mark.parametrize("factored", [False, True])
@pytest.mark.parametrize(
    "kind",
    [{}, {"absorb": True}, {"absorb": True, "merge_query": True, "merge_output": True}, {"one_key": True}],
    ids=lambda kind: "+".join(kind) or "plain",
)
def test_every_strategy_gives_the_definition(kind, factored, layers_compiled, monkeypatch):
    features = random_tensors(a=(7, 9, 70), b=(7, 1 if "one_key" in kind else 11, 150))
    weights, mask = random_weights([70, 150], 132), random_mask((7, 9))
    monkeypatch.setattr(plan, "cheapest", lambda sizes: Strategy((factored, factored), **kind))
    fused = output_of("fuse", features | {"a_attention_mask": mask}, *weights_flags(weights, 3, "ab", "a"))["fused"]
    assert_close(fused, reference.fuse(list(features.values()), weights, 3, 0, [mask, None])[0])
    assert mask.sum() in layers_compiled


@pytest.mark.parametrize("rows", [1, 9], ids=["too few tokens for the kernel", "enough"])
def test_weights_too_large_to_copy_give_the_definition(rows, layers_compiled, monkeypatch):
    monkeypatch.setattr(layers, "MOST_COPIED", 0)
    monkeypatch.setattr(layers, "FEWEST_OUTPUTS_TRANSPOSED", 0)
    monkeypatch.setattr(plan, "cheapest", lambda sizes: Strategy((False, False)))
    features, weights = random_tensors(a=(rows, 5, 70), b=(rows, 11, 150)), random_weights([70, 150], 132)
    fused = output_of("fuse", features, *weights_flags(weights, 3, "ab", "a"))["fused"]
    assert_close(fused, reference.fuse(list(features.values()), weights, 3)[0])
    assert sorted(layers_compiled) == ([132] * 4 + [264] if rows > 1 else [])


def test_concat_gives_the_definition(layers_compiled):
    features, weights = random_tensors(a=(4, 5, 7), b=(4, 5, 50)), random_weights([7, 50], 40)
    weights = {name: values for name, values in weights.items() if name.startswith("projections")}
    fused = output_of("fuse", features, "--weights", reference.save("w.safetensors", weights), "--features", "a,b")
    parts = [
        x.astype("f8") @ weights[f"projections.{i}.weight"].T + weights[f"projections.{i}.bias"]
        for i, x in enumerate(features.values())
    ]
    assert_close(fused["fused"], np.concatenate(parts, -1))
    assert layers_compiled == [20, 20]
