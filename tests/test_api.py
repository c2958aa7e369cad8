"""aggregate_multiscale and AttentionFusion, against the reference and against torch's own layers."""

import copy
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import reference
import torch
from conftest import call
from reference import assert_close, random_mask, random_tensors, random_weights
from torch import nn

from fusecli import AttentionFusion, FusecliError, aggregate_multiscale
from fusecli.backends import torch_sums

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
on_devices = pytest.mark.parametrize("device", DEVICES)
on_kinds = pytest.mark.parametrize("kind", ["numpy", *DEVICES])

MODES = [*reference.POOLINGS, "average,max,last", "flatten", "sequence"]
RECIPES = [
    *((mode, {}) for mode in MODES),
    *((mode, {"skip": 1}) for mode in ("first", "weighted-mean", "sequence")),
    *((mode, {"normalize": True}) for mode in ("average", "flatten", "sequence")),
    *((mode, {"normalize_each": True}) for mode in ("max,first", "flatten", "sequence")),
    ("last", {"bidirectional": True, "skip": 1}),
    ("flatten", {"normalize": True, "normalize_each": True}),
]
on_recipes = pytest.mark.parametrize(("mode", "options"), RECIPES, ids=str)


def to(kind, arrays):
    """Copies, as NumPy arrays or as tensors on a device."""
    return [None if x is None else x.copy() if kind == "numpy" else torch.tensor(x, device=kind) for x in arrays]


def host(x):
    return x.detach().double().cpu().numpy() if torch.is_tensor(x) else x.astype("f8")


def padded(features, masked=True):
    """Each feature with NaN in its padding, and the masks."""
    if not masked:
        return features, [None] * len(features)
    masks = [random_mask(x.shape[:-1], seed) for seed, x in enumerate(features)]
    return [np.where(mask[..., None], x, np.nan) for x, mask in zip(features, masks, strict=True)], masks


def scales_for(mode="last"):
    steps = (6, 6) if mode in ("concat", "flatten") else (6, 3)
    return list(random_tensors(a=(3, steps[0], 4), b=(3, steps[1], 2)).values())


@on_kinds
@on_recipes
@pytest.mark.parametrize("masked", [False, True])
def test_aggregate_matches_the_reference_and_leaves_its_inputs(kind, mode, options, masked, in_any_blocks):
    scales, masks = padded(scales_for(mode), masked)
    given, given_masks = to(kind, scales), to(kind, masks)
    result = aggregate_multiscale(given, mode, mask=given_masks if masked else None, empty_rows="zero", **options)
    assert (type(result), result.dtype, result.device) == (type(given[0]), given[0].dtype, given[0].device)
    assert_close(host(result), reference.aggregate(scales, mode, masks, **options))
    for after, before in zip(given + given_masks * masked, scales + masks * masked, strict=True):
        np.testing.assert_array_equal(host(after), before)


@on_devices
@on_recipes
def test_aggregate_gradients_match_the_slope_of_the_reference(device, mode, options, in_any_blocks):
    scales, masks = padded([x.astype("f8") for x in scales_for(mode)])
    leaves = [x.requires_grad_() for x in to(device, scales)]
    result = aggregate_multiscale(leaves, mode, mask=masks, empty_rows="zero", **options)
    generator = np.random.default_rng(1)
    factors, moves = generator.normal(size=result.shape), [generator.normal(size=x.shape) for x in scales]
    gradients = [host(x) for x in torch.autograd.grad(result, leaves, torch.tensor(factors, device=device))]
    ahead, behind = (
        reference.aggregate([x + step * move for x, move in zip(scales, moves, strict=True)], mode, masks, **options)
        for step in (1e-6, -1e-6)
    )
    slope = sum(np.vdot(*pair) for pair in zip(gradients, moves, strict=True))
    assert slope == pytest.approx(np.vdot(factors, ahead - behind) / 2e-6, 1e-6)
    assert not any(gradient[~mask].any() for gradient, mask in zip(gradients, masks, strict=True))


@on_kinds
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("shape", "lengths"),
    [((2, 1, 4), None), ((2, 1, 4), [1, 1]), ((2, 2, 4), [2, 1]), ((2, 4), [1, 1]), ((3, 4), [2, 1])],
)
def test_the_result_is_not_a_view_of_a_lone_scale(kind, mode, shape, lengths):
    (scale,) = to(kind, [np.ones(shape, "f4")])
    aggregate_multiscale(scale, mode, lengths=lengths)[:] = 0
    assert scale.all()


@on_kinds
def test_defaults_aliases_and_padding_to_flatten(kind):
    scales = scales_for()
    given = to(kind, scales)
    assert_close(host(aggregate_multiscale(given)), reference.aggregate(scales, "last"))
    assert_close(host(aggregate_multiscale(tuple(given), "MEAN")), reference.aggregate(scales, "average"))
    assert_close(host(aggregate_multiscale(given, "flatten", pad=True)), reference.aggregate(scales, "flatten"))


@on_kinds
def test_no_mode_passes_pooled_tensors_through(kind):
    pooled = [x[:, 0] for x in scales_for()]
    given = to(kind, pooled)
    assert aggregate_multiscale(given[0], None) is given[0]
    assert_close(host(aggregate_multiscale(given, None)), np.concatenate(pooled, 1))
    unit = aggregate_multiscale(given[0], None, normalize=True)
    assert_close(host(unit), reference.aggregate(pooled[:1], "none", normalize=True))


LENGTHS = np.array([6, 3, 1])
REAL = np.arange(6) < LENGTHS[:, None]


@on_kinds
@pytest.mark.parametrize(
    "padding",
    [
        {"mask": REAL, "mask_stride": [1, 2]},
        {"mask": torch.tensor(REAL).bfloat16(), "mask_stride": (1, 2)},
        {"mask": REAL.tolist(), "mask_stride": [1, 2]},
        {"mask": [REAL * 7, REAL[:, ::2]]},
        {"padding_mask": np.where(REAL, 0, -np.inf), "mask_stride": [1, 2]},
        {"lengths": LENGTHS.tolist(), "mask_stride": [1, 2]},
        {"lengths": [LENGTHS, torch.tensor([3, 2, 1])]},
        {"mask": [REAL, None], "padding_mask": [None, ~REAL[:, ::2]]},
        {"mask": REAL | (np.arange(6) > 3), "lengths": np.array([6, 4, 4]), "mask_stride": [1, 2]},
    ],
)
def test_every_way_to_state_padding_agrees(kind, padding):
    scales = scales_for()
    result = aggregate_multiscale(to(kind, scales), "average,last", **padding)
    assert_close(host(result), reference.aggregate(scales, "average,last", [REAL, REAL[:, ::2]]))


def on_each_device(*values):
    return [("cpu", *values), pytest.param("cuda", *values, marks=pytest.mark.cuda)]


def narrow(kind, values, dtype):
    return values.astype(dtype) if kind == "numpy" else torch.tensor(values, device=kind).to(getattr(torch, dtype))


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("numpy", "float16"), ("numpy", "bfloat16"), *on_each_device("float16"), *on_each_device("bfloat16")],
)
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    ("mode", "normalize"), [("average", False), ("weighted-mean", False), ("max,last", False), ("flatten", True)]
)
def test_half_types_survive_long_sums(kind, dtype, masked, mode, normalize, in_any_blocks):
    (values,), masks = padded([100 + random_tensors(x=(2, 3001, 4))["x"]], masked)
    scale = narrow(kind, values, dtype)
    result = aggregate_multiscale([scale], mode, mask=masks, normalize=normalize)
    assert result.dtype == scale.dtype
    expected = reference.aggregate([host(scale)], mode, masks, normalize=normalize)
    np.testing.assert_allclose(host(result), expected, 2 * torch.finfo(getattr(torch, dtype)).eps)


@on_kinds
@pytest.mark.parametrize("mode", ["last", "max", "average", "sequence", "flatten"])
def test_float16_is_normalized_even_where_its_norm_overflows(kind, mode):
    values = np.full((2, 3, 1024), 3000, "f4")
    result = aggregate_multiscale([narrow(kind, values, "float16")], mode, normalize=True)
    assert_close(host(result), reference.aggregate([values], mode, normalize=True), 1e-4)


@pytest.mark.parametrize("size", [1, 1e25, 1e-25])
def test_many_long_vectors_are_normalized_at_any_size(size):
    values, factors = random_tensors(x=(700, 1000), y=(700, 1000)).values()
    scale, exact = (
        torch.tensor(values * size, dtype=dtype, requires_grad=True) for dtype in (torch.float, torch.double)
    )
    result, expected = aggregate_multiscale(scale, "none", normalize=True), exact / exact.norm(dim=1, keepdim=True)
    assert_close(host(result), host(expected))
    torch.autograd.backward([result, expected], [torch.tensor(factors), torch.tensor(factors).double()])
    assert_close(host(scale.grad) * size, host(exact.grad) * size)


@on_kinds
@pytest.mark.parametrize("units", [[1000, 1], [-1000, 1], [1000, np.nan]])
def test_a_sum_that_overflows_float16_is_an_error(kind, units):
    with pytest.raises(FusecliError, match="overflows"):
        aggregate_multiscale([narrow(kind, np.full((1, 100, 2), units, "f8"), "float16")], "sum")


@pytest.mark.parametrize(
    ("kind", "dtypes", "tolerance"),
    [
        ("numpy", ("float16", "float32"), 1e-6),
        ("numpy", ("float32", "float64"), 1e-12),
        *on_each_device(("float16", "float32"), 1e-6),
        *on_each_device(("bfloat16", "float32"), 1e-6),
        *on_each_device(("float32", "float64"), 1e-12),
    ],
)
def test_mixed_types_are_as_accurate_as_the_widest(kind, dtypes, tolerance, in_any_blocks):
    scales = [narrow(kind, *pair) for pair in zip(scales_for(), dtypes, strict=True)]
    result = aggregate_multiscale(scales, "average")
    assert result.dtype == scales[1].dtype
    assert_close(host(result), reference.aggregate([host(x) for x in scales], "average"), tolerance)


@on_recipes
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_short_floats_in_numpy_arrays(mode, options, masked, dtype):
    scales, masks = padded(scales_for(mode), masked)
    scales, given_masks = [x.astype(dtype) for x in scales], [m.astype(dtype) for m in masks] if masked else None
    result = aggregate_multiscale(scales, mode, mask=given_masks, empty_rows="zero", **options)
    assert result.dtype == (dtype if scales[0].itemsize == 2 else np.float32)
    expected = reference.aggregate(list(map(host, scales)), mode, masks, **options)
    np.testing.assert_allclose(host(result), expected, float(ml_dtypes.finfo(result.dtype).eps), 1e-6)


def test_a_masked_array_is_refused_since_its_mask_would_be_passed_over():
    with pytest.raises(FusecliError, match="masked array"):
        aggregate_multiscale(np.ma.masked_less(scales_for()[0], 0), "average")


@pytest.mark.parametrize("dtype", [">f2", ">f4", ">f8"])
@pytest.mark.parametrize("mode", ["last", "average", "max,std", "sequence"])
def test_large_big_endian_arrays(dtype, mode, in_any_blocks):
    scale, lengths = random_tensors(x=(3, 5, 2000))["x"].astype(dtype), [5, 2, 4]
    expected = reference.aggregate([scale], mode, [reference.leading_mask(lengths, 5)])
    assert_close(host(aggregate_multiscale(scale, mode, lengths=lengths)), expected, 2e-3)


@on_kinds
@pytest.mark.parametrize("side", ["right", "left"])
def test_rows_that_are_padded_at_one_end_are_summed_past_their_padding(kind, side):
    lengths = np.array([700, 0, 1, 257, 256])
    real = reference.leading_mask(lengths, 700)[:, :: 1 if side == "right" else -1].copy()
    values = np.where(real[..., None], 3 + random_tensors(x=(5, 700, 4))["x"], np.nan)
    (scale,) = to(kind, [values])
    result = aggregate_multiscale(
        scale if kind == "numpy" else scale.requires_grad_(), "average", mask=real, empty_rows="zero"
    )
    assert_close(host(result), reference.aggregate([values], "average", [real]))
    if kind != "numpy":
        result.sum().backward()
        assert_close(host(scale.grad), np.repeat((real / np.maximum(lengths, 1)[:, None])[..., None], 4, -1))


@on_devices
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("normalize", [False, True])
def test_padded_halves_are_summed_in_pieces_with_their_gradients(monkeypatch, device, dtype, normalize):
    monkeypatch.setattr(torch_sums, "WIDENED_AT_ONCE", 300)
    lengths = np.array([700, 0, 1, 257, 256, 3])
    real, values = reference.leading_mask(lengths, 700), 100 + random_tensors(x=(6, 700, 4))["x"]
    scale = torch.tensor(np.where(real[..., None], values, np.nan), device=device).to(dtype).requires_grad_()
    result = aggregate_multiscale(scale, "average", lengths=lengths, empty_rows="zero", normalize=normalize)
    expected = reference.aggregate([host(scale)], "average", [real], normalize=normalize)
    np.testing.assert_allclose(host(result), expected, torch.finfo(dtype).eps)
    if not normalize:
        factors = np.arange(1.0, 25).reshape(6, 4)
        result.backward(torch.tensor(factors).to(result))
        shares = real / np.maximum(lengths, 1)[:, None]
        np.testing.assert_allclose(host(scale.grad), shares[..., None] * factors[:, None], torch.finfo(dtype).eps)


@pytest.mark.parametrize("mode", ["last", "max,average", "sequence"])
@pytest.mark.parametrize(("dtype", "autocast"), [(torch.float16, torch.bfloat16), (torch.bfloat16, torch.float16)])
def test_autocast_to_the_other_half_type_changes_nothing(mode, dtype, autocast):
    scales = [torch.tensor(x).to(dtype) for x in scales_for()]
    with torch.autocast("cpu", autocast):
        result = aggregate_multiscale(scales, mode)
    assert result.dtype == dtype
    assert_close(host(result), reference.aggregate(list(map(host, scales)), mode), 1e-2)


@on_devices
def test_a_padded_average_has_second_derivatives(device):
    scale = torch.tensor(scales_for()[0], dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: aggregate_multiscale(x, "average", lengths=[6, 1, 4]) ** 2, scale)


@pytest.mark.parametrize("dtype", ["f2", "f4", ">f4"])
@pytest.mark.parametrize("mode", ["last", "average,max", "sequence"])
def test_arrays_may_be_strided_and_read_only(dtype, mode):
    scale = random_tensors(x=(4, 6, 3))["x"].astype(dtype).T[:, ::-1]
    scale.flags.writeable = False
    assert_close(aggregate_multiscale(scale, mode, mask=REAL), reference.aggregate([scale], mode, [REAL]), 2e-3)


@on_kinds
@pytest.mark.parametrize(("mode", "shape"), [("average", (0, 4)), ("flatten", (0, 12)), ("sequence", (0, 3, 4))])
def test_an_empty_batch_gives_an_empty_result(kind, mode, shape):
    scales = to(kind, [np.zeros((0, 3, 4), "f4")])
    assert aggregate_multiscale(scales, mode, mask=np.ones((0, 3)), normalize=True).shape == shape


X = np.ones((3, 6, 4), "f4")


@pytest.mark.parametrize(
    ("scales", "options", "message"),
    [
        ([], {}, "nothing"),
        ([X, torch.tensor(X)], {}, "ndarray, Tensor"),
        (X.tolist(), {}, "list"),
        ([X.astype(int)], {}, "int64"),
        ([X], {"mode": "median"}, "unknown mode 'median'"),
        ([X], {"mode": None}, r"\(3, 6, 4\)"),
        ([X[0]], {}, r"\(6, 4\)"),
        ([X, X[:2]], {}, "batch sizes differ"),
        ([X, X[:, :2]], {"mode": "flatten"}, "equal lengths"),
        ([X[:, :0]], {}, "no steps"),
        ([X[..., :3]], {"bidirectional": True}, "even widths"),
        ([X], {"pad": True}, "flatten"),
        ([X], {"skip": 6}, "row 0 has no real step"),
        ([X], {"lengths": [6, 0, 1]}, "row 1 has no real step"),
        ([X], {"lengths": [6, 7, 1]}, "row 1 the length 7"),
        ([X[:, 0]], {"mode": None, "lengths": [1, 0, 1]}, "row 1 has no real step"),
        ([X, X[:, :3]], {"lengths": [3, 2, 1]}, "every scale"),
        ([X, X[:, :3]], {"mask": REAL}, "mask_stride"),
        ([X], {"mask": REAL.T}, r"\(6, 3\)"),
        ([X], {"mask": REAL - 1.0}, "additive"),
        ([X], {"mask": [REAL, REAL]}, "2 entries for 1"),
        ([X], {"mask_stride": 2}, "needs a mask"),
        ([X], {"mask": REAL, "empty_rows": "skip"}, "empty_rows"),
    ],
)
def test_aggregate_errors(scales, options, message):
    with pytest.raises(FusecliError, match=message) as raised:
        aggregate_multiscale(scales, **options)
    assert isinstance(raised.value, ValueError)


def test_arrays_are_aggregated_without_importing_torch():
    code = "import sys, numpy, fusecli; fusecli.aggregate_multiscale([numpy.ones((1, 2, 3))]); print(*sys.modules)"
    assert "torch" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()


HIDDEN, HEADS = 8, 2
SHAPES = {
    "pooled": {"a": (3, 5), "b": (3, 6), "c": (3, 7)},
    "pair": {"a": (3, 5), "b": (3, 6)},
    "tokens": {"a": (3, 4, 5), "b": (3, 2, 6), "c": (3, 5, 7)},
    "frames": {"a": (3, 2, 4, 5), "b": (3, 2, 3, 6)},
    "mixed": {"a": (3, 5), "b": (3, 4, 6), "c": (3, 7)},
    "alone": {"a": (3, 4, 5)},
}


class PlainFusion(nn.Module):
    """torch's layers under VersatIL's names, for features with a token axis."""

    def __init__(self, widths, norm=True, dropout=0.0):
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(width, HIDDEN) for width in widths)
        self.norms = nn.ModuleList(nn.LayerNorm(HIDDEN) if norm else nn.Identity() for _ in widths)
        self.attention = nn.MultiheadAttention(HIDDEN, HEADS, dropout, batch_first=True)

    def forward(self, features, masks):
        layers = zip(self.projections, self.norms, features, strict=True)
        query, *others = (norm(project(x)) for project, norm, x in layers)
        keys = torch.cat(others, 1)
        attended, _ = self.attention(query, keys, keys, ~torch.cat(masks[1:], 1), need_weights=False)
        return (query + attended) * masks[0][..., None]


def trained(shapes="tokens", query=None, **options):
    """A module in evaluation mode, its weights, and features for it."""
    features = random_tensors(**SHAPES[shapes])
    weights = random_weights([x.shape[-1] for x in features.values()], HIDDEN, options.get("use_norm", True))
    module = AttentionFusion(list(features), "joint", HIDDEN, query, HEADS, **options)
    module.load_state_dict({name: torch.tensor(x) for name, x in weights.items()}, strict=True)
    return module.eval(), weights, list(features.values())


@on_devices
@pytest.mark.parametrize("shapes", SHAPES)
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(("query", "residual", "norm"), [(0, True, True), (1, False, True), (1, True, False)])
def test_fusion_matches_the_reference_and_leaves_its_inputs(device, shapes, masked, query, residual, norm):
    query %= len(SHAPES[shapes])
    module, weights, features = trained(shapes, "ab"[query], use_residual=residual, use_norm=norm)
    features, masks = padded(features, masked)
    given = to(device, features)
    fused = module.to(device)(given, to(device, masks), empty_rows="zero")
    assert fused.device == given[0].device
    assert_close(host(fused), reference.fuse(features, weights, HEADS, query, masks, residual)[0])
    for after, before in zip(given, features, strict=True):
        np.testing.assert_array_equal(host(after), before)


@on_devices
@pytest.mark.parametrize(("dropout", "has_padding"), [(0.0, True), (0.5, False)], ids=["nan-padding", "dropout"])
def test_values_and_gradients_in_training_match_torch(device, dropout, has_padding):
    """Padding draws no random numbers, so the same units are dropped only where there is none."""
    module, _, clean = trained(dropout=dropout)
    plain = PlainFusion([5, 6, 7], dropout=dropout)
    plain.load_state_dict(module.state_dict(), strict=True)
    spoiled, masks = padded(clean) if has_padding else (clean, [np.ones(x.shape[:-1], bool) for x in clean])
    found = []
    for model, features in ((module, spoiled), (plain, clean)):
        torch.manual_seed(0)
        leaves = [x.requires_grad_() for x in to(device, features)]
        fused = model.train().to(device)(leaves, to(device, masks))
        parameters = [parameter for _, parameter in sorted(model.named_parameters())]
        found.append([fused, *torch.autograd.grad(fused.sin().sum(), leaves + parameters)])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("most_scores", [1 << 25, 0], ids=["kept", "made-again"])
def test_long_rows_train_in_tiles_as_they_would_whole(monkeypatch, most_scores):
    """The dropout is too small to drop anything."""
    module, _, _ = trained(dropout=1e-12)
    features = [torch.randn(2, 70, width, generator=torch.Generator().manual_seed(0)) for width in (5, 6, 7)]
    masks, found = {"b": np.arange(70) < np.array([[60], [70]])}, []
    for tile_scores in (1 << 20, 1):
        monkeypatch.setattr("fusecli.fusion.modules.attention.TILE_SCORES", tile_scores)
        monkeypatch.setattr("fusecli.fusion.modules.attention.MOST_SCORES", most_scores)
        fused = module.train()(features, masks)
        found.append([fused, *torch.autograd.grad(fused.sin().sum(), list(module.parameters()))])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


@on_devices
def test_a_row_without_keys_is_an_error_or_has_no_attention_term(device):
    module, weights, features = trained("frames")
    real = np.ones((3, 2, 3), bool)
    real[2, 1], features[1][2, 1] = False, np.nan
    module, given = module.to(device), to(device, features)
    with pytest.raises(FusecliError, match="row 2 has no real key"):
        module(given, {"b": real})
    fused = module(given, {"b": real}, empty_rows="zero")
    assert_close(host(fused), reference.fuse(features, weights, HEADS, masks=[None, real])[0])
    assert all(x.isfinite().all() for x in torch.autograd.grad(fused.sum(), list(module.parameters())))


@on_devices
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_fusion_in_other_types(device, dtype):
    module, weights, features = trained()
    features, masks = padded(features)
    fused = module.to(device, dtype)([x.to(dtype) for x in to(device, features)], masks)
    assert fused.dtype == dtype
    assert_close(host(fused), reference.fuse(features, weights, HEADS, masks=masks)[0], 30 * torch.finfo(dtype).eps)


@on_devices
def test_fusion_under_autocast(device):
    module, weights, features = trained()
    features, masks = padded(features)
    with torch.autocast(device, torch.bfloat16):
        fused = module.to(device)(to(device, features), masks)
    assert_close(host(fused), reference.fuse(features, weights, HEADS, masks=masks)[0], 0.1)


@on_devices
@pytest.mark.parametrize("shapes", ["tokens", "pair"])
def test_dropout_acts_only_in_training(device, shapes):
    torch.manual_seed(0)
    module, _, features = trained(shapes, dropout=0.5)
    module, features = module.to(device), to(device, features)
    assert torch.equal(module(features), module(features))
    module.train()
    assert not torch.equal(module(features), module(features))


@pytest.mark.filterwarnings("ignore:Dynamo")
@pytest.mark.parametrize("operation", ["aggregate", "fusion"])
def test_masks_work_inside_a_compiled_model(operation):
    module, _, features = trained()
    model = module if operation == "fusion" else lambda scales, masks: aggregate_multiscale(scales, "mean", mask=masks)
    features, masks = (to("cpu", arrays) for arrays in padded(features))
    torch.testing.assert_close(torch.compile(model, backend="eager")(features, masks), model(features, masks))


def test_a_dict_is_read_by_name():
    module, _, features = trained()
    (a, b, c), mask = to("cpu", features), random_mask((3, 5))
    assert torch.equal(
        module({"c": c, "unused": a, "a": a, "b": b}, {"c": mask}), module([a, b, c], [None, None, mask])
    )


@on_devices
def test_widths_come_from_the_first_call_and_reach_an_earlier_optimizer(device):
    module = AttentionFusion(["a", "b", "c"], "joint", 16).to(device)
    optimizer, features = torch.optim.SGD(module.parameters(), 0.1), to(device, trained()[2])
    module(features).square().sum().backward()
    before = copy.deepcopy(module)
    optimizer.step()
    assert [layer.weight.shape for layer in module.projections] == [(16, 5), (16, 6), (16, 7)]
    assert not any(map(torch.equal, module.projections.parameters(), before.projections.parameters()))
    assert (module.attention.num_heads, module.attention.dropout) == (8, 0.1)


@pytest.mark.parametrize("norm", [True, False])
def test_state_dicts_load_strictly_both_ways(norm):
    first, second = PlainFusion([5, 6, 7], norm), PlainFusion([5, 6, 7], norm)
    module = AttentionFusion(["a", "b", "c"], "joint", HIDDEN, number_of_heads=HEADS, use_norm=norm)
    module.load_state_dict(first.state_dict(), strict=True)
    second.load_state_dict(module.state_dict(), strict=True)
    torch.testing.assert_close(second.state_dict(), first.state_dict(), rtol=0, atol=0)


@on_devices
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("options", [{}, {"use_residual": False, "use_norm": False, "dropout": 0}], ids=str)
def test_a_saved_module_loads_and_serves_the_command_line(tmp_path, device, dtype, options):
    module, _, features = trained(query="b", **options)
    tensors = {name: torch.tensor(x, dtype=dtype) for name, x in zip("abc", features, strict=True)}
    expected = module.to(dtype)(tensors)
    module.to(device).save(tmp_path / "module.safetensors")
    loaded = AttentionFusion.load(tmp_path / "module.safetensors")
    assert torch.equal(loaded(tensors), expected)
    assert (loaded.output_name, loaded.attention.dropout) == ("joint", options.get("dropout", 0.1))
    output = reference.output_of("fuse", tensors, "--weights", "module.safetensors")
    assert_close(output["fused"], host(expected))


def test_imported_weights_load_but_a_bare_state_dict_does_not():
    _, weights, features = trained()
    call("import-weights", *reference.weights_flags(weights, 4, "abc", "c")[1:], "-o", "imported.safetensors")
    fused = AttentionFusion.load("imported.safetensors")(to("cpu", features))
    assert_close(host(fused), reference.fuse(features, weights, 4, 2)[0])
    with pytest.raises(FusecliError, match="import-weights"):
        AttentionFusion.load("block.safetensors")


@pytest.mark.parametrize(
    ("shapes", "query", "feature_type", "dimension"),
    [
        ("pooled", "a", "flat", (HIDDEN,)),
        ("mixed", "a", "flat", (HIDDEN,)),
        ("tokens", "c", "sequential", (5, HIDDEN)),
        ("frames", "a", "sequential", (4, HIDDEN)),
    ],
)
def test_output_specification(shapes, query, feature_type, dimension):
    module, _, features = trained(shapes, query)
    assert module.get_output_specification().key == "joint"
    module(to("cpu", features))
    found = module.get_output_specification()
    assert (found.key, found.feature_type, found.dimension) == ("joint", feature_type, dimension)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_features": []}, "input_features"),
        ({"input_features": "ab"}, "input_features"),
        ({"input_features": ["a", "a"]}, "input_features"),
        ({"input_feature_query": "z"}, "z"),
        ({"number_of_heads": 3}, "divisible by 3"),
        ({"dropout": 1.5}, "dropout"),
        ({"dropout": -0.1}, "dropout"),
    ],
)
def test_wrong_settings(options, message):
    with pytest.raises(FusecliError, match=message):
        AttentionFusion(**{"input_features": ["a", "b"], "output_name": "joint", "hidden_dimension": 8} | options)


A, B = torch.ones(3, 4, 5), torch.ones(3, 2, 6)


@pytest.mark.parametrize(
    ("features", "masks", "message"),
    [
        ([A], None, "each of a, b"),
        ({"a": A}, None, "lack b"),
        ([B, A], None, "widths 5, 6"),
        ([A, B[:1]], None, "batch sizes differ"),
        ([A, B[:, None]], None, "all 4-D"),
        ([A[:, :, None], B[:, :, None]], None, "agree in time"),
        ([A, B[:, :0]], None, "no steps"),
        ([A, B.long()], None, "int64"),
        ([A, B.numpy()], None, "ndarray"),
        ([A, B], {"z": torch.ones(3, 2)}, "given for z"),
        ([A, B], [torch.ones(3, 2)], "each of a, b"),
        ([A, B], {"b": torch.ones(3, 4)}, r"needs \(3, 2\)"),
        ([A, B], {"b": -torch.ones(3, 2)}, "additive"),
    ],
)
def test_wrong_features(features, masks, message):
    with pytest.raises(FusecliError, match=message):
        trained("pair")[0](features, masks)


def test_what_cannot_be_saved_or_loaded():
    with pytest.raises(FusecliError, match="no widths yet"):
        AttentionFusion(["a"], "joint", 8).save("early.safetensors")
    with pytest.raises(FusecliError, match=r"\.safetensors"):
        trained()[0].save("module.pt")
    with pytest.raises(FusecliError, match=r"missing\.safetensors"):
        AttentionFusion.load("missing.safetensors")
