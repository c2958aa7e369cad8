"""Summing 16-bit floats as they are stored, against sums in float64."""

import numpy as np
import pytest
from reference import assert_close, fenced, output_of, random_mask, random_tensors, run_on

from fusecli.aggregate import blocks
from fusecli.backends.base import Tokens
from fusecli.backends.compiled import halves, kernels

COUNTS = np.array([1, 0, 31, 32, 33, 0, 700])

pytestmark = pytest.mark.skipif(not kernels.host().widens_halves, reason="this processor can't widen float16")


@pytest.mark.parametrize("side", ["start", "end"])
@pytest.mark.parametrize("width", [64, 65, 127, 192])
@pytest.mark.parametrize("kind", ["float16", "bfloat16"])
def test_the_kernel_sums_each_row_and_stays_inside_its_array(kind, width, side):
    floats = random_tensors(x=(COUNTS.sum(), width))["x"]
    stored = floats.astype("f2") if kind == "float16" else (floats.view("i4") >> 16).astype("i2")
    exact = stored if kind == "float16" else (stored.astype("i4") << 16).view("f4")
    expected = [row.sum(0, dtype="f8") for row in np.split(exact, np.cumsum(COUNTS)[:-1])]
    assert_close(halves.sum_steps(Tokens(fenced(stored, side), COUNTS)), np.array(expected), 3e-6)


def test_every_float16_is_its_own_sum():
    stored = np.arange(1 << 16, dtype="u2").view("f2").reshape(-1, 128)[:, :100].copy()
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(halves.sum_steps(Tokens(stored[:, None])), stored.astype("f4"))


def test_counts_that_disagree_are_refused():
    with pytest.raises(ValueError):
        halves.sum_steps(Tokens(np.zeros((5, 64), "f2"), np.array([2, 4])))


@pytest.fixture
def sums(monkeypatch):
    """What each call of the kernel gave."""
    results, sum_steps = [], halves.sum_steps
    monkeypatch.setattr(blocks, "HALVES_WORTH_SUMMING", 0)
    monkeypatch.setattr(halves, "sum_steps", lambda *call: results.append(sum_steps(*call)) or results[-1])
    return results


@pytest.mark.parametrize(("layout", "width"), [("BTD", 70), ("BTD", 5), ("TBD", 70), ("BDT", 70)])
@pytest.mark.parametrize("is_masked", [False, True])
def test_pooling_gives_the_definition(layout, width, is_masked, sums):
    x = random_tensors(x=(6, 40, width))["x"].astype("f2")
    real = random_mask((6, 40)) if is_masked else np.ones((6, 40), bool)
    tensors = {"x": np.einsum(f"BTD->{layout}", x)}
    if is_masked:
        tensors["attention_mask"] = real.T if layout == "TBD" else real
    pooled = output_of("aggregate", tensors, "--layout", layout, "--mode", "sum,average")["aggregated"]
    total = (x.astype("f8") * real[..., None]).sum(1)
    assert_close(pooled, np.hstack([total, total / real.sum(1, keepdims=True)]))
    assert sums and ((layout, width) != ("BTD", 70) or sums[0] is not None)


@pytest.mark.parametrize(
    "flags", ["--mode average,last", "--mode average,max", "--mode sum --combine steps", "--mode sum --dtype float64"]
)
def test_other_recipes_get_float32(flags, sums):
    output_of("aggregate", {"x": random_tensors(x=(2, 3, 64))["x"].astype("f2")}, *flags.split())
    assert not sums


def test_infinity_is_blamed_on_its_row(sums):
    x = random_tensors(x=(3, 4, 64))["x"].astype("f2")
    x[1, 2, 5] = np.inf
    assert "x holds infinity in row 1" in run_on("aggregate", {"x": x}, "--mode", "average", status=1).err
    assert sums
