"""Fusion weights: finding them in checkpoints, their settings, and making new ones."""

import argparse
import collections
import dataclasses
import enum
import functools
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import call
from reference import assert_close, fuse, load, random_tensors, random_weights, recorded, save

FEATURES = random_tensors(rgb=(3, 4, 6), depth=(3, 2, 5))
BLOCK = random_weights([6, 5], 8)
STATE = {name: torch.from_numpy(values) for name, values in BLOCK.items()}
SETTINGS = ["--heads", 2, "--query", "depth"]
SIDECAR = "fusion.weights.safetensors"


@pytest.fixture(autouse=True)
def inputs(in_empty_folder):
    save("in.safetensors", FEATURES)
    save("block.safetensors", BLOCK)


def expected(block=BLOCK, query=1, residual=True):
    return fuse(list(FEATURES.values()), block, 2, query, residual=residual)[0]


def fused(*flags, path="in.safetensors"):
    call("fuse", path, "-o", "out.safetensors", *flags)
    return load("out.safetensors")["fused"]


def refusal(*flags, path="in.safetensors", status=1):
    return call("fuse", path, *flags, status=status).err


def under(prefix, block=STATE):
    return {prefix + name: values for name, values in block.items()}


def imported(*flags, path=SIDECAR):
    call("import-weights", "block.safetensors", "--features", "rgb,depth", *SETTINGS, *flags, "-o", path)
    return path


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "policy.encoding_pipeline.fusion_stages.0."])
@pytest.mark.parametrize("path", ["model.safetensors", "model.pt", "last.ckpt"])
def test_the_block_is_found_under_any_prefix(path, prefix):
    others = {"encoder.0.attention.in_proj_weight": torch.ones(6, 2), "decoder.projections.0.weight": torch.ones(2, 2)}
    state = under(prefix) | others
    write = save if path.endswith(".safetensors") else lambda path, content: torch.save(content, path)
    write(path, {"state_dict": state, "epoch": 3} if path.endswith(".ckpt") else state)
    assert_close(fused("--weights", path, *SETTINGS), expected())


def test_a_prefix_or_its_end_picks_among_blocks():
    other = random_weights([6, 5], 8, seed=1)
    flags = ["--weights", save("w", under("net.stages.1.") | under("net.stages.11.", other)), *SETTINGS]
    assert_close(fused(*flags, "--prefix", "1"), expected())
    assert_close(fused(*flags, "--prefix", "net.stages.11."), expected(other))
    for choice in ([], ["--prefix", "stages.2"]):
        assert all(word in refusal(*flags, *choice) for word in ("net.stages.1.", "net.stages.11.", "--prefix"))


def test_a_block_without_prefix_can_be_picked_beside_its_average():
    save("w", STATE | under("ema.", random_weights([6, 5], 8, seed=1)))
    assert_close(fused("--weights", "w", *SETTINGS, "--prefix", ""), expected())


class Camera(enum.Enum):
    LEFT, RIGHT = "left", "right"


class AttributeDict(dict):
    pass


class Stages(list):
    pass


@dataclasses.dataclass
class Config:
    camera: Camera = Camera.LEFT

    @dataclasses.dataclass
    class Optimizer:
        rate: float = 0.1


EXTRAS = {
    "config": [Config(), argparse.Namespace(folder=Path("runs")), functools.partial(torch.optim.Adam, lr=1)],
    "containers": [AttributeDict(a=Stages([1, 2])), collections.defaultdict(list, a=[1]), collections.deque([1])],
    "numpy": [np.float64(0.5), np.random.RandomState(0).get_state(), np.random.default_rng(0)],
    "module": torch.nn.Linear(2, 2),
    "nested-class": Config.Optimizer(),
    "enum-keys": {camera: torch.ones(3) for camera in Camera},
    "tuple-keys": {(0, 1): torch.ones(3), (1, 2): torch.ones(3)},
}


@pytest.mark.parametrize("extra", EXTRAS)
def test_a_checkpoint_loads_whatever_lies_beside_its_tensors(extra):
    torch.save({"hyper_parameters": EXTRAS[extra], "state_dict": AttributeDict(under("fusion."))}, "last.ckpt")
    assert_close(fused("--weights", "last.ckpt", *SETTINGS), expected())


@pytest.mark.parametrize("config", [None, Config()], ids=["plain", "config"])
def test_a_legacy_checkpoint(config):
    torch.save({"model": STATE, "config": config}, "old.pth", _use_new_zipfile_serialization=False)
    assert_close(fused("--weights", "old.pth", *SETTINGS), expected())


class Marker:
    """Unpickling it the ordinary way creates `marker` in the working folder."""

    def __init__(self, function, *arguments):
        self.recipe = function, ("marker", *arguments)

    def __reduce__(self):
        return self.recipe


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
@pytest.mark.parametrize("marker", [Marker(open, "w"), Marker(os.mkdir)], ids=["open", "mkdir"])
def test_a_checkpoints_code_is_never_run(marker, zipped):
    torch.save({"state_dict": STATE, "hook": marker}, "w.pt", _use_new_zipfile_serialization=zipped)
    for command in (["fuse", "in.safetensors", "--weights", "w.pt", *SETTINGS], ["inspect", "w.pt"]):
        call(*command)
        assert not os.path.exists("marker")
    assert_close(load("in.fused.safetensors")["fused"], expected())


def test_sharded_weights():
    weight_map = {name: f"{i % 2}.safetensors" for i, name in enumerate(BLOCK)}
    for shard in set(weight_map.values()):
        save(shard, {name: BLOCK[name] for name in BLOCK if weight_map[name] == shard})
    Path("w.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert_close(fused("--weights", "w.safetensors.index.json", *SETTINGS), expected())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_weights_of_any_float_type_work_before_and_after_import(dtype):
    state = {name: values.to(dtype) for name, values in STATE.items()}
    save("block.safetensors", state)
    wanted = expected({name: values.double().numpy() for name, values in state.items()})
    assert_close(fused("--weights", "block.safetensors", *SETTINGS), wanted)
    assert_close(fused("--weights", imported()), wanted)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("attention.out_proj.bias", None, "lacks"),
        ("norms.1.weight", None, "lacks"),
        ("projections.1.weight", None, "lacks"),
        ("attention.bias_k", np.ones((1, 1, 8)), "another architecture"),
        ("projections.1.weight", np.ones((4, 5)), "(8, 5) would fit"),
        ("projections.1.weight", np.ones((8, 5), "i1"), "I8"),
        ("norms.0.bias", np.full(8, np.nan), "NaN"),
    ],
)
def test_a_faulty_tensor_is_named(name, values, message):
    block = {key: tensor for key, tensor in (BLOCK | {name: values}).items() if tensor is not None}
    error = refusal("--weights", save("w", under("net.", block)), *SETTINGS)
    assert f"net.{name}" in error and message in error


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("", 1, "--weights FILE for trained ones, or --hidden-dim"),
        ("--weights in.safetensors", 1, "no fusion weights"),
        ("--weights block.safetensors --query rgb", 1, "Give --heads"),
        ("--weights block.safetensors --heads 2", 1, "Give --query"),
        ("--weights block.safetensors --heads 3 --query rgb", 1, "3 heads"),
        ("--weights block.safetensors --heads 2 --query rgb --features depth,rgb", 1, "width"),
        ("--weights block.safetensors --hidden-dim 8", 2, "Drop one"),
        ("--weights w --heads 4", 1, "contradicts the 2 heads"),
        ("--weights w --no-norm", 1, "--no-norm contradicts"),
        ("--weights w --features depth,rgb", 1, "position"),
        ("--weights w --seed 1", 2, "--seed"),
        ("--hidden-dim 12", 2, "8 heads"),
    ],
)
def test_settings_are_never_guessed_or_contradicted(flags, status, message):
    imported(path="w")
    assert message in refusal(*flags.split(), status=status)


def test_equal_widths_need_their_order():
    save("in.safetensors", random_tensors(rgb=(3, 4, 6), depth=(3, 2, 6)))
    assert "Give --features" in refusal("--weights", save("w", random_weights([6, 6], 8)), *SETTINGS)


def test_weights_without_norms():
    block = random_weights([6, 5], 8, norm=False)
    assert_close(fused("--weights", save("w", block), *SETTINGS), expected(block))


@pytest.mark.parametrize("residual", [True, False])
def test_imported_weights_need_no_flag_and_keep_their_values(residual):
    imported("--residual" if residual else "--no-residual")
    assert_close(fused(), expected(residual=residual))
    np.testing.assert_equal(load(SIDECAR), BLOCK)
    digest = recorded()["weights"]["digest"]
    fused("--weights", "block.safetensors", *SETTINGS)
    assert recorded()["weights"] == {"digest": digest, "untrained": False}


@pytest.mark.parametrize(("flags", "changes"), [("--query rgb", {"query": 0}), ("--no-residual", {"residual": False})])
def test_overrides_are_applied_and_reported(flags, changes):
    imported()
    assert f"{flags} overrides" in call("fuse", "in.safetensors", *flags.split()).out
    assert_close(load("in.fused.safetensors")["fused"], expected(**changes))


def test_renamed_tensors_map_by_position():
    imported()
    save("in.safetensors", dict(zip("yx", FEATURES.values(), strict=True)))
    assert "--features" in refusal()
    assert_close(fused("--features", "y,x"), expected())


@pytest.mark.parametrize("features", [[], ["--features", "depth"], ["--features", "depth,depth"]])
def test_import_needs_a_name_for_each_feature(features):
    assert "--features" in call("import-weights", "block.safetensors", *SETTINGS, *features, "-o", "w", status=1).err
    assert not os.path.exists("w")


def test_the_weights_beside_the_inputs_are_used_if_they_agree():
    for folder in "ab":
        shutil.copy("in.safetensors", Path(imported(path=f"{folder}/{SIDECAR}")).parent)
    assert f"weights: a/{SIDECAR}" in call("fuse", "a", "b/in.safetensors", "-o", "out").out
    assert_close(load("out/b/in.safetensors")["fused"], expected())
    assert "--hidden-dim" in refusal()
    imported("--no-residual", "--force", path=f"b/{SIDECAR}")
    assert "--weights" in refusal("b/in.safetensors", "-o", "out", path="a")


def test_seeded_weights_are_the_same_on_every_backend(place):
    flags = ["--hidden-dim", 16, "--seed", 5]
    result = fused(*flags, "--backend", place[0], "--device", place[1], "--save-weights", "there")
    fused(*flags, "--backend", "numpy", "--save-weights", "here")
    assert Path("there").read_bytes() == Path("here").read_bytes()
    assert_close(result, fuse([FEATURES["depth"], FEATURES["rgb"]], load("here"), 8)[0])
    assert not np.allclose(result, fused("--hidden-dim", 16, "--seed", 6))


def test_seeded_weights_follow_pytorchs_distributions():
    save("in.safetensors", random_tensors(a=(1, 40), b=(1, 300)))
    fused("--hidden-dim", 512, "--save-weights", "w")
    torch.manual_seed(0)
    module = torch.nn.Module()
    module.projections = torch.nn.ModuleList(torch.nn.Linear(width, 512) for width in (40, 300))
    module.norms = torch.nn.ModuleList(torch.nn.LayerNorm(512) for _ in range(2))
    module.attention = torch.nn.MultiheadAttention(512, 8)
    ours, levels = load("w"), np.linspace(0, 1, 5)
    for name, theirs in module.state_dict().items():
        tolerance = 4 * theirs.abs().max().item() / theirs.numel() ** 0.5
        np.testing.assert_allclose(
            np.quantile(ours[name], levels), np.quantile(theirs, levels), 0, tolerance, err_msg=name
        )
    module.load_state_dict({name: torch.from_numpy(values) for name, values in ours.items()}, strict=True)


def test_saved_weights_repeat_the_result_and_stay_untrained():
    first = fused(
        "--hidden-dim", 8, "--heads", 4, "--query", "rgb", "--no-norm", "--no-residual", "--save-weights", "w"
    )
    assert "untrained" in call("fuse", "in.safetensors", "--weights", "w").out
    np.testing.assert_array_equal(load("in.fused.safetensors")["fused"], first)
    assert recorded("in.fused.safetensors")["weights"]["untrained"]


def test_only_the_same_weights_are_replaced_without_force():
    flags = ["--hidden-dim", 8, "--save-weights", "w"]
    fused(*flags)
    fused(*flags)
    before = Path("w").read_bytes()
    for change in (["--seed", 1], ["--heads", 2]):
        assert "--force" in refusal(*flags, *change)
    assert Path("w").read_bytes() == before
    fused(*flags, "--seed", 1, "--force")
    assert Path("w").read_bytes() != before
