"""Every order of a fusion's products is about as accurate as the definition computed in float32."""

from itertools import product

import numpy as np
import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_close, output_of, random_mask, random_tensors, random_weights, weights_flags

from fusecli.backends.compiled import attention as compiled_attention
from fusecli.backends.compiled import kernels
from fusecli.backends.compiled import linear as compiled_linear
from fusecli.fusion import compiling
from fusecli.fusion import plan as fuse
from fusecli.fusion.shortcuts.cost import cheapest, cost
from fusecli.fusion.shortcuts.strategy import Sizes, Strategy

HIDDEN, HEADS = 24, 3
SHAPES = {
    "no key": {"a": (6, 8, 5)},
    "one key token": {"a": (6, 8, 5), "b": (6, 9)},
    "one key feature": {"a": (6, 8, 5), "b": (6, 7, 9)},
    "a wide key feature": {"a": (6, 8, 5), "b": (6, 7, 9), "c": (6, 2, 28)},
    "two key features": {"a": (6, 8, 5), "b": (6, 7, 9), "c": (6, 2, 3)},
}
# Each case changes features and weights by name: values * factor + offset.
CASES = {
    "plain": {},
    "steep softmax": {"attention.in_proj_weight": (10, 0)},
    "offset inputs": dict.fromkeys("abc", (1, 1000)),
    "offset projections": {f"projections.{i}.bias": (1, 1000) for i in range(3)},
    "offset norms": {f"norms.{i}.bias": (1, 30) for i in range(3)},
    "offset attention": {"attention.in_proj_bias": (1, 30)},
    "tiny variance": dict.fromkeys("abc", (1e-3, 0)) | {f"projections.{i}.bias": (1e-4, 0) for i in range(3)},
    "no variance": dict.fromkeys("abc", (0, 0)) | {f"projections.{i}.bias": (0, 2) for i in range(3)},
    "uneven inputs": {"a": (np.logspace(-3, 3, 5), 0), "b": (np.logspace(3, -3, 9), 0)},
    "rank-deficient": {"projections.0.weight": (0, 0.5), "projections.1.weight": (np.arange(HIDDEN)[:, None] < 2, 0)},
    "outlier channel": {"b": (1, 300 * (np.arange(9) == 3))},
    "zero gains": {f"norms.{i}.weight": (np.arange(HIDDEN) % 2, 0) for i in range(3)},
}


def strategies_for(key_tokens, factorings):
    kinds = [{}]
    if key_tokens == 1:
        kinds = [{"one_key": True, "merge_output": merge} for merge in (False, True)]
    elif key_tokens:
        merges = product((False, True), repeat=2)
        kinds += [{"absorb": True, "merge_query": query, "merge_output": output} for query, output in merges]
    return [Strategy(factored, **kind) for factored in factorings for kind in kinds]


class Problem:
    def __init__(self, shapes, case="plain", norm=True, masked=True, residual=True):
        features, weights = random_tensors(**shapes), random_weights([x[-1] for x in shapes.values()], HIDDEN, norm)
        for name, (factor, offset) in CASES[case].items():
            for tensors in (tensors for tensors in (features, weights) if name in tensors):
                tensors[name] = (tensors[name] * factor + offset).astype("f4")
        masks = {f"{name}_attention_mask": random_mask(shape[:-1], ord(name)) for name, shape in shapes.items()}
        if len(shapes) > 1:
            masks["b_attention_mask"][2] = False
        self.tensors = features | masks
        self.flags = [*weights_flags(weights, HEADS, shapes, "a"), "--attention", "--empty-rows", "zero"]
        self.flags += ["--no-mask"] * (not masked) + ["--no-residual"] * (not residual)
        arguments = (list(features.values()), weights, HEADS, 0, list(masks.values()) if masked else None, residual)
        self.exact, self.rounded = reference.fuse(*arguments), reference.fuse(*arguments, dtype="f4")
        self.key_tokens = self.exact[1].shape[-1]

    def outputs(self, factorings, monkeypatch, *flags):
        for strategy in strategies_for(self.key_tokens, factorings):
            monkeypatch.setattr(fuse, "cheapest", lambda sizes, strategy=strategy: strategy)
            output = output_of("fuse", self.tensors, *self.flags, *flags)
            yield strategy, (output["fused"], output["attention"])

    def check(self, factorings, monkeypatch, *flags, floors=(3e-7, 3e-7)):
        for strategy, outputs in self.outputs(factorings, monkeypatch, *flags):
            for ours, exact, rounded, floor in zip(outputs, self.exact, self.rounded, floors, strict=True):
                allowed = 4 * np.linalg.norm(rounded - exact) + floor * np.linalg.norm(exact)
                assert np.linalg.norm(ours - exact) <= allowed, strategy


def all_or_none(shapes):
    return [(factored,) * len(shapes) for factored in (False, True)]


@pytest.mark.parametrize("shapes", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("norm", [True, False], ids=["norm", "no-norm"])
def test_hard_numbers(shapes, case, norm, monkeypatch):
    Problem(shapes, case, norm).check(all_or_none(shapes), monkeypatch, "--backend", "numpy")


@pytest.mark.parametrize("shapes", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("case", ["plain", "steep softmax"])
def test_backends_and_block_sizes(shapes, case, everywhere, monkeypatch):
    # Under a steep softmax a few roundings decide the error, so the definition's own is anything up to 2e-6.
    floor = 3e-7 if case == "plain" else 2e-6
    Problem(shapes, case).check([(case == "plain",) * len(shapes)], monkeypatch, *everywhere, floors=(floor, floor))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("shapes", ["one key feature", "two key features"])
def test_hard_numbers_in_the_compiled_kernel(shapes, case, monkeypatch):
    calls, attend = [], compiled_attention.attend
    monkeypatch.setattr(compiling, "ATTENTION_PAYS_AT_FLOPS", 0)
    monkeypatch.setattr(compiled_attention, "attend", lambda *call: calls.append(call) or attend(*call))
    # The weights' scores are made again by BLAS, which rounds them differently than the kernel that summed them.
    Problem(SHAPES[shapes], case).check(all_or_none(SHAPES[shapes]), monkeypatch, floors=(3e-7, 3e-5))
    assert calls


def test_where_nothing_can_be_compiled_numpy_does_the_work(monkeypatch):
    monkeypatch.setattr(compiling, "ATTENTION_PAYS_AT_FLOPS", 0)
    monkeypatch.setattr(compiling, "LINEAR_PAYS_AT_FLOPS", 0)
    for module in (kernels, compiled_attention, compiled_linear):
        monkeypatch.setattr(module, "host", lambda: None)
    monkeypatch.setattr(compiled_attention, "attend", None)
    Problem(SHAPES["one key feature"]).check([(False, False)], monkeypatch, "--backend", "numpy")


def test_a_triangular_projection_in_several_strips(monkeypatch):
    features, weights = random_tensors(a=(2, 3, 200), b=(2, 5, 450)), random_weights([200, 450], 400)
    monkeypatch.setattr(fuse, "cheapest", lambda sizes: Strategy(factored=(True, True)))
    fused = output_of("fuse", features, *weights_flags(weights, 4, "ab", "a"))["fused"]
    assert_close(fused, reference.fuse(list(features.values()), weights, 4)[0])


@pytest.mark.parametrize("shapes", SHAPES.values(), ids=SHAPES)
def test_without_masks_or_residual(shapes, monkeypatch):
    Problem(shapes, masked=False, residual=False).check(all_or_none(shapes), monkeypatch)


@pytest.mark.parametrize("shapes", SHAPES.values(), ids=SHAPES)
def test_every_strategy_is_exact_in_float64(shapes, monkeypatch):
    problem = Problem(shapes)
    problem.tensors["a"] = problem.tensors["a"].astype("f8")
    for _, outputs in problem.outputs(product((False, True), repeat=len(shapes)), monkeypatch):
        for ours, exact in zip(outputs, problem.exact, strict=True):
            assert_close(ours, exact, 1e-13)


@settings(max_examples=200)
@given(
    rows=st.integers(0, 10**6),
    features=st.lists(st.tuples(st.integers(1, 5000), st.integers(1, 2048)), min_size=2, max_size=4),
    hidden=st.sampled_from([8, 64, 1024]),
    residual=st.booleans(),
)
def test_the_strategy_that_is_chosen_is_among_those_tested(rows, features, hidden, residual):
    tokens, widths = zip(*features, strict=True)
    sizes = Sizes(rows, tokens, widths, hidden, 8, residual, has_one_key=sum(tokens[1:]) == 1)
    strategy = cheapest(sizes)
    assert strategy in strategies_for(sum(tokens[1:]), [strategy.factored]) and cost(strategy, sizes) >= 0


@pytest.mark.parametrize(
    ("tokens", "widths", "hidden", "expected"),
    [
        ((196, 196), (384, 768), 256, {"absorb": False, "factored": (False, True)}),
        ((1, 256), (768, 768), 512, {"absorb": True}),
        ((32, 64), (64, 32), 512, {"absorb": True, "factored": (True, True)}),
        ((1, 1), (768, 768), 512, {"one_key": True, "merge_output": True}),
    ],
)
def test_the_shortcut_that_pays_is_chosen(tokens, widths, hidden, expected):
    strategy = cheapest(Sizes(100_000, tokens, widths, hidden, 8, True, has_one_key=tokens[1] == 1))
    assert {name: getattr(strategy, name) for name in expected} == expected


@pytest.mark.parametrize(("heads", "absorbs"), [(4, True), (8, True), (16, False), (256, False)])
def test_pooled_keys_are_not_absorbed_into_narrow_heads(heads, absorbs):
    assert cheapest(Sizes(50_000, (1, 1, 1), (512, 512, 512), 256, heads, True)).absorb == absorbs
