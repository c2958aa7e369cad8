"""fusecli inspect."""

import os
import shlex
import subprocess

import numpy as np
import pytest
import torch
from conftest import FUSECLI, call
from reference import load, random_mask, random_tensors, save

SCALES = random_tensors(scale_10=(3, 4, 4), scale_2=(3, 8, 5))
MASK = random_mask((3, 8))


def facts(path, *flags):
    return call("inspect", path, "--json", *flags).lines[0]


def test_the_header_is_listed_in_natural_order():
    save("x", SCALES | {"step": np.array(7)}, {"model": "lstm"})
    found = facts("x")
    assert found["tensors"] == [
        {"name": "scale_2", "shape": [3, 8, 5], "dtype": "F32"},
        {"name": "scale_10", "shape": [3, 4, 4], "dtype": "F32"},
        {"name": "step", "shape": [], "dtype": "I64"},
    ]
    assert (found["metadata"], found["bytes"]) == ({"model": "lstm"}, os.path.getsize("x"))
    text = " ".join(call("inspect", "x").out.split())
    assert "scale_2 (3, 8, 5) F32" in text and "model: lstm" in text and text.endswith(found["commands"][0])
    assert os.listdir() == ["x"]


def test_the_modes_that_fit_are_those_that_run():
    modes = facts(save("x", SCALES))["modes"]
    for mode in {*modes, "average", "flatten", "flatten --pad", "concat", "none"}:
        call("aggregate", "x", "--mode", *mode.split(), status=0 if mode in modes else 1)


@pytest.mark.parametrize(
    "tensor",
    [
        *(torch.tensor(SCALES["scale_2"]).to(dtype) for dtype in (torch.half, torch.bfloat16, torch.float8_e4m3fn)),
        torch.arange(9_000_000, dtype=torch.float32).sin_().add_(1000),
        1e9 + torch.arange(600_000, dtype=torch.float64).cos(),
        torch.tensor([1, torch.nan, -torch.inf, 4, torch.nan]),
        torch.tensor([-128, 127, 127], dtype=torch.int8),
        torch.tensor(MASK),
        torch.tensor(2.5),
    ],
    ids=["F16", "BF16", "F8", "many-pieces", "large-offset", "nonfinite", "I8", "BOOL", "scalar"],
)
def test_statistics_match_numpy(tensor):
    (found,) = facts(save("x", {"x": tensor}), "--stats")["tensors"]
    values = tensor.double().numpy().ravel()
    finite = values[np.isfinite(values)]
    wanted = {"min": finite.min(), "max": finite.max(), "mean": finite.mean(), "std": finite.std()}
    wanted |= {"nan": np.isnan(values).sum(), "inf": np.isinf(values).sum()}
    assert {name: found[name] for name in wanted} == pytest.approx(wanted, rel=1e-9)


def test_statistics_that_do_not_exist_are_null():
    np.savez("x.npz", empty=np.ones((0, 3)), nan=np.full(2, np.nan), text=["a"], waves=np.ones(2, "c8"))
    tensors = facts("x.npz", "--stats")["tensors"]
    assert [(tensor["mean"], tensor["nan"]) for tensor in tensors] == [(None, 0), (None, 2), (None, None), (None, None)]
    assert "nan (2) F64 - - - - 2 0" in " ".join(call("inspect", "x.npz", "--stats").out.split())


def test_a_broken_file_does_not_hide_the_others():
    ran = call("inspect", "gone", save("x", SCALES), "--json", status=1)
    assert [line["status"] for line in ran.lines] == ["failed", "ok"] and "gone" in ran.err


@pytest.mark.parametrize(
    ("tensors", "flags"),
    [
        (SCALES, ["--mode average"]),
        (random_tensors(a=(3, 4), b=(3, 5)), ["--mode none", "--layout TD"]),
        (random_tensors(maps=(3, 4, 5, 6)), ["LBTD", "BLTD", "BTLD", "channels-first", "channels-last"]),
        (random_tensors(a=(8, 3, 4), b=(4, 3, 4)), ["--layout time-first"]),
        (
            random_tensors(last_hidden_state=(3, 8, 4), hidden=(3, 8, 4)),
            ["--features last_hidden_state", "--features hidden"],
        ),
        (SCALES | {"attention_mask": MASK}, ["--mask-stride scale_10=2"]),
        (random_tensors(a=(3, 8, 4)) | {"it's a mask": MASK}, ["--mask '", "--padding-mask '"]),
    ],
    ids=["scales", "pooled", "maps", "time-first", "model-output", "strided", "unknown-mask"],
)
def test_the_suggested_commands_run(tensors, flags):
    found = facts(save("my features.safetensors", tensors))
    for command, condition, flag in zip(found["commands"], found["conditions"], flags, strict=True):
        assert flag in command and (len(flags) == 1 or condition)
        assert call(*shlex.split(command, comments=True)[1:], "--json").lines[0]["status"] == "ok"


def test_a_suggestion_can_be_pasted_into_a_shell_whatever_the_name():
    last_line = call("inspect", "--", save("-$x\t'é'.safetensors", SCALES)).out.splitlines()[-1]
    subprocess.run(["bash", "-c", last_line.replace("fusecli", shlex.join(FUSECLI), 1)], check=True)
    assert list(load("-$x\t'é'.aggregated.safetensors")) == ["aggregated"]


def test_weights_beside_a_file_make_fuse_the_suggestion():
    call("fuse", save("x", SCALES), "--hidden-dim", 8, "--save-weights", "fusion.weights.safetensors")
    assert facts("x")["commands"] == ["fusecli fuse x"]
    assert facts("fusion.weights.safetensors")["commands"] == [
        "fusecli fuse INPUT --weights fusion.weights.safetensors"
    ]


def test_a_file_that_nothing_fits_says_why():
    assert "no command fits: no tensor can be a feature" in call("inspect", save("x", {"ids": np.arange(3)})).out
